"""`StepwiseAgent`: PPO one transition at a time, for a custom environment loop."""
