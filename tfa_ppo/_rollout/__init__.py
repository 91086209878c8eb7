"""The loops that step environments with a policy, for training and evaluation. Not public."""
