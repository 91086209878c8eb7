"""Keeps tf.data's autotuning thread out of the library's datasets."""

import tensorflow as tf


def disable_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns `dataset` with autotuning off, which datasets derived from it inherit.

    Deleting an autotuned iterator can block for up to 60 s, if the autotuning thread misses the
    notification. Without autotuning tf.data adds no `prefetch`, so the caller adds one if needed.
    `prefetch(AUTOTUNE)` still sizes its own buffer, without that thread.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
