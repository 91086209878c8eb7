"""Prints summaries of networks and Keras models."""

from collections.abc import Callable, Sequence

from tfa_ppo.errors import UserError
from tfa_ppo.networks.network import Network
from tfa_ppo.typing import types

__all__ = ["print_summary"]


def print_summary(
    model: types.Network,
    line_length: int | None = None,
    positions: Sequence[float] | None = None,
    print_fn: Callable[[str], object] | None = None,
    expand_nested: bool = False,
    show_trainable: bool = False,
    layer_range: Sequence[str] | None = None,
) -> None:
    """Calls `model.summary`, which for a `Network` lists every weight, including nested ones.

    The other arguments are those of `keras.Model.summary`. A `Network` does not support
    `positions`, `show_trainable` or `layer_range`.
    """
    if not isinstance(model, Network):
        model.summary(line_length, positions, print_fn, expand_nested, show_trainable, layer_range)
    elif show_trainable or layer_range is not None:
        raise UserError(
            f"show_trainable={show_trainable} and layer_range={layer_range} apply only to Keras "
            "models; omit both for a Network."
        )
    else:
        model.summary(line_length, positions, print_fn)
