"""The supervisor: it starts the workers of one machine, restarts them, and merges their results.

Each worker runs the command again. They find each other through a file in a private folder, and
listen on the loopback interface alone.

PyTorch's launcher (`torch.distributed.launcher`, on `torch.distributed.elastic.multiprocessing`)
can be kept to loopback too, with a file store and TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1. As of
PyTorch 2.13 it cannot do the rest:

- It starts each command in a session of its own, and nothing tells the workers of its death. They
  outlive a SIGKILL of the launcher, and even of its whole process group. Only workers that are
  Python functions get a parent-death signal, and only on Linux.
- It shuts down on each signal that it handles, and by default kills the workers 30 seconds later.
  So it cannot pass on "save and go on" (Caffe's SIGHUP), or wait for a checkpoint of any length.
  Its handlers also replace an ignored SIGHUP (`nohup`), and are never removed.
- It restarts after any status but 0. A refused file or a non-finite loss would only happen again,
  so here a run is restarted only if a worker died or fell silent.
- When one worker fails it terminates the others at once, before they have said why they end. That
  is what tells the worker at fault from those that merely lost it.
- It returns exit codes but no results of a command, so the files from which the one JSON result is
  merged would be needed all the same.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock

from netwright.cli.output import Output
from netwright.cli.results import RelayedResult
from netwright.cli.worker import PRINTED_FINDINGS, SUPERVISOR_LOCK, WorkerResult
from netwright.findings import Finding, finding
from netwright.io.environment import WorkerEnv
from netwright.model.memory import require_memory_for_workers
from netwright.spec.job import Cluster
from netwright.train.signals import Stopped, handling, having

_GRACE_SECONDS = 10.0
"""Seconds that the others get to end by themselves, once one worker has."""
_POLL_SECONDS = 0.02


def supervise(output: Output, cluster: Cluster) -> int:
    """Run the command on the workers, and return its exit status. `output` gets its results."""
    size = cluster.workers * cluster.groups
    restarts = 0
    require_memory_for_workers(size, cluster.at("workers"))
    printed: list[Finding] = []  # by rank 0
    while True:
        with tempfile.TemporaryDirectory(prefix="netwright-") as name:
            attempt = _Attempt(output, size, restarts, Path(name))
            attempt.run()
            results = attempt.results
        values = output.result_values()
        if rank_zero := results[0]:
            values |= rank_zero.results
            printed += rank_zero.findings
        output.result = RelayedResult(values | {"workers": size})
        lost = attempt.lost_workers(cluster)
        if not lost or attempt.signals or restarts == cluster.restarts:
            break
        restarts += 1
        for found in lost:
            message = f"{found.message}; restart {restarts} of {cluster.restarts}"
            output.report(replace(found, severity="warning", message=message, fix=None))

    output.keep(found for found in printed if _is_new(found, output))
    status = _report(output, results, lost)
    if attempt.signals and (not status or status > 128):
        raise Stopped(attempt.signals[0])
    return status


def _report(output: Output, results: Sequence[WorkerResult | None], lost: Sequence[Finding]) -> int:
    """Report the errors that rank 0 has not printed, and return the exit status."""
    ended = [(rank, each) for rank, each in enumerate(results) if each and not each.is_cut_off]
    for rank, result in ended:
        for found in result.findings:
            if found.severity == "error" and _is_new(found, output):
                output.report(replace(found, message=f"{found.message} (on worker {rank})"))
    for found in lost:
        output.report(found)
    return 1 if lost else next((result.status for _, result in ended if result.status), 0)


def _is_new(found: Finding, output: Output) -> bool:
    return found.code != "worker-lost" and found not in output.findings


class _Attempt:
    """One start of all workers, and how each of them ended."""

    def __init__(self, output: Output, size: int, restarts: int, folder: Path) -> None:
        self._output = output
        self._folder = folder
        self._worker_envs = [
            WorkerEnv(rank, size, rank, size, restarts, folder) for rank in range(size)
        ]
        self._workers: list[subprocess.Popen[bytes]] = []
        self._silent: list[int] = []
        """The ranks that were still running at the end, and had to be killed."""
        self.signals: list[int] = []
        """The stop signals that the supervisor has received."""
        self.results: list[WorkerResult | None] = []

    def run(self) -> None:
        """Start the workers, wait until none is left, and read their results."""
        printed = [asdict(found) for found in self._output.findings]
        (self._folder / PRINTED_FINDINGS).write_text(json.dumps(printed))
        with FileLock(self._folder / SUPERVISOR_LOCK):
            try:
                with handling(having("stop"), self._forward_stop):
                    self._start()
                    # Only now, so that the workers inherit these as ignored until they are ready.
                    with handling(having("snapshot"), self._forward_snapshot):
                        self._wait()
            finally:
                self._kill()
        self.results = [WorkerResult.read(worker_env) for worker_env in self._worker_envs]

    def lost_workers(self, cluster: Cluster) -> list[Finding]:
        """Name the workers that died, or else the silent ones, unless one has said why it ended."""
        results = self.results
        if self._is_forced or any(result and not result.is_cut_off for result in results):
            return []
        causes = {
            rank: _exit_cause(worker.returncode)
            for rank, worker in enumerate(self._workers)
            if not results[rank] and rank not in self._silent
        }
        if self.signals and causes:  # the signal came before they had a handler for it
            return []
        silence = f"did not answer for {cluster.timeout:g} s"
        causes = causes or dict.fromkeys(self._silent, silence)
        messages = [f"worker {rank} of {len(results)} {cause}" for rank, cause in causes.items()]
        fix = "go on from the last checkpoint with --resume, or have that done with --restarts N"
        if all(cause == silence for cause in causes.values()):
            fix += "; or raise cluster.timeout"
        messages = messages or [f"a worker {silence}"]
        return [finding("worker-lost", message, fix=fix) for message in messages]

    @property
    def _is_forced(self) -> bool:
        """Whether a second Ctrl-C has asked to end the workers at once."""
        return self.signals.count(signal.SIGINT) > 1

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", "netwright", *self._output.arguments]
        for worker_env in self._worker_envs:
            environment = _environment(worker_env)
            self._workers.append(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment)
            )

    def _kill(self) -> None:
        self._silent = [rank for rank, worker in enumerate(self._workers) if worker.poll() is None]
        for worker in self._workers:
            worker.kill()
            worker.wait()

    def _wait(self) -> None:
        deadline = float("inf")
        while None in (codes := [worker.poll() for worker in self._workers]):
            if any(code is not None for code in codes):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if time.monotonic() > deadline or self._is_forced:
                return
            time.sleep(_POLL_SECONDS)

    def _forward_stop(self, number: int, frame: object) -> None:
        """Send SIGTERM: the terminal's Ctrl-C reaches the workers too, and a second aborts them."""
        self.signals.append(number)
        _send(signal.SIGTERM, self._workers)

    def _forward_snapshot(self, number: int, frame: object) -> None:
        _send(number, self._workers[:1])


def _send(number: int, workers: Sequence[subprocess.Popen[bytes]]) -> None:
    """Signal the workers. Windows would kill them outright, and its Ctrl-C reaches them anyway."""
    if sys.platform != "win32":
        for worker in workers:
            worker.send_signal(number)


def _environment(worker_env: WorkerEnv) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = {"OMP_NUM_THREADS": str(max(cores // worker_env.world_size, 1))}
    return threads | dict(os.environ) | _loopback_variables() | worker_env.environment()


def _loopback_variables() -> dict[str, str]:
    """Return the environment variables that keep Gloo and NCCL to the loopback interface."""
    if sys.platform == "win32":  # Gloo knows it by the name that is shown to people
        loopback = "Loopback Pseudo-Interface 1"
    else:
        loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    return dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback)


def _exit_cause(code: int) -> str:
    if code >= 0:
        return f"ended with the status {code}"
    is_kill = sys.platform != "win32" and -code == signal.SIGKILL
    hint = ", as happens when the memory runs out" if is_kill else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"
