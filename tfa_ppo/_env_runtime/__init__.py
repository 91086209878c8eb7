"""Creates, steps, validates and resumes environments. Not public, and imports no TensorFlow."""
