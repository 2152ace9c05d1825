"""The benchmark harness, which times contenders side by side.

Each runs in its own process, so that no contender's threads or allocator affect another. They take
turns, and a reported time is the median over all turns.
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
"""Sets up and returns the function to time. It has to be picklable, as a `partial` is."""
_CONTEXT = multiprocessing.get_context("spawn")
_PAUSE_SECONDS = 0.1
"""The wait before a turn, for the previous contender's threads to stop spinning."""


@dataclass(frozen=True)
class Options:
    """The command line's options, which each part of the benchmark receives."""

    rounds: int
    device: str
    compiles: bool
    corpus: Path
    nets: list[str]

    def wants(self, name: str) -> bool:
        """Return whether the net with this name is selected."""
        return not self.nets or name in self.nets


class Row(NamedTuple):
    """A row of the table. Its ratio is the peer's figure over ours, so higher is better."""

    label: str
    peer: str
    theirs: float
    ours: float
    unit: str
    target: float | None
    """The ratio that must be reached, if there is one."""

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def time_interleaved(
    contenders: dict[str, Contender], rounds: int, seconds: float
) -> dict[str, float]:
    """Return each contender's median milliseconds per call. A turn lasts at least `seconds`."""
    pipes = {}
    times = {name: [] for name in contenders}
    for name, contender in contenders.items():
        pipes[name], theirs = _CONTEXT.Pipe()
        _CONTEXT.Process(target=_serve, args=(contender, theirs)).start()
        theirs.close()
        pipes[name].recv()
    for _ in range(rounds):
        for name, pipe in pipes.items():
            time.sleep(_PAUSE_SECONDS)
            pipe.send(seconds)
            times[name] += pipe.recv()
    for pipe in pipes.values():
        pipe.send(0)
    return {name: statistics.median(samples) for name, samples in times.items()}


def in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a fresh process, and return its result."""
    with _CONTEXT.Pool(1) as pool:
        return pool.apply(function, arguments)


def _serve(contender: Contender, pipe: Connection) -> None:
    """Run one contender: time a turn for each duration that is received, until that is 0."""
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
