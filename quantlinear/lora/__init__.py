"""LoRA through PEFT, which owns the adapters' files, options and switching. `fusion` makes them fast."""
