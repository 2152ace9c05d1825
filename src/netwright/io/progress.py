"""Letting whoever shows progress follow a long loop over samples or files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Tracker = Callable[[Sequence[Any], str], Iterable[Any]]

_tracker: ContextVar[Tracker] = ContextVar("tracker", default=lambda items, _: items)


def tracked(items: Sequence[T], doing: str) -> Iterable[T]:
    """Iterate over items for the current tracker. `doing` is a phrase like `reading labels`."""
    return _tracker.get()(items, doing)


@contextmanager
def tracking(tracker: Tracker) -> Iterator[None]:
    """Have every `tracked` loop within report to this tracker."""
    token = _tracker.set(tracker)
    try:
        yield
    finally:
        _tracker.reset(token)
