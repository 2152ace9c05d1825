"""Starting the workers of one machine, and seeing them end.

Each runs the command again. They meet through a file in a private folder, and listen on the
loopback interface alone.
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
from netwright.cli.worker import ALIVE, SAID, Ending
from netwright.findings import Finding, finding
from netwright.io.environment import Launch
from netwright.model.memory import require_memory_for_workers
from netwright.spec.job import Cluster
from netwright.train.signals import Stopped, handling, having

GRACE = 10.0
"""Seconds that the others get to end by themselves, once one worker has."""
_POLL = 0.02


def supervise(output: Output, cluster: Cluster) -> int:
    """The command's exit status. Its results and findings are left in `output`."""
    size, restarts = cluster.workers * cluster.groups, 0
    require_memory_for_workers(size, cluster.at("workers"))
    printed: list[Finding] = []  # by the chief
    while True:
        with tempfile.TemporaryDirectory(prefix="netwright-") as name:
            attempt = _Attempt(output, size, restarts, Path(name))
            attempt.run()
            endings = attempt.endings
        if chief := endings[0]:
            output.results.update(chief.results)
            printed += chief.findings
        output.results["workers"] = size
        deaths = attempt.deaths(cluster)
        if not deaths or attempt.signals or restarts == cluster.restarts:
            break
        restarts += 1
        for death in deaths:
            message = f"{death.message}; restart {restarts} of {cluster.restarts}"
            output.report(replace(death, severity="warning", message=message, fix=None))

    output.keep(found for found in printed if _is_new(found, output))
    status = _report(output, endings, deaths)
    if attempt.signals and (not status or status > 128):
        raise Stopped(attempt.signals[0])
    return status


def _report(output: Output, endings: Sequence[Ending | None], deaths: Sequence[Finding]) -> int:
    failed = [(rank, each) for rank, each in enumerate(endings) if each and not each.is_cut_off]
    for rank, ending in failed:
        for found in ending.findings:
            if found.severity == "error" and _is_new(found, output):
                output.report(replace(found, message=f"{found.message} (on worker {rank})"))
    for death in deaths:
        output.report(death)
    return 1 if deaths else next((ending.status for _, ending in failed if ending.status), 0)


def _is_new(found: Finding, output: Output) -> bool:
    return found.code != "worker-lost" and found not in output.findings


class _Attempt:
    def __init__(self, output: Output, size: int, restarts: int, meeting: Path) -> None:
        self._output, self._meeting = output, meeting
        self._launches = [Launch(rank, size, rank, size, restarts, meeting) for rank in range(size)]
        self._workers: list[subprocess.Popen[bytes]] = []
        self._silent: list[int] = []
        self.signals: list[int] = []
        self.endings: list[Ending | None] = []

    def run(self) -> None:
        (self._meeting / SAID).write_text(json.dumps(list(map(asdict, self._output.findings))))
        with FileLock(self._meeting / ALIVE):
            try:
                with handling(having("stop"), self._pass_on_stop):
                    self._start()
                    # Only now, so that the workers inherit these as ignored until they are ready.
                    with handling(having("snapshot"), self._pass_on_snapshot):
                        self._wait()
            finally:
                self._kill()
        self.endings = [Ending.read(launch) for launch in self._launches]

    def deaths(self, cluster: Cluster) -> list[Finding]:
        """Unless a worker has said why it ended: those that died, or else did not answer."""
        endings, size = self.endings, len(self.endings)
        if self._is_forced or any(ending and not ending.is_cut_off for ending in endings):
            return []
        causes = {
            rank: _cause(worker.returncode)
            for rank, worker in enumerate(self._workers)
            if not endings[rank] and rank not in self._silent
        }
        if self.signals and causes:  # it came before they could catch it
            return []
        silence = f"did not answer for {cluster.timeout:g} s"
        causes = causes or dict.fromkeys(self._silent, silence)
        messages = [f"worker {rank} of {size} {cause}" for rank, cause in causes.items()]
        fix = "go on from the last checkpoint with --resume, or have that done with --restarts N"
        fix += "" if any(map(silence.__ne__, causes.values())) else "; or raise cluster.timeout"
        messages = messages or [f"a worker {silence}"]
        return [finding("worker-lost", message, fix=fix) for message in messages]

    @property
    def _is_forced(self) -> bool:
        """A second Ctrl-C ends the workers at once."""
        return self.signals.count(signal.SIGINT) > 1

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", "netwright", *self._output.arguments]
        for launch in self._launches:
            environment = _environment(launch)
            self._workers.append(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment)
            )

    def _kill(self) -> None:
        self._silent = [rank for rank, own in enumerate(self._workers) if own.poll() is None]
        for worker in self._workers:
            worker.kill()
            worker.wait()

    def _wait(self) -> None:
        deadline = float("inf")
        while None in (codes := [worker.poll() for worker in self._workers]):
            if any(code is not None for code in codes):
                deadline = min(deadline, time.monotonic() + GRACE)
            if time.monotonic() > deadline or self._is_forced:
                return
            time.sleep(_POLL)

    def _pass_on_stop(self, number: int, frame: object) -> None:
        """As SIGTERM: a terminal sends its Ctrl-C to the workers too, and a second is harsher."""
        self.signals.append(number)
        _send(signal.SIGTERM, self._workers)

    def _pass_on_snapshot(self, number: int, frame: object) -> None:
        _send(number, self._workers[:1])


def _send(number: int, workers: Sequence[subprocess.Popen[bytes]]) -> None:
    """Windows would kill them outright. Its one signal is Ctrl-C, which reaches them by itself."""
    if sys.platform != "win32":
        for worker in workers:
            worker.send_signal(number)


def _environment(launch: Launch) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = {"OMP_NUM_THREADS": str(max(cores // launch.size, 1))}
    return threads | dict(os.environ) | _on_loopback() | launch.environment()


def _on_loopback() -> dict[str, str]:
    """The variables that keep Gloo and NCCL to the loopback interface."""
    if sys.platform == "win32":  # Gloo knows it by the name that is shown to people
        loopback = "Loopback Pseudo-Interface 1"
    else:
        loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    return dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback)


def _cause(code: int) -> str:
    if code >= 0:
        return f"ended with the status {code}"
    is_kill = sys.platform != "win32" and -code == signal.SIGKILL
    hint = ", as happens when the memory runs out" if is_kill else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"
