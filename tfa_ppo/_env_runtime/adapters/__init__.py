"""Adapters that give each single-agent and vector environment API the same interface."""
