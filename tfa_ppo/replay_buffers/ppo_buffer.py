"""A rollout buffer with generalized advantage estimation (GAE), for custom PPO loops."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

import numpy as np
import numpy.typing as npt

from tfa_ppo._core import interrupts, memory_limit, spec_checks
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers._host_store import HostStore
from tfa_ppo.replay_buffers._item_spec import ItemSpec
from tfa_ppo.replay_buffers._ring import Ring
from tfa_ppo.specs.array_spec import ArraySpec
from tfa_ppo.typing import types

_SCALAR_FIELDS = ("reward", "mask", "value", "action_log_prob", "bootstrap_value")
# The row indices of the sequences, the float32 inputs and outputs of GAE, and the insert offsets.
_BOOKKEEPING_BYTES_PER_ROW = 64


class _Rollout(TypedDict):
    """The result of `PPOBuffer.rollout`.

    Attributes:
        rows: One `[N, ...]` array per field.
        streams: The row indices and the final value of each environment.
    """

    rows: dict[str, np.ndarray]
    streams: list[tuple[np.ndarray, float]]


def _create_column_property(name: str) -> property:
    """Returns a property that reads the field `name` of a `PPOBuffer` as a tensor."""
    return property(lambda self: self._to_tensor(self._get_column(name)), doc=f'`get()["{name}"]`.')


class PPOBuffer:
    """Stores one rollout, and computes its advantages and returns.

    Rows are stored in host memory, in insertion order. `insert` does not import TensorFlow.

    Args:
        obs_shape: The shape of one observation.
        action_shape: The shape of one action; `()` for a discrete action.
        size: The maximum number of transitions, over all environments and merged rollouts.
        device: The device of the returned tensors, such as `cpu` or `gpu:1`.
        num_envs: If above 1, the leading dimension of every argument of `insert`.
        obs_dtype: The storage dtype of observations.
        action_dtype: The storage dtype of actions.
        legal_mask_shape: If set, each transition also has a boolean `legal_mask` of this shape.
    """

    def __init__(
        self,
        obs_shape: Sequence[int] | int,
        action_shape: Sequence[int] | int,
        size: int,
        device: str = "cpu",
        *,
        num_envs: int = 1,
        obs_dtype: npt.DTypeLike = np.float32,
        action_dtype: npt.DTypeLike = np.float32,
        legal_mask_shape: Sequence[int] | int | None = None,
    ) -> None:
        for name, count in (("size", size), ("num_envs", num_envs)):
            if not isinstance(count, int | np.integer) or count < 1:
                raise UserError(f"{name} is {count!r}; pass a positive integer.")
        if size < num_envs:
            raise UserError(f"size={size} counts all environments; raise it to {num_envs} or more.")
        self._size, self._num_envs, self._device = size, num_envs, _resolve_device(device)
        self._spec = {name: ArraySpec((), np.float32) for name in _SCALAR_FIELDS}
        self._spec["obs"] = ArraySpec(_normalize_shape(obs_shape), obs_dtype)
        self._spec["action"] = ArraySpec(_normalize_shape(action_shape), action_dtype)
        if legal_mask_shape is not None:
            self._spec["legal_mask"] = ArraySpec(_normalize_shape(legal_mask_shape), bool)
        memory_limit.check_memory(
            # Reading copies every column once.
            (2 * memory_limit.get_spec_bytes(self._spec) + _BOOKKEEPING_BYTES_PER_ROW) * int(size),
            f"a buffer of {size:,} transitions",
            "lower size",
        )
        # Uses the store directly, because the NumPy buffer is a tf.Module and imports TensorFlow.
        self._store = HostStore(ItemSpec(self._spec), Ring(1, int(size)))
        self._last_value: np.ndarray | None = None
        self.clear()

    obs_buf = _create_column_property("obs")
    action_buf = _create_column_property("action")
    reward_buf = _create_column_property("reward")
    mask_buf = _create_column_property("mask")
    value_buf = _create_column_property("value")
    action_log_prob_buf = _create_column_property("action_log_prob")
    legal_mask_buf = _create_column_property("legal_mask")
    return_buf = _create_column_property("return")
    adv_buf = _create_column_property("adv")

    def __len__(self) -> int:
        """Returns the number of stored transitions."""
        return self._store.step_count

    def clear(self) -> None:
        """Empties the buffer. Tensors that it returned earlier keep their values."""

        def write() -> None:
            self._store.reset(0)
            self._insert_starts: list[int] = []
            # A sequence is one environment's row indices, in time order, and the value estimate
            # after its last row.
            self._merged_sequences: list[tuple[np.ndarray, float]] = []
            self._invalidate_cache()

        interrupts.run_to_completion(write)

    def insert(
        self,
        obs: npt.ArrayLike,
        action: npt.ArrayLike,
        reward: npt.ArrayLike,
        mask: npt.ArrayLike,
        value: npt.ArrayLike,
        action_log_prob: npt.ArrayLike,
        *,
        legal_mask: npt.ArrayLike | None = None,
        bootstrap_value: npt.ArrayLike | None = None,
    ) -> None:
        """Adds one step of each environment, or raises and adds nothing.

        Args:
            obs: the observation that the action was chosen for.
            action: the action as it was sampled, before any clipping.
            reward: the reward for `action`.
            mask: 0 if this step ended the episode, else 1.
            value: the critic's estimate for `obs`.
            action_log_prob: the log-probability of `action`, summed over its dimensions.
            legal_mask: which actions were legal, if the buffer has a `legal_mask_shape`.
            bootstrap_value: where a time limit ended the episode, the value of its final
                observation; 0 where it terminated. Read only where `mask` is 0.
        """
        if (legal_mask is None) == ("legal_mask" in self._spec):
            raise UserError("Pass legal_mask if, and only if, the buffer has a legal_mask_shape.")
        if bootstrap_value is None:
            bootstrap_value = np.zeros(self._num_envs)
        scalars = (reward, mask, value, action_log_prob, bootstrap_value)
        arguments: dict[str, object] = dict(zip(_SCALAR_FIELDS, scalars, strict=True))
        arguments |= {"obs": obs, "action": action, "legal_mask": legal_mask}
        rows = {
            name: self._validate_argument(name, arguments[name], spec)
            for name, spec in self._spec.items()
        }
        if (rows["mask"] * (1 - rows["mask"])).any():
            raise UserError(f"mask is {mask!s}; pass 0 where the episode ended and 1 elsewhere.")
        self._append_rows(rows, self._insert_starts, [len(self)])

    def compute_returns_and_advantage(
        self, last_value: npt.ArrayLike | None = None, gamma: float = 0.99, gae_lambda: float = 0.95
    ) -> None:
        """Computes and stores each row's GAE advantage, and its return: advantage plus value.

        Args:
            last_value: the value of each environment's observation after the last `insert`. It may
                be omitted if those steps all ended episodes, or if all rows came from `merge`.
            gamma: the discount factor.
            gae_lambda: GAE's lambda.
        """
        for name, fraction in (("gamma", gamma), ("gae_lambda", gae_lambda)):
            if not 0 <= fraction <= 1:
                raise UserError(f"{name} is {fraction!r}; pass a number from 0 to 1.")
        mask, value = self._get_column("mask"), self._get_column("value")
        sequences = self._get_sequences(last_value)
        # The sequences are concatenated. Where the recursion stops, the discounted bootstrap value
        # is added to the reward.
        continuation_mask = mask.copy()
        final_values = (1 - mask) * self._get_column("bootstrap_value")
        for rows, final_value in sequences:
            continuation_mask[rows[-1]] = 0
            final_values[rows[-1]] += mask[rows[-1]] * final_value
        order = np.concatenate([rows for rows, _ in sequences])
        reward = self._get_column("reward") + gamma * final_values
        terms = np.stack([value, gamma * continuation_mask, reward]).astype(np.float32)[:, order]
        advantage = np.empty_like(value)
        advantage[order] = _get_gae_function()(terms, np.float32(gae_lambda))

        def write() -> None:
            self._columns |= {"adv": advantage, "return": advantage + value}
            self._last_value = None if last_value is None else np.array(last_value)

        interrupts.run_to_completion(write)

    def get(self) -> dict[str, types.Tensor]:
        """Returns the stored fields as `[len(self), ...]` tensors, by name.

        The keys are `obs`, `action`, `reward`, `mask`, `value`, `action_log_prob`, `return`, `adv`
        (not normalized) and, if the buffer has one, `legal_mask`.
        """
        names = ["adv", "return", *(name for name in self._spec if name != "bootstrap_value")]
        return {name: self._to_tensor(self._get_column(name)) for name in names}

    def rollout(self, last_value: npt.ArrayLike | None = None) -> _Rollout:
        """Returns a copy of the contents as arrays, which a worker process can send to `merge`.

        Args:
            last_value: The value of each environment's observation after the last `insert`.
                Defaults to the one passed to `compute_returns_and_advantage`.
        """
        sequences = self._get_sequences(self._last_value if last_value is None else last_value)
        return {
            "rows": {name: self._get_column(name).copy() for name in self._spec},
            "streams": sequences,
        }

    def merge(self, other: PPOBuffer | _Rollout) -> None:
        """Appends the transitions of another buffer in one block copy.

        Args:
            other: A `PPOBuffer`, or the result of its `rollout(last_value)`. GAE treats each of its
                environments as a separate sequence, with its own last value.
        """
        rollout = other.rollout() if isinstance(other, PPOBuffer) else other
        if not isinstance(rollout, Mapping) or rollout.keys() != {"rows", "streams"}:
            raise UserError(
                f"other has type {type(other).__name__} and is not a rollout; pass a PPOBuffer or "
                "the result of its rollout()."
            )
        expected = {name: (spec.shape, spec.dtype) for name, spec in self._spec.items()}
        actual = {
            name: (column.shape[1:], column.dtype) for name, column in rollout["rows"].items()
        }
        for name in sorted({*expected, *actual}):
            if expected.get(name) != actual.get(name):
                raise UserError(
                    f"{name} is {actual.get(name)} in the rollout and {expected.get(name)} here; "
                    "make both buffers with the same shapes and dtypes."
                )
        sequences = [(rows + len(self), final_value) for rows, final_value in rollout["streams"]]
        self._append_rows(rollout["rows"], self._merged_sequences, sequences)

    def _invalidate_cache(self) -> None:
        """Discards the cached columns, the advantages, the returns and the last value."""
        self._columns: dict[str, np.ndarray] = {}
        self._last_value = None

    def _append_rows[Entry](
        self, rows: Mapping[str, np.ndarray], index: list[Entry], entries: list[Entry]
    ) -> None:
        """Stores `[n, ...]` rows and extends `index` with the `entries` that locate them."""
        start, row_count = len(self), len(rows["mask"])
        if start + row_count > self._size:
            raise UserError(
                f"The buffer is full: it holds {start} of {self._size} transitions and cannot take "
                f"{row_count} more. Call clear() after each update, or raise size."
            )
        block, entry_count = [rows[name][None] for name in sorted(self._spec)], len(index)

        def write() -> None:
            if len(self) == start:  # The store's add is all or nothing.
                self._store.add_block(block)
            index[entry_count:] = entries
            self._invalidate_cache()

        interrupts.run_to_completion(write)

    def _validate_argument(self, name: str, value: object, spec: ArraySpec) -> np.ndarray:
        """Validates the argument `name`, and returns `value` as `[num_envs, ...]` of `spec`."""
        array, shape = np.asarray(value), (self._num_envs, *spec.shape)
        valid_shapes = [shape, spec.shape] if self._num_envs == 1 else [shape]
        # A critic's output often has a trailing dimension of 1, and a sampled action often lacks
        # one.
        is_scalar = spec.shape in ((), (1,))
        is_reshapeable = (
            is_scalar
            and array.ndim <= 2
            and array.size == self._num_envs == len(np.atleast_1d(array))
        )
        if array.shape not in valid_shapes and not is_reshapeable:
            raise UserError(f"{name} has shape {array.shape}; the buffer needs {valid_shapes[-1]}.")
        is_numeric = spec_checks.is_numeric(array.dtype)
        is_floating = spec_checks.is_floating(spec.dtype)
        # Reported by the checks below.
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(spec.dtype).reshape(shape) if is_numeric else None
        if converted is None or not np.isfinite(converted if is_floating else array).all():
            raise UserError(f"{name} contains non-numeric or non-finite values; nothing was added.")
        if not is_floating and (converted != array.reshape(shape)).any():
            raise UserError(
                f"{name} contains values that its storage dtype, {spec.dtype}, cannot represent; "
                "use another dtype."
            )
        return converted

    def _get_sequences(self, last_value: npt.ArrayLike | None) -> list[tuple[np.ndarray, float]]:
        """Returns the row indices and the final value of each environment, merged ones included."""
        if not self._insert_starts:
            return list(self._merged_sequences)
        rows = np.add.outer(np.arange(self._num_envs), self._insert_starts)
        if last_value is None:
            if self._get_column("mask")[rows[:, -1]].any():
                raise UserError(
                    "An episode is still running, so pass last_value to "
                    "compute_returns_and_advantage, or to rollout before a merge."
                )
            last_value = np.zeros(self._num_envs)
        final_value = self._validate_argument(
            "last_value", last_value, self._spec["value"]
        ).tolist()
        return [*zip(rows, final_value, strict=True), *self._merged_sequences]

    def _get_column(self, name: str) -> np.ndarray:
        """Returns the `[len(self), ...]` array of the field `name`, cached until the next write."""
        if not len(self):
            raise UserError("The buffer is empty; insert transitions first.")
        if not self._columns:
            self._columns = self._store.items.pack([x[0] for x in self._store.read_newest()])
        if name in self._columns:
            return self._columns[name]
        if name == "legal_mask":
            raise AttributeError("This buffer has no legal masks; give it a legal_mask_shape.")
        raise UserError("Call compute_returns_and_advantage(last_value) after the last insert.")

    def _to_tensor(self, array: np.ndarray) -> types.Tensor:
        import tensorflow as tf

        with tf.device(self._device):
            return tf.identity(array)


def _normalize_shape(shape: Sequence[int] | int) -> Sequence[int]:
    """Returns an integer `shape` as `(shape,)`, and a sequence unchanged."""
    return (shape,) if isinstance(shape, int | np.integer) else shape


def _resolve_device(device: str) -> str:
    """Returns TensorFlow's name of `device`, such as `GPU:0` for `cuda`, if it exists."""
    if device == "cpu":
        return "CPU:0"
    import tensorflow as tf

    available_names = [d.name.removeprefix("/device:") for d in tf.config.list_logical_devices()]
    name = str(device).upper().removeprefix("/").removeprefix("DEVICE:").replace("CUDA", "GPU")
    name = name if ":" in name else f"{name}:0"
    if name not in available_names:
        raise UserError(
            f"There is no device {device!r}; choose from {', '.join(available_names).lower()}."
        )
    return name


@functools.cache
def _get_gae_function() -> Callable[..., types.Tensor]:
    """Returns a function that computes GAE from stacked `[values, discounts, rewards]`.

    It is traced once for all lengths.
    """
    import tensorflow as tf

    from tfa_ppo.utils import value_ops

    def compute_advantages(terms: tf.Tensor, td_lambda: tf.Tensor) -> tf.Tensor:
        values, discounts, rewards = tf.unstack(terms)
        return value_ops.generalized_advantage_estimation(values, 0, discounts, rewards, td_lambda)

    signature = [tf.TensorSpec([3, None]), tf.TensorSpec([])]
    return tf.function(compute_advantages, input_signature=signature, autograph=False)
