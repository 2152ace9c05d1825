"""A command as one of the workers that the supervisor has started."""

import json
import os
import signal
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import BaseFileLock, FileLock

from netwright.cli.output import Output
from netwright.findings import Finding
from netwright.io.environment import Launch

SAID = "said.json"
"""In the meeting's folder: the findings that the supervisor has printed."""
ALIVE = "supervisor.lock"
"""In the same folder: the lock that the supervisor holds for as long as it lives."""
_LAST_SECONDS = 10
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Ending:
    """What a worker leaves for the supervisor, unless it is killed."""

    status: int
    results: dict[str, Any]
    findings: list[Finding]

    @property
    def is_cut_off(self) -> bool:
        """Whether it ended only because another did."""
        return any((f.code, f.severity) == ("worker-lost", "error") for f in self.findings)

    def write(self, launch: Launch) -> None:
        if (path := _file(launch)).parent.is_dir():  # else the supervisor has gone
            path.write_text(json.dumps(asdict(self), default=str))

    @classmethod
    def read(cls, launch: Launch) -> Self | None:
        try:
            left = json.loads(_file(launch).read_text())
        except (OSError, ValueError):
            return None
        return cls(left["status"], left["results"], [Finding(**f) for f in left["findings"]])


def _file(launch: Launch) -> Path:
    assert launch.meeting
    return launch.meeting / f"ending-{launch.rank}.json"


def begin(output: Output, launch: Launch) -> None:
    assert launch.meeting
    output.keep(Finding(**f) for f in json.loads((launch.meeting / SAID).read_text()))
    output.unprinted.add("worker-lost")  # the supervisor knows which worker, and why
    if launch.rank:
        output.mute()
    lock = FileLock(launch.meeting / ALIVE)
    threading.Thread(target=_end_with_supervisor, args=[lock], daemon=True).start()


def _end_with_supervisor(lock: BaseFileLock) -> None:
    """Wait for its lock, and then leave time for a checkpoint.

    A pipe would not do: on Windows, NumPy's import hangs while a thread reads standard input.
    """
    lock.acquire(poll_interval=_POLL_SECONDS)
    lock.release()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(_LAST_SECONDS)
    os._exit(1)
