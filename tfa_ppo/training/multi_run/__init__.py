"""Trains several runs in parallel processes."""
