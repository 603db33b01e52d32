"""LoRA through PEFT, which owns the adapters' files, options and switching. `fusion` makes them fast."""

from quantlinear.lora.inject import inject_lora

__all__ = ["inject_lora"]
