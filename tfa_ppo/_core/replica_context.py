"""Utilities for code that may run inside `strategy.run`."""

from collections.abc import Callable

import tensorflow as tf


def is_in_mirrored_replica() -> bool:
    """Whether the caller runs in a replica that synchronizes with others through `merge_call`.

    `merge_call` is not allowed inside a loop, a conditional or a nested `tf.function`.
    """
    in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    return in_replica and not isinstance(
        tf.distribute.get_strategy(), tf.distribute.OneDeviceStrategy
    )


def run_once_across_replicas(function: Callable[[], None]) -> None:
    """Calls `function` once in total, although every replica calls this."""
    if is_in_mirrored_replica():
        tf.distribute.get_replica_context().merge_call(lambda _: function())
    else:
        function()
