"""Support for the `gym` package, which preceded Gymnasium."""
