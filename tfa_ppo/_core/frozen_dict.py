"""An immutable dict."""

from typing import NoReturn, Self


class FrozenDict[Key, Value](dict[Key, Value]):
    """A dict whose items cannot be added, replaced or removed. `copy()` and `|` return a `dict`.

    Unlike a `types.MappingProxyType`, it can be pickled, deep-copied and written as JSON.
    """

    def __reduce__(self) -> tuple[type[Self], tuple[dict[Key, Value]]]:
        return type(self), (dict(self),)

    def _reject_mutation(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "This dict is immutable. To change a setting, use "
            "dataclasses.replace(config, NAME={**config.NAME, KEY: VALUE})."
        )

    __setitem__ = __delitem__ = __ior__ = _reject_mutation
    clear = pop = popitem = setdefault = update = _reject_mutation
