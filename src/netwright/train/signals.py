"""Holding back Ctrl-C, SIGTERM and SIGHUP until the run is between two steps."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, Protocol

Effect = Literal["stop", "snapshot", "none"]
"""What a signal does to a run: save and end, save and go on, or nothing."""
Handler = Callable[[int, object], None] | signal.Handlers

HANGUPS: tuple[int, ...] = ()
"""SIGHUP, on the systems that have it."""
if sys.platform != "win32":
    HANGUPS = (signal.SIGHUP,)

_chosen: ContextVar[Mapping[int, Effect]] = ContextVar("chosen")
_raises = ContextVar("raises", default=False)
# The workers act on the largest of their requests, so a stop outranks a snapshot.
_NOTHING, _SNAPSHOT, _FINISH, _STOP = range(4)


class Stopped(BaseException):
    """A signal has asked the run to end."""

    def __init__(self, number: int) -> None:
        self.number = number


class Poll(Protocol):
    """Acts on the signals so far, and returns whether any worker asks to `finish` the run."""

    def __call__(self, *, finish: bool = False) -> bool: ...


def deliver(stopped: Stopped) -> None:
    """Give a signal that was held back to the program's handler, or raise it within `raising`."""
    if _raises.get():
        raise stopped
    signal.raise_signal(stopped.number)


@contextmanager
def raising() -> Iterator[None]:
    """Have a signal end a run with `Stopped`, for a command that has more to say afterwards."""
    token = _raises.set(True)
    try:
        yield
    finally:
        _raises.reset(token)


@contextmanager
def handling(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    """Install a handler for a while. Python lets only the main thread do so."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def choosing(effects: Mapping[int, Effect]) -> Iterator[None]:
    """Give signals other effects. Those that do not stop a run are ignored until it begins."""
    token = _chosen.set(effects)
    try:
        with handling([*having("snapshot"), *having("none")], signal.SIG_IGN):
            yield
    finally:
        _chosen.reset(token)


def having(effect: Effect) -> list[int]:
    """Return the signals with this effect. SIGHUP is left to `nohup` or a program's handler."""
    hangups = [number for number in HANGUPS if signal.getsignal(number) == signal.SIG_DFL]
    usual: dict[int, Effect] = dict.fromkeys([signal.SIGINT, signal.SIGTERM, *hangups], "stop")
    effects = {**usual, **_chosen.get({})}
    return [number for number in effects if effects[number] == effect]


@contextmanager
def deferred(
    agreed: Callable[[int], int] = int, save: Callable[[], None] = lambda: None
) -> Iterator[Poll]:
    """Hold signals back. The function that is yielded raises Stopped for them, or calls `save`.

    `agreed` gives the largest of the workers' numbers. A second Ctrl-C ends the run at once.
    """
    stops: list[int] = []
    snapshots: list[int] = []

    def catch_stop(number: int, frame: object) -> None:
        if signal.SIGINT == number in stops:
            raise KeyboardInterrupt
        stops.append(number)

    def poll(*, finish: bool = False) -> bool:
        if stops:
            request = agreed(_STOP + stops[0])
        else:
            request = agreed(_FINISH if finish else _SNAPSHOT if snapshots else _NOTHING)
        if request >= _STOP:
            raise Stopped(request - _STOP)
        if request == _SNAPSHOT:
            snapshots.clear()
            save()
        return request == _FINISH

    with (
        handling(having("stop"), catch_stop),
        handling(having("snapshot"), lambda number, _: snapshots.append(number)),
    ):
        yield poll
    snapshots.clear()  # the run has ended, and has been saved
    poll()
