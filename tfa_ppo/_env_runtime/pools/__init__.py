"""Batches of environments that are stepped inline, in threads or in worker processes."""
