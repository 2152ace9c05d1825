"""A bounded cache that threads share without a lock."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class Cache(Generic[V]):
    """A cache of the `size` newest values. A pickled or copied cache is empty.

    Its table is replaced and never changed, so a reader needs no lock and a fork inherits none.
    Threads that miss at the same time each make a value, and each gets its own. An entry may go at
    any moment, so a caller keeps the value for as long as a kernel has an address within it.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[Hashable, V] = {}

    def get(self, key: Hashable, create: Callable[..., V], *arguments: Any) -> V:
        """Return the value under `key`, which is `create(*arguments)` if there is none yet."""
        try:
            return self._entries[key]
        except KeyError:
            pass
        value = create(*arguments)
        self._entries = dict([*self._entries.items(), (key, value)][-self._size :])
        return value

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Cache, (self._size,)
