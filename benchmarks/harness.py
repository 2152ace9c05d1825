"""The benchmark harness, which times contenders side by side.

Each runs in its own process, so that no contender's threads or allocator affect another. In every
round each contender has one short turn. A ratio is taken within a round, where both sides see the
machine in the same state, and the median over the rounds is reported.
"""

import itertools
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

NETS = Path(__file__).parent / "nets"
OURS, BEFORE = "netwright", "netwright before"
"""The names of this checkout and of the one in `--against`."""
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
"""The settings of glibc's allocator that spare a rival from page faults."""
_TURN_SECONDS = 0.1
_MIN_ROUNDS, _MAX_ROUNDS, _ENOUGH_SECONDS = 9, 31, 15
"""Between these numbers of rounds, a comparison ends once it has taken this long."""


@dataclass(frozen=True)
class Options:
    """The command line's options, which each part of the benchmark receives."""

    rounds: int | None
    device: str
    compiles: bool
    corpus: Path
    nets: list[str]
    against: Path | None

    def wants(self, name: str) -> bool:
        """Return whether the net with this name is selected."""
        return not self.nets or name in self.nets


class Contender(NamedTuple):
    """One side of a comparison."""

    setup: Callable[[], Callable[[], object]]
    """Returns the function to time. It has to be picklable, as a `partial` is."""
    environment: Mapping[str, str] = {}


@dataclass
class Timings:
    """The outcome of a comparison."""

    milliseconds: dict[str, list[float]] = field(default_factory=dict)
    """Each contender's median time per call in each round."""
    failures: dict[str, str] = field(default_factory=dict)
    """The reason for each contender that has no times."""

    def median(self, name: str) -> float:
        """Return a contender's median time over the rounds."""
        return statistics.median(self.milliseconds[name])

    def ratio(self, name: str, other: str) -> float:
        """Return the median over the rounds of one contender's time divided by another's."""
        pairs = zip(self.milliseconds[name], self.milliseconds[other], strict=True)
        return statistics.median(first / second for first, second in pairs)


class ContenderError(Exception):
    """A contender has raised an exception, or its process has ended."""


def environment_with(settings: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment, with these settings and none other for the allocator."""
    return {key: x for key, x in os.environ.items() if not key.startswith("MALLOC_")} | {**settings}


def our_contenders(setup: Callable[[], Any], options: Options) -> dict[str, Contender]:
    """Return netwright as a contender, and also the checkout in `--against` if there is one."""
    contenders = {OURS: Contender(setup)}
    if options.against:
        contenders[BEFORE] = Contender(setup, {"PYTHONPATH": str(options.against.resolve())})
    return contenders


class _Process:
    """A process that runs `serving.py`. What it prints is shown only if it fails."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("serving.py"), str(theirs.fileno())],
                env=environment_with(environment),
                pass_fds=[theirs.fileno()],
                stdout=self._log,
                stderr=self._log,
            )
        self._connection = Connection(ours.detach())

    def send(self, request: str, argument: object) -> None:
        with suppress(OSError):  # `receive` reports that the process has ended
            self._connection.send((request, argument))

    def receive(self) -> Any:
        try:
            error, result = self._connection.recv()
        except (EOFError, OSError):
            error = f"its process ended with status {self._process.wait()}"
        if error:
            self._log.seek(0)
            print(self._log.read()[-2000:].decode(errors="replace"), file=sys.stderr)
            raise ContenderError(error)
        return result

    def __enter__(self) -> "_Process":
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()
        self._log.close()


def in_subprocess(function: Callable[[], Any], environment: Mapping[str, str] = {}) -> Any:
    """Call a picklable function in a fresh process, and return its result."""
    with _Process(environment) as process:
        process.send("call", function)
        return process.receive()


def time_interleaved(
    contenders: Mapping[str, Contender],
    rounds: int | None = None,
    verify: Callable[[Any, Any], str | None] | None = None,
) -> Timings:
    """Time the contenders in turns. One that fails is recorded, and the others go on.

    Before any timing, `verify` gets each contender's result and netwright's, and returns what is
    wrong with the first, if anything.
    """
    timings = Timings()
    with ExitStack() as stack:
        processes = {}
        for name, contender in contenders.items():
            processes[name] = stack.enter_context(_Process(contender.environment))
            processes[name].send("setup", contender.setup)
        results = {}
        for name, process in processes.items():
            try:
                results[name] = process.receive()
            except ContenderError as error:
                timings.failures[name] = str(error)
        for name, result in results.items():
            if verify and OURS in results and (fault := verify(result, results[OURS])):
                timings.failures[name] = fault
            else:
                timings.milliseconds[name] = []
        _take_turns(processes, timings, rounds)
    return timings


def _take_turns(processes: Mapping[str, _Process], timings: Timings, rounds: int | None) -> None:
    """Run the rounds, each in a new order, so that no contender always follows the same one."""
    order = random.Random(0)
    start = time.perf_counter()
    for count in itertools.count(1):
        for name in order.sample(list(timings.milliseconds), len(timings.milliseconds)):
            processes[name].send("turn", _TURN_SECONDS)
            try:
                timings.milliseconds[name].append(processes[name].receive())
            except ContenderError as error:
                timings.failures[name] = str(error)
                del timings.milliseconds[name]
        is_enough = count >= _MIN_ROUNDS and time.perf_counter() - start > _ENOUGH_SECONDS
        if count >= (rounds or _MAX_ROUNDS) or (is_enough and not rounds):
            return
