"""A worker's side of the supervisor: what it prints, the result it leaves, and when it ends."""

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
from netwright.io.environment import WorkerEnv

PRINTED_FINDINGS = "printed.json"
"""The file in the rendezvous folder with the findings that the supervisor has printed."""
SUPERVISOR_LOCK = "supervisor.lock"
"""The lock in the rendezvous folder that the supervisor holds for as long as it lives."""
_CHECKPOINT_SECONDS = 10
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class WorkerResult:
    """The result that a worker leaves for the supervisor, unless it is killed."""

    status: int
    results: dict[str, Any]
    findings: list[Finding]

    @property
    def is_cut_off(self) -> bool:
        """Whether the worker ended only because it lost another."""
        return any((f.code, f.severity) == ("worker-lost", "error") for f in self.findings)

    def write(self, worker_env: WorkerEnv) -> None:
        if (path := _result_file(worker_env)).parent.is_dir():  # else the supervisor has gone
            path.write_text(json.dumps(asdict(self), default=str))

    @classmethod
    def read(cls, worker_env: WorkerEnv) -> Self | None:
        """Return a worker's result, or None if it left none."""
        try:
            fields = json.loads(_result_file(worker_env).read_text())
        except (OSError, ValueError):
            return None
        return cls(fields["status"], fields["results"], [Finding(**f) for f in fields["findings"]])


def _result_file(worker_env: WorkerEnv) -> Path:
    assert worker_env.rendezvous_dir
    return worker_env.rendezvous_dir / f"result-{worker_env.rank}.json"


def attach_to_supervisor(output: Output, worker_env: WorkerEnv) -> None:
    """Keep this worker from repeating what others print, and from outliving the supervisor."""
    assert worker_env.rendezvous_dir
    output.keep(
        Finding(**f) for f in json.loads((worker_env.rendezvous_dir / PRINTED_FINDINGS).read_text())
    )
    output.unprinted.add("worker-lost")  # the supervisor knows which worker, and why
    if worker_env.rank:
        output.mute()
    lock = FileLock(worker_env.rendezvous_dir / SUPERVISOR_LOCK)
    threading.Thread(target=_end_with_supervisor, args=[lock], daemon=True).start()


def _end_with_supervisor(lock: BaseFileLock) -> None:
    """End this process once the supervisor's lock is free, leaving time for a checkpoint.

    A pipe would not do: on Windows, NumPy's import hangs while a thread reads standard input.
    """
    lock.acquire(poll_interval=_POLL_SECONDS)
    lock.release()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(_CHECKPOINT_SECONDS)
    os._exit(1)
