"""Private attributes of TF-Agents' classes, which subclasses written for it read and set."""

import operator
from typing import Any


class AttributeAlias:
    """A descriptor that reads the attribute `path`, unless the instance overrides this name."""

    def __init__(self, path: str) -> None:
        self._path, self._get_attribute = path, operator.attrgetter(path)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else self._get_attribute(instance)


class WritableAttributeAlias(AttributeAlias):
    """A descriptor that reads and writes the attribute `path`."""

    def __set__(self, instance: object, value: object) -> None:
        setattr(instance, self._path, value)
