"""Records a network's constructor arguments, and adapts arguments to its `call` signature."""

import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from tfa_ppo._core.nests import Nest

_OPTIONAL_ARGUMENTS = {"step_type": None, "network_state": (), "training": False}

# Whether the running constructor was called by `Network.copy`.
is_copying = contextvars.ContextVar("is_copying", default=False)


@dataclasses.dataclass(frozen=True, eq=False)
class ConstructorArguments:
    """Holds constructor arguments in an object that variable collection does not traverse."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@functools.cache
def _inspect_parameters(call: Callable[..., object]) -> tuple[list[inspect.Parameter], bool]:
    """Returns the named parameters after `self` and the inputs, and whether there is `**kwargs`."""
    parameters = list(inspect.signature(call).parameters.values())
    named = [
        parameter
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    return named[2:], any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def resolve_training(
    call: Callable[..., Nest], args: tuple[Nest, ...], keywords: dict[str, Nest], default: Nest
) -> tuple[Nest, dict[str, Nest]]:
    """Returns the `training` argument of a call, and `keywords` with `default` if it is omitted.

    Args:
      call: The unbound `call` method of a network.
      args: The positional arguments after the inputs.
      keywords: The keyword arguments.
      default: The `training` value of the enclosing network call, or None.
    """
    for parameter, value in zip(_inspect_parameters(call)[0], args, strict=False):
        if parameter.name == "training":
            return value, keywords
    if keywords.get("training") is None and default is not None:
        keywords = keywords | {"training": default}
    return keywords.get("training"), keywords


def adapt_keyword_arguments(
    call: Callable[..., object], positional_count: int, keywords: dict[str, Any]
) -> dict[str, Any]:
    """Returns `keywords` adapted to the signature of `call`.

    Of `step_type`, `network_state` and `training`, it drops those that `call` does not accept, and
    adds a default for those that it requires.

    Args:
      call: The unbound `call` method of a network.
      positional_count: The number of positional arguments after the inputs.
      keywords: The keyword arguments that the caller passed.
    """
    parameters, accepts_kwargs = _inspect_parameters(call)
    names = {parameter.name for parameter in parameters}
    adapted = {
        name: value
        for name, value in keywords.items()
        if accepts_kwargs or name in names or name not in _OPTIONAL_ARGUMENTS
    }
    for parameter in parameters[positional_count:]:
        if parameter.default is parameter.empty and parameter.name in _OPTIONAL_ARGUMENTS:
            adapted.setdefault(parameter.name, _OPTIONAL_ARGUMENTS[parameter.name])
    return adapted
