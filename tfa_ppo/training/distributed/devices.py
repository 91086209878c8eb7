"""Shards each minibatch over the devices of one process.

The agent's variables stay on the first device, which runs inference and the optimizer. Each
device computes the gradient of its shard from mirrored copies of them.
"""

import logging
from collections.abc import Callable

import tensorflow as tf

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.tracing import make_tf_function
from tfa_ppo._optimization.all_reduce import get_batch_shard
from tfa_ppo.errors import UserError

_LOG = logging.getLogger(__name__)


def ensure_devices(count: int) -> None:
    """Ensures that `count` devices exist. With no GPU, call it before TensorFlow initializes."""
    if count == 1:
        return
    if gpus := tf.config.get_visible_devices("GPU"):
        if len(gpus) < count and len(tf.config.list_logical_devices("GPU")) < count:
            raise UserError(f"devices={count}, but TensorFlow sees {len(gpus)} GPUs; lower it.")
        return
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or ()) >= count:
        return
    try:
        logical_configs = [tf.config.LogicalDeviceConfiguration() for _ in range(count)]
        tf.config.set_logical_device_configuration(cpu, logical_configs)
    except RuntimeError:
        raise UserError(
            f"devices={count} with no GPU needs a process in which TensorFlow has not run yet; "
            "train in a new one."
        ) from None
    _LOG.warning("There is no GPU, so devices=%d splits the CPU, which is no faster.", count)


class LocalDevices:
    """The first `count` GPUs, or `count` logical CPUs if there is no GPU."""

    def __init__(self, count: int) -> None:
        ensure_devices(count)
        logical_devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices(
            "CPU"
        )
        self._device_count = count
        self._strategy = tf.distribute.MirroredStrategy(
            [device.name for device in logical_devices[:count]],
            tf.distribute.ReductionToOneDevice(),
        )
        self._mirrors: dict[int, tf.Variable] = {}  # By the id of the original's handle.

    def sum(
        self, compute: Callable[..., tf.Tensor], batch: ValueNest, seed: tf.Tensor
    ) -> tf.Tensor:
        """Sums `compute(shard, seed)` over the devices' shards of `batch`, inside a graph."""
        shards = [
            tf.nest.flatten(get_batch_shard(batch, seed, i, self._device_count))
            for i in range(self._device_count)
        ]

        def compute_from_leaves(*leaves: tf.Tensor) -> tf.Tensor:
            return compute(*tf.nest.pack_sequence_as((batch, seed), leaves))

        with tf.init_scope():
            specs = [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in shards[0]]
            traced = make_tf_function(compute_from_leaves).get_concrete_function(*specs)
            with self._strategy.scope():
                for variable in traced.variables:
                    if id(variable.handle) not in self._mirrors:
                        self._mirrors[id(variable.handle)] = tf.Variable(variable, trainable=False)
        for variable in traced.variables:
            self._mirrors[id(variable.handle)].assign(variable.read_value())

        def compute_on_device(leaves: list[tf.Tensor]) -> tf.Tensor:
            # XLA reads only variables of its own device, so the graph captures the mirrors.
            captured = [
                self._mirrors[id(tensor)].handle if tensor.dtype == tf.resource else tensor
                for tensor in traced.captured_inputs
            ]
            return private_api.call_flat(traced, leaves, captured)

        per_replica_shards = self._strategy.experimental_distribute_values_from_function(
            lambda context: shards[context.replica_id_in_sync_group]
        )
        compute_on_device = tf.autograph.experimental.do_not_convert(compute_on_device)
        total = self._strategy.reduce(
            "SUM", self._strategy.run(compute_on_device, (per_replica_shards,)), axis=None
        )
        # `compute` advances dropout's seeds and batch normalization's statistics in the mirrors.
        for variable in traced.variables:
            if not variable.trainable:
                variable.assign(self._mirrors[id(variable.handle)].values[0].read_value())
        return total
