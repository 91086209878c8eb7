"""TensorFlow checkpoints that are compared with the live objects before anything is restored."""

import os
from pathlib import Path
from typing import Any, SupportsInt

import keras
import tensorflow as tf

from tfa_ppo._storage import checkpoint_files
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.utils._checkpoint_manager import AtomicCheckpointManager


class Checkpointer:
    """Saves the objects in `kwargs` under `ckpt_dir`, and restores the latest save when built.

    A corrupt checkpoint raises before any object is modified, as does one whose weights,
    normalizers or layer settings differ from the objects'. Other differences are logged, except
    optimizer slots, which are restored when the optimizer creates them, and keywords that are
    stored but not requested. A kill during `save` leaves the previous checkpoint or the new one.

    TensorFlow stores a `tf.compat.v1` optimizer's slots for a Keras 3 weight only if some object
    also holds that weight's `.value`, as this package's agents do.

    Weights are compared by presence, shape and dtype. If `ckpt-N.layers.json` exists, Keras layers
    are compared by class, activation, stride, padding, vocabulary, bin boundaries and fixed
    statistics. Any other variable without a stored value is unchanged, and a stored value without a
    variable is restored when the variable is created.

    After an interrupted save, the latest checkpoint may be named `backup-ckpt-N`. Saves to one
    directory are serialized across threads, and across processes except on Windows and on file
    systems without locks.

    Args:
        ckpt_dir: The checkpoint directory, which is created if it does not exist.
        max_to_keep: How many of the latest saves to keep.
        **kwargs: Trackable objects: agents, policies, buffers, metrics, variables.
    """

    def __init__(
        self, ckpt_dir: str | os.PathLike[str], max_to_keep: int | None = 20, **kwargs: Any
    ) -> None:
        directory = os.fspath(ckpt_dir)
        if not checkpoint_files.is_remote(directory):
            directory = str(Path(directory).absolute())
            os.makedirs(os.path.realpath(directory), exist_ok=True)
            checkpoint_files.get_readable_path(directory)  # Raises now if a restore would.
        checkpoint = tf.train.Checkpoint(**kwargs)
        self._manager = AtomicCheckpointManager(checkpoint, directory, max_to_keep)
        _, self._status = self._manager.restore_latest()

    @property
    def checkpoint_exists(self) -> bool:
        return self._manager.latest_checkpoint is not None

    @property
    def manager(self) -> tf.train.CheckpointManager:
        return self._manager

    def initialize_or_restore(self, session: None = None) -> Any:
        """Returns the status of the restore that the constructor performed."""
        if session is not None:
            raise UserError("Checkpointer does not support TF1 sessions; pass no session.")
        return self._status

    def save(
        self, global_step: SupportsInt, options: tf.train.CheckpointOptions | None = None
    ) -> None:
        """Writes checkpoint `global_step`; raises `TrainingError` if a weight is not finite."""
        # A traced save cannot read values.
        view = tf.train.TrackableView(self._manager.checkpoint)
        for item in view.descendants() if tf.executing_eagerly() else ():
            weight = item.value if isinstance(item, keras.Variable) else item
            # Scalars are exempt, because some, such as a best return, start at infinity.
            is_weight = isinstance(weight, tf.Variable) and weight.trainable and weight.shape.rank
            if (
                is_weight
                and weight.dtype.is_floating
                and not tf.reduce_all(tf.math.is_finite(weight))
            ):
                raise TrainingError(f"{weight.name} holds NaN or infinity, so nothing was saved.")
        self._manager.save(checkpoint_number=global_step, options=options)
