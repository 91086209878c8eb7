"""Sums an update's gradients over the trainer's devices and workers."""

from collections.abc import Callable

import tensorflow as tf

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._optimization.all_reduce import AllReduceReplicas
from tfa_ppo.training.distributed.cluster import Cluster
from tfa_ppo.training.distributed.devices import LocalDevices


class DistributedReplicas(AllReduceReplicas):
    """Sums over the devices of this process first, and then over the cluster.

    Args:
        cluster: The workers, or None for a single process.
        devices: The number of devices in this process.
    """

    def __init__(self, cluster: Cluster | None = None, devices: int = 1) -> None:
        self._devices = local_devices = LocalDevices(devices) if devices > 1 else None

        def sum_over_shards(
            compute: Callable[..., tf.Tensor], batch: ValueNest, seed: tf.Tensor
        ) -> tf.Tensor:
            total = (
                local_devices.sum(compute, batch, seed) if local_devices else compute(batch, seed)
            )
            return total if cluster is None else cluster.sum(total)

        super().__init__(cluster, sum_over_shards)
