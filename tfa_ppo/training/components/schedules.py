"""The settings that change over a run, as functions of the completed fraction of training."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfa_ppo._core import importing, messages
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import PPOConfig, setting_types
from tfa_ppo.typing.types import FloatOrReturningFloat


class Schedules:
    """Creates schedules that the compiled update can call, and holds their progress."""

    def __init__(self) -> None:
        self._done = tf.Variable(0.0, trainable=False, name="progress")
        # Custom schedules are Python functions, so each one's result is assigned to a variable.
        self._custom_schedules: list[tuple[str, Callable[[float], Any], tf.Variable]] = []

    def set(self, fraction: float | tf.Tensor) -> None:
        """Sets the progress to `fraction`, from 0 to 1. The raw op is faster than `assign`."""
        value = fraction if isinstance(fraction, tf.Tensor) else tf.constant(fraction, tf.float32)
        tf.raw_ops.AssignVariableOp(resource=self._done.handle, value=value)

    def set_custom_progress(self, fraction: float) -> None:
        """Evaluates the custom schedules at `fraction`. Unlike `set`, it cannot run in a graph."""
        for name, function, factor in self._custom_schedules:
            factor.assign(_compute_factor(name, function, fraction))

    def schedule(self, config: PPOConfig, name: str, initial_value: float) -> FloatOrReturningFloat:
        """Returns a setting's scheduled value: a constant, or a function without arguments.

        Args:
            config: The run's settings.
            name: The setting that names the schedule, such as "learning_rate_schedule".
            initial_value: The value that the schedule's factor multiplies.
        """
        schedule = getattr(config, name)
        if schedule not in setting_types.SCHEDULES:
            if not initial_value:
                raise UserError(f"{name} scales a setting that is 0; raise that, or leave it out.")
            function = (
                importing.load_with_arguments(schedule) if isinstance(schedule, str) else schedule
            )
            factor = tf.Variable(_compute_factor(name, function, 0.0), trainable=False, name=name)
            self._custom_schedules.append((name, function, factor))
            return lambda: initial_value * factor
        if schedule == "constant" or not initial_value:
            return initial_value
        if schedule == "linear":
            return lambda: initial_value * (1 - self._done)
        return lambda: initial_value * 0.5 * (1 + tf.cos(math.pi * self._done))


def _compute_factor(name: str, function: Callable[[float], Any], fraction: float) -> float:
    """Returns `function(fraction)`, validated as a factor for the schedule setting `name`."""
    with messages.wrap_user_errors(
        f"{name} must turn the share that is done into a number; at {fraction:g}"
    ):
        factor = float(function(fraction))
    if not 0 <= factor <= setting_types.LARGEST_REAL:
        raise UserError(
            f"{name} gave {factor} at {fraction:g}; return a finite factor of at least 0."
        )
    return factor
