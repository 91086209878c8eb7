"""The encoders and heads of the default actor-critic, and the adapters for custom models."""
