"""Atomic, checksummed and versioned files, and output directories. Not public."""
