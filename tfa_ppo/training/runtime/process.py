"""Process-wide settings: thread pools, logging and TensorFlow's initialization."""

import contextlib
import gc
import importlib
import logging
import math
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from types import ModuleType

import threadpoolctl

from tfa_ppo._core import cgroups, import_hooks

_LOG = logging.getLogger(__name__)
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


def get_core_count() -> int:
    """Returns the number of usable CPU cores, given the CPU affinity and the cgroup's quota."""
    core_count, quota = os.process_cpu_count() or 1, cgroups.get_cpu_limit()
    return min(core_count, math.ceil(quota)) if quota else core_count


def limit_threads(threads: int) -> None:
    """Limits the thread pools of TensorFlow and BLAS in this process and its children.

    Args:
        threads: The maximum pool size. With 0, only the cgroup's CPU quota limits the pools.
    """
    if not threads:
        _limit_threads_to_quota()
        return
    threadpoolctl.threadpool_limits(threads)
    # threadpoolctl affects only loaded libraries. The others read these variables on load.
    if all(os.environ.get(name) == str(threads) for name in _THREAD_VARIABLES):
        return
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    if tf := sys.modules.get("tensorflow"):
        try:
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            tf.config.threading.set_inter_op_parallelism_threads(threads)
        except RuntimeError:
            _LOG.warning("threads=%d has no effect: TensorFlow is already running.", threads)


def prefer_one_thread() -> None:
    """Limits TensorFlow to one thread, unless it is initialized or `TF_NUM_*_THREADS` is set."""
    import tensorflow as tf

    if not os.environ.keys() & {"TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"}:
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)
            tf.config.threading.set_inter_op_parallelism_threads(1)


def _limit_threads_to_quota() -> None:
    """Applies the cgroup's CPU quota; TensorFlow and BLAS consider only the CPU affinity."""
    core_count = get_core_count()
    if core_count == os.process_cpu_count() or os.environ.keys() & _THREAD_VARIABLES:
        return
    threadpoolctl.threadpool_limits(core_count)

    def limit_tensorflow(tf: ModuleType) -> None:
        threading = tf.config.threading
        with contextlib.suppress(RuntimeError):  # TensorFlow is already initialized.
            if not threading.get_intra_op_parallelism_threads():
                threading.set_intra_op_parallelism_threads(core_count)
            if not threading.get_inter_op_parallelism_threads():
                threading.set_inter_op_parallelism_threads(core_count)

    import_hooks.register_post_import_hook("tensorflow", limit_tensorflow)


def load_tensorflow(*extra_modules: str) -> None:
    """Imports TensorFlow silently, unless the import fails or TF_CPP_MIN_LOG_LEVEL is set.

    GPU memory is allocated on demand, so that several seeds and evaluations can share a GPU.

    Args:
        *extra_modules: More modules to import, which are also excluded from garbage collection.
    """
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if "tensorflow" in sys.modules:
        return
    silence_tensorflow_import()
    with _freeze_new_objects():
        importlib.import_module("tensorflow")
        with _suppress_native_log():
            for name in extra_modules:
                importlib.import_module(name)


def silence_tensorflow_import() -> None:
    """Configures TensorFlow as `load_tensorflow` does, even if a user's module imports it first."""
    import_hooks.wrap_imports(["tensorflow"], _configure_tensorflow_import)


@contextlib.contextmanager
def _configure_tensorflow_import(name: str) -> Iterator[None]:
    """Wraps the import of TensorFlow: sets GPU and oneDNN defaults, and hides its native log."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if platform.machine() == "x86_64":  # Faster convolutions; the default on only some such CPUs.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    with _suppress_native_log():
        yield
        sys.modules[name].config.list_physical_devices()  # GPU discovery logs the most.


def _suppress_native_log() -> contextlib.AbstractContextManager[None]:
    """Returns a context that captures native stderr, unless TF_CPP_MIN_LOG_LEVEL is 0 or 1.

    It sets that variable to 3 if it is unset.
    """
    # Failures are raised as exceptions. The native log also reports as errors oneDNN's fallbacks,
    # and each all-reduce that is aborted when a worker disconnects.
    verbose = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") in ("0", "1")
    return contextlib.nullcontext() if verbose else capture_native_stderr()


@contextlib.contextmanager
def _freeze_new_objects() -> Iterator[None]:
    """Disables garbage collection in the `with` body, then excludes all objects from later scans.

    For TensorFlow that saves a second: half in the import, and half at process exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def capture_native_stderr() -> Iterator[None]:
    """Captures file descriptor 2, where C++ logs, and replays it only if the `with` body raises."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as captured_output, os.fdopen(os.dup(2), "wb") as original_stderr:
        os.dup2(captured_output.fileno(), 2)
        try:
            yield
        except Exception:
            captured_output.seek(0)
            original_stderr.write(captured_output.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original_stderr.fileno(), 2)


@contextlib.contextmanager
def redirect_library_log(handler: logging.Handler) -> Iterator[None]:
    """Sends the library's log messages to `handler` alone, whatever the root logger's level."""
    logger = logging.getLogger("tfa_ppo")
    level, propagate, logger.propagate = logger.level, logger.propagate, False
    logger.setLevel(level or logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
