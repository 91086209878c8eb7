"""Sets and dicts that compare by `is`, so that they can hold variables and lists."""

import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, MutableSet
from typing import Any, Self

__all__ = [
    "ObjectIdentityDictionary",
    "ObjectIdentitySet",
    "ObjectIdentityWeakKeyDictionary",
    "ObjectIdentityWeakSet",
    "Reference",
]


class Reference:
    """A hashable wrapper of any object, equal only to a `Reference` to the same object."""

    def __init__(self, wrapped: object) -> None:
        self._wrapped = wrapped

    def deref(self) -> Any:
        return self._wrapped

    unwrapped = property(deref)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reference) and other._wrapped is self._wrapped

    def __hash__(self) -> int:
        return id(self._wrapped)


class ObjectIdentityDictionary(MutableMapping[Any, Any]):
    """A dict whose keys are compared by `is`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Callable[[], Any], Any]] = {}

    def _create_key_reference(self, key: object) -> Callable[[], Any]:
        """Returns a function that returns `key`, and holds a strong reference to it."""
        return Reference(key).deref

    def __getitem__(self, key: object) -> Any:
        return self._entries[id(key)][1]

    def __setitem__(self, key: object, value: object) -> None:
        self._entries[id(key)] = self._create_key_reference(key), value

    def __delitem__(self, key: object) -> None:
        del self._entries[id(key)]

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        return iter([key_reference() for key_reference, _ in list(self._entries.values())])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.items())})"


class ObjectIdentityWeakKeyDictionary(ObjectIdentityDictionary):
    """An identity dict that removes an entry when its key is garbage-collected."""

    def _create_key_reference(self, key: object) -> Callable[[], Any]:
        """Returns a weak reference to `key` that removes its entry when `key` is collected."""
        entries, key_id = self._entries, id(key)
        return weakref.ref(key, lambda _: entries.pop(key_id, None))


class ObjectIdentitySet(MutableSet[Any]):
    """A set whose members are compared by `is`, and kept in insertion order."""

    _dictionary = ObjectIdentityDictionary

    def __init__(self, *args: Iterable[object]) -> None:
        self._members = self._dictionary()
        self.update(list(*args))

    def __contains__(self, key: object) -> bool:
        return key in self._members

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members)

    def add(self, key: object) -> None:
        self._members[key] = None

    def discard(self, key: object) -> None:
        self._members.pop(key, None)

    def update(self, items: Iterable[object]) -> None:
        for item in items:
            self.add(item)

    def intersection(self, items: Iterable[object]) -> Self:
        return type(self)(item for item in items if item in self)

    def difference(self, items: Iterable[object]) -> Self:
        others = ObjectIdentitySet(items)
        return type(self)(item for item in self if item not in others)


class ObjectIdentityWeakSet(ObjectIdentitySet):
    """An identity set that removes a member when it is garbage-collected."""

    _dictionary = ObjectIdentityWeakKeyDictionary
