"""The implementations of `evaluate`, `collect` and `check`."""
