"""Chooses a `tf.distribute` strategy. Importing this defines the flags --tpu and --use_gpu."""

import tensorflow as tf
from absl import flags

from tfa_ppo.errors import UserError

__all__ = ["TPU", "USE_GPU", "get_strategy"]

# TF-Agents defines the same two, and a program may import both packages.
TPU = flags.DEFINE_string("tpu", None, "The name of the TPU to train on.", allow_override=True)
USE_GPU = flags.DEFINE_bool("use_gpu", False, "Train on every local GPU.", allow_override=True)


def get_strategy(tpu: str | None, use_gpu: bool) -> tf.distribute.Strategy:
    """Returns a distribution strategy; the current one if neither argument is set.

    Args:
      tpu: The name of a TPU, for a `TPUStrategy`.
      use_gpu: Whether to return a `MirroredStrategy` over the local GPUs.
    """
    if tpu and use_gpu:
        raise UserError(f"Both tpu={tpu!r} and use_gpu were given; pass only one of them.")
    if not tpu:
        return tf.distribute.MirroredStrategy() if use_gpu else tf.distribute.get_strategy()
    cluster = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=tpu)
    tf.config.experimental_connect_to_cluster(cluster)
    tf.tpu.experimental.initialize_tpu_system(cluster)
    return tf.distribute.TPUStrategy(cluster)
