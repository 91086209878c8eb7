"""Creates the agents, environments and schedules that a `PPOConfig` describes."""
