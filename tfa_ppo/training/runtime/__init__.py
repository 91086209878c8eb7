"""Process-wide state: thread pools, stop signals and the global random generators."""
