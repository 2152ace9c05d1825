"""A table of functions, each of which registers itself where it is defined."""

from collections.abc import Callable
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")
F = TypeVar("F", bound=Callable[..., Any])


class Registry(dict[K, V]):
    """A dictionary that is filled by a decorator."""

    def register(self, *keys: K) -> Callable[[F], F]:
        """Return a decorator that registers a function under these keys."""

        def enter(function: F) -> F:
            entries: dict[K, Any] = dict.fromkeys(keys, function)
            self.update(entries)
            return function

        return enter
