"""Translates a policy's graph into a NumPy program, and runs it. Not public."""
