"""The interface of a replay buffer."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.private_api.checkpoints import CustomCheckpointModule
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._storage import migrations, state_file
from tfa_ppo._tf_agents_compat.attribute_aliases import AttributeAlias
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import _datasets
from tfa_ppo.typing import types

__all__ = ["ReplayBuffer"]


class ReplayBuffer(CustomCheckpointModule):
    """The base class of buffers of items that match `data_spec`.

    Subclasses implement the private hooks. A keyword argument that TF-Agents lacks is passed to a
    hook only if it is set, so a subclass written for TF-Agents works unchanged. In shapes, B is the
    number of environments, S is `sample_batch_size` and n is `num_steps`.

    Args:
        data_spec: A nest of specs for one item of one environment.
        capacity: The maximum number of items.
        stateful_dataset: Ignored, as in TF-Agents.
    """

    _data_spec = AttributeAlias("data_spec")

    def __init__(
        self, data_spec: SpecNest, capacity: types.Int, stateful_dataset: bool = False
    ) -> None:
        super().__init__()
        # A closure, because tf.Module would replace the spec's dicts and tuples with tracking
        # wrappers.
        self._get_data_spec = lambda: data_spec
        self._capacity = capacity
        self._stateful_dataset = stateful_dataset

    @property
    def data_spec(self) -> Nest:
        return self._get_data_spec()

    @property
    def capacity(self) -> Any:
        return self._capacity

    @property
    def stateful_dataset(self) -> bool:
        return self._stateful_dataset

    def num_frames(self) -> Any:
        """Returns the number of stored items, summed over environments."""
        return self._num_frames()

    def add_batch(self, items: ValueNest) -> Any:
        """Appends a copy of one `[B, ...]` item per environment, evicting the oldest if full."""
        return self._add_batch(items)

    def get_next(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        time_stacked: bool = True,
        *,
        within_episodes: bool = False,
        pad_episodes: bool = False,
        seed: types.Seed | None = None,
    ) -> Nest:
        """Samples `[S, n, ...]` windows, with replacement.

        Args:
            sample_batch_size: S. None omits that dimension.
            num_steps: n, the number of consecutive steps of one environment. None omits that
                dimension.
            time_stacked: If False, returns n nests of `[S, ...]` instead of one nest.
            within_episodes: Whether to sample only windows within one episode. A boundary row,
                which holds the final observation, can then only be the last row of a window.
            pad_episodes: Whether windows start at every step of an episode except its boundary row.
                A window that reaches the episode's last row is padded by repeating that row.
            seed: An integer, or a pair of integers, that determines this sample.
        """
        if seed is None and not (within_episodes or pad_episodes):
            return self._get_next(sample_batch_size, num_steps, time_stacked)
        options = _get_non_default_options(within_episodes, pad_episodes, seed)
        return self._get_next(sample_batch_size, num_steps, time_stacked, **options)

    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        sequence_preprocess_fn: Callable[[Nest], Nest] | None = None,
        single_deterministic_pass: bool = False,
        *,
        within_episodes: bool = False,
        pad_episodes: bool = False,
        seed: int | None = None,
    ) -> tf.data.Dataset:
        """Returns an infinite dataset of `get_next` samples of the current contents.

        Lists in the spec become tuples, since tf.data does not support lists.

        Args:
            sample_batch_size: As in `get_next`.
            num_steps: As in `get_next`.
            num_parallel_calls: The number of elements that may be read concurrently.
            sequence_preprocess_fn: Transforms each sequence. Only `ReverbReplayBuffer` supports it.
            single_deterministic_pass: If True, the dataset is finite, and yields the items that are
                stored when an iteration starts, oldest first.
            within_episodes: As in `get_next`.
            pad_episodes: As in `get_next`.
            seed: If set, every iteration uses the same sequence of random keys.
        """
        options = _get_non_default_options(within_episodes, pad_episodes, seed)
        arguments: dict[str, Any] = {
            "sample_batch_size": sample_batch_size,
            "num_steps": num_steps,
            "sequence_preprocess_fn": sequence_preprocess_fn,
            "num_parallel_calls": num_parallel_calls,
        }
        if not single_deterministic_pass:
            return self._as_dataset(**arguments, **options)
        if options:
            raise UserError(
                f"{' and '.join(options)} applies to sampling, not to single_deterministic_pass"
            )
        return self._single_deterministic_pass_dataset(**arguments)

    def as_minibatches(
        self,
        minibatch_size: int,
        num_epochs: int = 1,
        *,
        drop_remainder: bool = False,
        seed: int | None = None,
    ) -> tf.data.Dataset:
        """Returns a dataset of shuffled minibatches that contains each item once per epoch.

        Each iteration copies the contents when it starts.

        Args:
            minibatch_size: The leading dimension of each element.
            num_epochs: The number of passes over the items.
            drop_remainder: Whether to drop the incomplete last minibatch of each epoch.
            seed: The shuffle seed, or None to use TensorFlow's global generator.
        """
        return _datasets.create_minibatch_dataset(
            self._gather_tensors, minibatch_size, num_epochs, drop_remainder, seed
        )

    def gather_all(self, *, length: int | None = None) -> Nest:
        """Returns a copy of the contents as `[B, T, ...]`, oldest first.

        Args:
            length: If set, only the newest `length` steps are returned, with a static shape.
        """
        return self._gather_all() if length is None else self._gather_all(length=length)

    def clear(self) -> Any:
        """Empties the buffer."""
        return self._clear()

    def get_state(self) -> Nest:
        """Returns the contents and the random state as arrays and JSON values."""
        raise NotImplementedError

    def set_state(self, state: Nest) -> None:
        """Restores a result of `get_state`. An incompatible `state` raises and changes nothing."""
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `get_state()` to the file `path`, atomically."""
        state_file.save(path, self.get_state(), migrations.REPLAY_BUFFER)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces the contents with the file that a NumPy or TensorFlow buffer saved to `path`."""
        self.set_state(state_file.load(path, migrations.REPLAY_BUFFER))

    def _gather_tensors(self) -> Nest:
        """Returns `gather_all()` as tensors that are read when the graph runs."""
        return self.gather_all()

    def _num_frames(self) -> Any:
        raise NotImplementedError

    def _add_batch(self, items: Nest) -> Any:
        raise NotImplementedError

    def _get_next(
        self, sample_batch_size: int | None, num_steps: int | None, time_stacked: bool
    ) -> Nest:
        raise NotImplementedError

    def _as_dataset(
        self,
        sample_batch_size: int | None,
        num_steps: int | None,
        sequence_preprocess_fn: Callable[[Nest], Nest] | None,
        num_parallel_calls: int | None,
    ) -> tf.data.Dataset:
        raise NotImplementedError

    def _single_deterministic_pass_dataset(
        self,
        sample_batch_size: int | None,
        num_steps: int | None,
        sequence_preprocess_fn: Callable[[Nest], Nest] | None,
        num_parallel_calls: int | None,
    ) -> tf.data.Dataset:
        raise NotImplementedError

    def _gather_all(self, **options: Any) -> Nest:
        raise NotImplementedError

    def _clear(self) -> Any:
        raise NotImplementedError


def _get_non_default_options(
    within_episodes: bool, pad_episodes: bool, seed: types.Seed | None
) -> dict[str, Any]:
    """Returns the keyword arguments that are set, which are the only ones passed to a hook."""
    flags = {"within_episodes": within_episodes, "pad_episodes": pad_episodes}
    options = {name: value for name, value in flags.items() if value}
    return options if seed is None else {**options, "seed": seed}
