"""Runs the update loop under a user's `tf.distribute` strategy.

Replicas cannot exchange gradients inside a loop. A call inside `strategy.run` therefore
concatenates the replicas' batches and leaves the strategy, and the update shards each minibatch
itself.
"""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, cast

import tensorflow as tf

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._optimization.all_reduce import AllReduceReplicas, get_batch_shard
from tfa_ppo._optimization.replicas import Replicas
from tfa_ppo.errors import UserError


class _StrategyGroup:
    """Adapts a strategy to `AllReduceReplicas`, as both its worker group and its devices."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self._local_count = count_local_replicas(strategy)
        self.size = strategy.num_replicas_in_sync // self._local_count
        self.rank = get_worker_rank(strategy)

    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        """Returns the sum of `vector` over the workers. One device of each contributes."""
        values = distribute_values(self._strategy, lambda i: tf.zeros_like(vector) if i else vector)
        return self.sum_over_replicas(tf.identity, values)

    def sum_over_shards(
        self, compute: Callable[..., tf.Tensor], batch: ValueNest, seed: tf.Tensor
    ) -> tf.Tensor:
        """Returns the sum of `compute(shard, seed)` over every replica of every worker."""
        seed += tf.constant([0, self.rank << 16])
        shards = distribute_values(
            self._strategy, lambda i: get_batch_shard(batch, seed, i, self._local_count)
        )
        return self.sum_over_replicas(compute, *shards)

    def sum_over_replicas(self, compute: Callable[..., tf.Tensor], *values: ValueNest) -> tf.Tensor:
        """Runs `compute` on each replica's component of `values`, and sums the results."""
        unconverted = tf.autograph.experimental.do_not_convert(lambda *local: compute(*local))
        with private_api.suspend_strategy():
            return self._strategy.reduce("SUM", self._strategy.run(unconverted, values), axis=None)


def create_replicas(strategy: tf.distribute.Strategy) -> Replicas:
    """Returns the `Replicas` that reduce an update's values under `strategy`."""
    if strategy.num_replicas_in_sync == 1:
        return Replicas()
    group = _StrategyGroup(strategy)
    return AllReduceReplicas(group if group.size > 1 else None, group.sum_over_shards)


def create_replicas_in_scope() -> Replicas:
    """Returns the `Replicas` of the strategy whose scope is active."""
    return create_replicas(tf.distribute.get_strategy())


def merge_replica_calls[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorates an agent method from `[B, ...]` nests to losses for calls in `strategy.run`.

    The method runs once per process, outside the strategy. Each replica receives its own rows of
    the result, and each scalar divided by the number of replicas, so that sums over the replicas
    are correct.
    """

    @functools.wraps(method)
    def call_merged(agent: tf.Module, /, *args: Nest, **keywords: Nest) -> Nest:
        if not tf.distribute.has_strategy():
            return method(agent, *args, **keywords)

        def call_once(_: object, arguments: Nest) -> Nest:
            with private_api.suspend_strategy():
                return method(agent, *arguments[0], **arguments[1])

        def call_on_all_replicas(strategy: tf.distribute.Strategy, arguments: Nest) -> Nest:
            require_in_scope(strategy, agent.trainable_variables)
            replica_arguments = strategy.experimental_local_results(arguments)
            result = call_once(
                strategy, tf.nest.map_structure(_concatenate_batches, *replica_arguments)
            )
            sizes = [tf.shape(tf.nest.flatten(local)[0])[0] for local in replica_arguments]

            def get_shard(leaf: tf.Tensor | None, index: int) -> tf.Tensor | None:
                if leaf is None or leaf.shape.rank == 0:
                    return None if leaf is None else leaf / strategy.num_replicas_in_sync
                return tf.split(leaf, tf.stack(sizes))[index]

            return distribute_values(
                strategy, lambda i: tf.nest.map_structure(lambda x: get_shard(x, i), result)
            )

        replica = tf.distribute.get_replica_context()
        if replica is None:
            return call_once(None, (args, keywords))
        merge = call_once if replica.num_replicas_in_sync == 1 else call_on_all_replicas
        return replica.merge_call(merge, ((args, keywords),))

    return cast(Method, tf.autograph.experimental.do_not_convert(call_merged))


def _concatenate_batches(*leaves: ValueNest) -> ValueNest:
    """Concatenates the replicas' batches. For a scalar or a flag, returns the first replica's."""
    return tf.concat(leaves, 0) if len(getattr(leaves[0], "shape", ())) else leaves[0]


def distribute_values(strategy: tf.distribute.Strategy, get_value: Callable[[int], Nest]) -> Nest:
    """Returns per-replica values, with `get_value(i)` for replica `i` of this process."""
    return strategy.experimental_distribute_values_from_function(
        lambda context: get_value(context.replica_id_in_sync_group % count_local_replicas(strategy))
    )


def count_local_replicas(strategy: tf.distribute.Strategy) -> int:
    """Returns the number of replicas in this process."""
    return 1 if strategy.num_replicas_in_sync == 1 else len(strategy.extended.worker_devices)


def get_worker_rank(strategy: tf.distribute.Strategy | None) -> int:
    """Returns the index of this process among the strategy's workers. The chief's is 0."""
    if strategy is None or strategy.num_replicas_in_sync == count_local_replicas(strategy):
        return 0
    ranks = strategy.experimental_distribute_values_from_function(
        lambda context: context.replica_id_in_sync_group // count_local_replicas(strategy)
    )
    return int(strategy.experimental_local_results(ranks)[0])


def get_worker_directory(
    strategy: tf.distribute.Strategy | None, directory: str | os.PathLike[str]
) -> str:
    """Returns `directory` for the chief, and a separate subdirectory for each other worker."""
    worker = get_worker_rank(strategy)
    return os.path.join(directory, f"worker_{worker}") if worker else os.fspath(directory)


def require_in_scope(strategy: tf.distribute.Strategy, variables: Iterable[tf.Variable]) -> None:
    """Raises `UserError` if one of `variables` was created outside the scope of `strategy`."""
    for variable in variables if strategy.num_replicas_in_sync > 1 else ():
        if not strategy.extended.variable_created_in_scope(variable):
            raise UserError(
                f"{variable.name} was created outside the strategy; build the networks, the "
                "optimizer and the agent inside `with strategy.scope():`."
            )
