"""What a worker's launcher tells it, in the environment variables that torchrun uses."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self

RENDEZVOUS_DIR = "NETWRIGHT_RENDEZVOUS_DIR"
"""Set by our supervisor: a private folder for its workers' rendezvous and their results."""


@dataclass(frozen=True)
class WorkerEnv:
    """A worker's position among the others, as torchrun or our supervisor states it."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    """The number of workers on this machine."""
    restarts: int = 0
    rendezvous_dir: Path | None = None

    @classmethod
    def of_this_process(cls) -> Self | None:
        """Read the environment. Return None unless a launcher started this process."""
        variables = os.environ
        has_address = RENDEZVOUS_DIR in variables or "MASTER_ADDR" in variables
        if not (has_address and "RANK" in variables and "WORLD_SIZE" in variables):
            return None
        return cls(
            int(variables["RANK"]),
            int(variables["WORLD_SIZE"]),
            int(variables.get("LOCAL_RANK", 0)),
            int(variables.get("LOCAL_WORLD_SIZE", 1)),
            int(variables.get("TORCHELASTIC_RESTART_COUNT", 0)),
            Path(variables[RENDEZVOUS_DIR]) if RENDEZVOUS_DIR in variables else None,
        )

    def environment(self) -> dict[str, str]:
        """Return the environment variables that state this to a new process."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
            "TORCHELASTIC_RESTART_COUNT": str(self.restarts),
            RENDEZVOUS_DIR: str(self.rendezvous_dir),
        }


def launcher_id() -> str:
    """Return a name for the process that started this one. A restart does not change it."""
    return f"{socket.gethostname()} {os.getppid()} {os.environ.get('TORCHELASTIC_RUN_ID', '')}"
