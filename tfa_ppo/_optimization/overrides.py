"""Calls agent methods that a subclass may override, with TF-Agents' calling conventions."""

import inspect
from collections.abc import Callable
from typing import Any, cast

import tensorflow as tf

from tfa_ppo._core import tracing


def overridable[Method: Callable[..., object]](method: Method) -> Method:
    """Disables AutoGraph for a method that an override may call through `super()`."""
    return cast(Method, tf.autograph.experimental.do_not_convert(method))


def call[Result](method: Callable[..., Result], *args: object, **keywords: object) -> Result:
    """Calls `method`, through AutoGraph if it is user code, so that it can branch on tensors."""
    args, keywords = adapt_arguments(method, args, keywords)
    return tracing.convert_user_function(method)(*args, **keywords)


def adapt_arguments(
    method: Callable[..., object],
    args: tuple[object, ...],
    keywords: dict[str, object],
    /,
    **keyword_only: object,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns positional and keyword arguments that the signature of `method` accepts.

    Args:
        method: A method that may be an override with other parameter names, or with `*args`.
        args: The positional arguments.
        keywords: Arguments in the order of the base method's parameters. They are appended to
            `args` if `method` does not accept their names.
        **keyword_only: Arguments that are always passed by name.
    """
    if not tracing.is_library_code(method):
        try:
            inspect.signature(method).bind(*args, **keywords, **keyword_only)
        except TypeError:
            return (*args, *keywords.values()), keyword_only
    return args, keywords | keyword_only
