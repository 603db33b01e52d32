"""The settings of a fine-tuning run. This imports nothing heavy, so that the command's help comes at once."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

# Describes a run, in its output folder.
RUN_FILE = "finetune.json"


def _option(default: float, lowest: float, help: str, below: float = math.inf) -> Any:
    return field(default=default, metadata={"lowest": lowest, "below": below, "help": help})


@dataclass(frozen=True)
class Settings:
    rank: int = _option(16, 1, "of the adapter", below=2**16)
    alpha: float = _option(16.0, 1e-6, "the update is scaled by alpha / rank")
    dropout: float = _option(0.0, 0, "on the adapter's input", below=1)
    learning_rate: float = _option(2e-4, 1e-12, "of AdamW, falling linearly to zero")
    warmup_steps: int = _option(0, 0, "over which the learning rate rises")
    epochs: float = _option(1.0, 1e-6, "passes over the data")
    max_steps: int = _option(0, 0, "optimizer steps, in place of --epochs")
    batch_size: int = _option(4, 1, "windows in one forward pass")
    gradient_accumulation: int = _option(1, 1, "forward passes in one optimizer step")
    max_length: int = _option(1024, 2, "tokens in a window; at most the model's context")
    save_steps: int = _option(100, 1, "steps between checkpoints")
    seed: int = _option(0, 0, "for the adapter's start, the order of the data, and dropout", below=2**32)

    def __post_init__(self) -> None:
        for option in fields(self):
            value, lowest, below = (
                getattr(self, option.name),
                option.metadata["lowest"],
                option.metadata["below"],
            )
            if not lowest <= value < below:
                limit = f"at least {lowest} and " + ("finite" if below == math.inf else f"below {below}")
                raise ValueError(f"{option.name} must be {limit}, got {value}")
