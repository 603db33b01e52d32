"""Foreign checkpoints in and out. Each reader is a pure function into the one packed format."""
