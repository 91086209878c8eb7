"""Runs trained and scripted policies in separate environments, and logs their episodes."""
