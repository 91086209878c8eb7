"""Records the losses that layers add during the last call of each network."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import tensorflow as tf

from tfa_ppo._core.private_api import keras_layers
from tfa_ppo.errors import UserError


class _LastCalls(threading.local):
    """Per thread, so that a call by an acting thread does not replace the learner's losses."""

    def __init__(self) -> None:
        self.by_network: weakref.WeakKeyDictionary[
            object, tuple[tf.Graph, list[keras_layers.LayerLoss]]
        ] = weakref.WeakKeyDictionary()


_last_calls = _LastCalls()


@contextlib.contextmanager
def record_call(network: object, training: bool | tf.Tensor | None) -> Iterator[None]:
    """Treats the `with` body as one call of `network`, whose layers default to `training`."""
    with keras_layers.call_scope(training) as losses:
        yield
    if losses:
        _last_calls.by_network[network] = tf.compat.v1.get_default_graph(), losses
    else:
        _last_calls.by_network.pop(network, None)


def get_call_losses(network: object) -> list[tf.Tensor]:
    """Returns the activity regularizers and `add_loss` terms of this thread's last call."""
    graph, losses = _last_calls.by_network.get(network, (None, []))
    return get_loss_values(losses, graph)


def get_loss_values(
    losses: list[keras_layers.LayerLoss], graph: tf.Graph | None
) -> list[tf.Tensor]:
    """Returns the tensors of `losses`, or raises `UserError` if one is not in `graph` itself."""
    for loss in losses:
        if tf.is_symbolic_tensor(loss.value) and loss.value.graph is not graph:
            raise UserError(
                f"The layer {loss.layer_name} adds a loss inside a loop, a branch or a "
                "tf.function, where the update cannot read it; regularize a layer outside it."
            )
    if tf.executing_eagerly():  # The tensors of a traced call have no value.
        return [loss.value for loss in losses if not tf.is_symbolic_tensor(loss.value)]
    return [loss.value for loss in losses]
