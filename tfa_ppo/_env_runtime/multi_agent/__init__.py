"""Adapters and batches for PettingZoo environments."""
