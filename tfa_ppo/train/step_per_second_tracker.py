"""Measures how fast a step counter advances."""

import time

import tensorflow as tf

__all__ = ["StepPerSecondTracker"]


class StepPerSecondTracker:
    """Measures the increase per second of `step` since construction or the last `restart`."""

    def __init__(self, step: tf.Variable) -> None:
        self.step = step
        self.restart()

    def restart(self) -> None:
        self.last_iteration = self.step.numpy()
        self.last_time = time.time()

    def steps_per_second(self) -> float:
        seconds = time.time() - self.last_time
        return (self.step.numpy() - self.last_iteration) / seconds if seconds > 0 else 0.0
