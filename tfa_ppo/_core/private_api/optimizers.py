"""Where Keras 3, Keras 2 and `tf.compat.v1` optimizers store hyperparameters and averages."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import keras

# The attributes, and the keys of Keras 2's `_hyper`, that may hold a function of no arguments.
CALLABLE_HYPERPARAMETERS = frozenset(
    prefix + name
    for prefix in ("", "_")
    for name in (
        *("lr", "learning_rate", "beta1", "beta2", "beta_1", "beta_2"),
        *("epsilon", "rho", "decay", "momentum"),
    )
)


def flatten_optimizer(optimizer: object) -> list[Any]:
    """Returns `optimizer` and every optimizer that it wraps."""
    wrapped = [getattr(optimizer, "inner_optimizer", None), *getattr(optimizer, "optimizers", ())]
    children = [child for child in wrapped if child is not None]
    return [optimizer, *(leaf for child in children for leaf in flatten_optimizer(child))]


def get_hyperparameter_mappings(optimizer: object) -> list[MutableMapping[str, Any]]:
    """Returns the live mappings that hold the hyperparameters of `flatten_optimizer`'s results."""
    mappings = [vars(leaf) for leaf in flatten_optimizer(optimizer)]
    return mappings + [mapping["_hyper"] for mapping in mappings if "_hyper" in mapping]


def get_step_variable(attributes: Mapping[str, object]) -> keras.Variable:
    """Returns what the Keras 3 optimizer whose `vars` are `attributes` passes to its schedule."""
    return attributes["_iterations"]


def get_moving_average(
    optimizer: keras.optimizers.Optimizer, variable: keras.Variable
) -> keras.Variable | None:
    """Returns the `use_ema` average of `variable`, or None if `optimizer` has none for it."""
    index = optimizer._trainable_variables_indices.get(optimizer._var_key(variable))
    if index is None or not optimizer.use_ema:
        return None
    return optimizer._model_variables_moving_average[index]
