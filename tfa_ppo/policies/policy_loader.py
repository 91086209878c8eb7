"""Reads what `PolicySaver` wrote."""

import os

import tensorflow as tf

from tfa_ppo.errors import UserError
from tfa_ppo.policies import _model_directory
from tfa_ppo.policies.py_tf_eager_policy import SavedModelPyTFEagerPolicy

__all__ = ["load", "materialize_saved_model"]

_Path = str | os.PathLike[str]


def load(
    saved_model_path: _Path, checkpoint_path: _Path | None = None
) -> SavedModelPyTFEagerPolicy:
    """Loads a saved policy, with the variables of `checkpoint_path` if that is given."""
    policy = SavedModelPyTFEagerPolicy(saved_model_path, load_specs_from_pbtxt=True)
    if checkpoint_path:
        policy.update_from_checkpoint(checkpoint_path)
    return policy


def materialize_saved_model(
    saved_model_path: _Path, checkpoint_path: _Path, output_path: _Path
) -> None:
    """Writes a complete SavedModel from the graphs of one and the variables of a checkpoint.

    Args:
        saved_model_path: A directory that `PolicySaver.save` wrote.
        checkpoint_path: A directory that `PolicySaver.save_checkpoint` wrote.
        output_path: The directory to create. It must not exist.
    """
    model, output = os.fspath(saved_model_path), os.fspath(output_path)
    if tf.io.gfile.exists(output):
        raise UserError(f"{output} already exists; give a new output_path.")
    load(model, checkpoint_path)  # Rejects an incompatible pair before anything is written.
    with _model_directory.write_model(output) as directory:
        with _model_directory.read_model(os.fspath(checkpoint_path)) as source:
            _copy_recursively(
                os.path.join(source, "variables"), os.path.join(directory, "variables")
            )
        names = {name.rstrip("/") for name in tf.io.gfile.listdir(model)}
        # The fingerprint describes the old variables. The graph file is the completion marker, so
        # it is copied last.
        for name in sorted(
            names - {"variables", "fingerprint.pb"}, key=lambda x: x == "saved_model.pb"
        ):
            _copy_recursively(os.path.join(model, name), os.path.join(directory, name))


def _copy_recursively(source: str, target: str) -> None:
    if not tf.io.gfile.isdir(source):
        tf.io.gfile.copy(source, target)
        return
    tf.io.gfile.makedirs(target)
    for name in tf.io.gfile.listdir(source):
        _copy_recursively(os.path.join(source, name), os.path.join(target, name))
