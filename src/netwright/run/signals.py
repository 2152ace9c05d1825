"""Holding back Ctrl-C and SIGTERM until the run is between two steps."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopped(BaseException):
    """A signal has asked the run to end."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def deferred(agreed: Callable[[int], int] = int) -> Iterator[Callable[[], None]]:
    """Yield a function that raises Stopped once a signal has come. A second Ctrl-C acts at once.

    `agreed` goes from this worker's signal, or 0, to that of any.
    """
    caught: list[int] = []

    def catch(number: int, frame: object) -> None:
        if signal.SIGINT == number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    def check() -> None:
        if number := agreed(caught[0] if caught else 0):
            raise Stopped(number)

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, catch) for number in numbers}
    try:
        yield check
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    check()
