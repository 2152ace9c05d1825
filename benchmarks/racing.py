"""Timing contenders side by side.

Each has a process of its own, so that no one's threads or allocator touch another. They take turns,
and a time is the median over all turns.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

NETS = Path(__file__).parent / "nets"
Contender = Callable[[], Callable[[], object]]
"""Sets up, and gives the function to time. It is pickled, as a partial of a function can be."""
_CONTEXT = multiprocessing.get_context("spawn")
_PAUSE = 0.1
"""Seconds for the last one's threads to stop spinning."""


@dataclass(frozen=True)
class Options:
    rounds: int
    device: str
    compiles: bool
    corpus: Path
    nets: list[str]

    def wants(self, name: str) -> bool:
        return not self.nets or name in self.nets


class Row(NamedTuple):
    """A line of the table. Its ratio is the peer's figure over ours, so more is better."""

    what: str
    peer: str
    theirs: float
    ours: float
    unit: str
    must: float | None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def race(contenders: dict[str, Contender], rounds: int, seconds: float) -> dict[str, float]:
    """Milliseconds. A turn lasts at least `seconds`."""
    pipes, times = {}, {name: [] for name in contenders}
    for name, contender in contenders.items():
        pipes[name], theirs = _CONTEXT.Pipe()
        _CONTEXT.Process(target=_serve, args=(contender, theirs)).start()
        theirs.close()
        pipes[name].recv()
    for _ in range(rounds):
        for name, pipe in pipes.items():
            time.sleep(_PAUSE)
            pipe.send(seconds)
            times[name] += pipe.recv()
    for pipe in pipes.values():
        pipe.send(0)
    return {name: statistics.median(own) for name, own in times.items()}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Its result in a fresh process."""
    with _CONTEXT.Pool(1) as pool:
        return pool.apply(function, arguments)


def _serve(contender: Contender, pipe: Connection) -> None:
    run = contender()
    for _ in range(2):  # to compile and warm up
        run()
    pipe.send(None)
    while seconds := pipe.recv():
        times: list[float] = []
        while sum(times) < 1000 * seconds:
            start = time.perf_counter()
            run()
            times.append(1000 * (time.perf_counter() - start))
        pipe.send(times)
