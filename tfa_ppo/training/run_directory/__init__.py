"""The run directory and its files: metadata, checkpoints and metrics."""
