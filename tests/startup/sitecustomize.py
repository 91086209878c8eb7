"""Garbage collector settings for test workers and their child processes.

`configure_tensorflow` puts this directory on PYTHONPATH. Importing TensorFlow and tracing create
millions of objects, and traversing them takes a large part of a short process's time.
"""

import gc

gc.set_threshold(200_000)
