"""Settings that make TensorFlow trace and compile faster in the tests. Imports no TensorFlow."""

import functools
import os
import runpy

from tfa_ppo._core import import_hooks

_STARTUP_DIRECTORY = os.path.join(os.path.dirname(__file__), "startup")


def configure_tensorflow():
    """Applies the settings. Call it before TensorFlow runs its first op."""
    # Tests run XLA's programs only briefly, so optimizing machine code costs more than it saves.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    # The same garbage collector settings, for this process and for its children.
    runpy.run_path(os.path.join(_STARTUP_DIRECTORY, "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, (_STARTUP_DIRECTORY, os.environ.get("PYTHONPATH")))
    )
    import_hooks.register_post_import_hook(
        "tensorflow.python.framework.ops", _disable_op_tracebacks
    )


def _disable_op_tracebacks(ops):
    """Skips recording where each graph op is created, which only annotates error messages."""
    ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
