"""The `tfa-ppo` command: one module a subcommand."""
