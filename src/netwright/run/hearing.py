"""Passing on findings that are already made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from netwright.spec.findings import Finding, _listener, listening


def tell(found: Finding) -> None:
    _listener.get()(found)


@contextmanager
def overhearing(listener: Callable[[Finding], None]) -> Iterator[None]:
    """Send notes and warnings to `listener` too."""
    outer = _listener.get()

    def both(found: Finding) -> None:
        listener(found)
        outer(found)

    with listening(both):
        yield
