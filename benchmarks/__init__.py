"""Measurements of speed and learning: `python -m benchmarks.NAME`."""
