"""A directory that `importing` adds to `sys.path`, which child processes inherit."""
