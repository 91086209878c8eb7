"""The exceptions of Reverb's clients and servers."""


class ReverbError(Exception):
    """The base class of Reverb's exceptions."""


class DeadlineExceededError(ReverbError):
    """A call's timeout expired."""


class DeadlockError(ReverbError):
    """A call without a timeout is blocked, and no thread can unblock it.

    A deadlock is detected when the process is idle and every other Python thread is waiting without
    a timeout, is an idle pool worker, or is a background thread of this library, `logging`,
    Jupyter, tqdm, Rich or TensorBoard. A thread that sleeps, reads a socket, runs native code, or
    waits for a `tf.function` with `TF_CONFIG` set counts as active. Native threads are not visible
    between their Python callbacks, so if only those insert, set `rate_limiter_timeout_ms`.
    """
