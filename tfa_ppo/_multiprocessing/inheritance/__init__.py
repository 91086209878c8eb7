"""Gives a worker process the state of its parent's modules, main script and registries."""
