"""A client whose methods take and return tensors, eagerly and in a graph."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core.nests import Nest
from tfa_ppo.errors import UserError
from tfa_ppo.reverb import _service, client
from tfa_ppo.reverb.replay_sample import ReplaySample, SampleInfo


class TFClient:
    """A `Client` whose methods are TensorFlow ops.

    Args:
        server_address: `localhost:{server.port}`.
        shared_name: Ignored, since there is no connection to share.
        name: The prefix of the ops' names.
    """

    def __init__(
        self, server_address: str, shared_name: str | None = None, name: str = "reverb"
    ) -> None:
        self._client, self._name = client.Client(server_address), name
        self._port = _service.parse_port(server_address)

    @property
    def server_address(self) -> str:
        return self._client.server_address

    def sample(self, table: str, data_dtypes: Nest, name: str | None = None) -> ReplaySample:
        """Samples one single-step item, without a time dimension.

        Args:
            table: The table's name.
            data_dtypes: A nest of dtypes, which determines the structure of the data.
            name: The name of the op.
        """
        info_dtypes, dtypes = SampleInfo.tf_dtypes(), tree.flatten(data_dtypes)

        def sample_item(table: np.ndarray) -> list[np.ndarray]:
            (steps,) = self._client.sample(_decode_string(table))
            if not isinstance(steps, list) or len(steps) != 1:
                raise UserError(f"The item has {len(steps)} steps, not 1; use TrajectoryDataset")
            info, data = steps[0]
            pairs = zip(info, tf.nest.flatten(info_dtypes), strict=True)
            return [np.array(value, dtype.as_numpy_dtype) for value, dtype in pairs] + data

        name = name or f"{self._name}_sample"
        leaves = tf.numpy_function(sample_item, [table], [*info_dtypes, *dtypes], name=name)
        info = SampleInfo._make(tf.ensure_shape(leaf, []) for leaf in leaves[: len(info_dtypes)])
        return ReplaySample(info, tree.unflatten_as(data_dtypes, leaves[len(info) :]))

    def insert(
        self,
        data: Sequence[tf.Tensor],
        tables: tf.Tensor,
        priorities: tf.Tensor,
        name: str | None = None,
    ) -> None:
        """Inserts one step as an item of one or more tables.

        Args:
            data: The leaves of the step.
            tables: `[N]` table names.
            priorities: `[N]` priorities, one per table.
            name: The name of the op.
        """

        def insert(tables: np.ndarray, priorities: np.ndarray, *leaves: np.ndarray) -> None:
            _require_equal_lengths("tables", tables, priorities)
            names = map(_decode_string, tables)
            self._client.insert(leaves, dict(zip(names, priorities, strict=True)))

        inputs = [tf.convert_to_tensor(value) for value in (tables, priorities, *data)]
        tf.numpy_function(insert, inputs, [], name=name or f"{self._name}_insert")

    def update_priorities(
        self, table: str, keys: tf.Tensor, priorities: tf.Tensor, name: str | None = None
    ) -> None:
        """Sets the priorities of items. The keys of removed items are ignored.

        Args:
            table: The table's name.
            keys: `[N]` uint64 item keys.
            priorities: `[N]` new priorities.
            name: The name of the op.
        """

        def update(table: np.ndarray, keys: np.ndarray, priorities: np.ndarray) -> None:
            _require_equal_lengths("keys", keys, priorities)
            table_state = _service.get_service(self._port).get_table(_decode_string(table))
            table_state.mutate_priorities(zip(keys.tolist(), priorities.tolist(), strict=True))

        keys = tf.convert_to_tensor(keys, tf.uint64)
        inputs = [table, keys, tf.convert_to_tensor(priorities, dtype_hint=tf.float64)]
        tf.numpy_function(update, inputs, [], name=name or f"{self._name}_update_priorities")


def _decode_string(value: np.ndarray | bytes) -> str:
    """Returns `value` as a `str`. A graph passes a string as bytes, an eager call as an array."""
    return tf.compat.as_str(np.asarray(value).item())


def _require_equal_lengths(name: str, values: np.ndarray, priorities: np.ndarray) -> None:
    """Raises unless the argument `name`, `values`, and `priorities` are vectors of one length."""
    if np.ndim(values) != 1 or np.shape(values) != np.shape(priorities):
        raise UserError(
            f"{name} and priorities must be vectors of one length, got shapes {np.shape(values)} "
            f"and {np.shape(priorities)}"
        )
