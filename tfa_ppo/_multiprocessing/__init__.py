"""Worker processes, and the state that they inherit. Not public."""
