"""Saves and restores an environment in the middle of an episode."""
