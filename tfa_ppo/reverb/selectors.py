"""Reverb's public alias of `item_selectors`."""

from tfa_ppo.reverb.item_selectors import Fifo, Lifo, MaxHeap, MinHeap, Prioritized, Uniform

__all__ = ["Fifo", "Lifo", "MaxHeap", "MinHeap", "Prioritized", "Uniform"]
