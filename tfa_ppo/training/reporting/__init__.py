"""Progress output and learning curves."""
