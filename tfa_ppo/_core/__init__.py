"""Utilities that every layer shares: nests, specs, messages, tracing and variables. Not public."""
