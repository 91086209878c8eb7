"""Short programs that collect trajectories and train: `python -m drivers.NAME`."""
