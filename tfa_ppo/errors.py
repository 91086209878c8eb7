"""The errors that the command line prints as one line, with no traceback."""

__all__ = ["TrainingError", "UserError"]


class UserError(ValueError):
    """Bad input. The message is one line that names the value and the remedy."""


class TrainingError(RuntimeError):
    """A failure at run time, such as a NaN, an environment error, a dead worker or a full disk."""


class StepError(TrainingError):
    """A time step that no policy can act on. Drivers add the number of the step."""
