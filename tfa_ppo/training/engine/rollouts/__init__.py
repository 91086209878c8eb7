"""The sources of a trainer's experience: single-agent or multi-agent environments."""
