"""Initializes a new run from another policy or from logged episodes."""
