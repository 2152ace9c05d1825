"""What a worker's launcher tells it, in the environment variables that torchrun uses."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self

MEETING = "NETWRIGHT_MEETING"
"""Set by our own launcher: a private folder in which its workers meet, and leave their results."""


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int
    """The workers on this machine."""
    restarts: int = 0
    meeting: Path | None = None

    @classmethod
    def of_this_process(cls) -> Self | None:
        given = os.environ
        has_address = MEETING in given or "MASTER_ADDR" in given
        if not (has_address and "RANK" in given and "WORLD_SIZE" in given):
            return None
        return cls(
            int(given["RANK"]),
            int(given["WORLD_SIZE"]),
            int(given.get("LOCAL_RANK", 0)),
            int(given.get("LOCAL_WORLD_SIZE", 1)),
            int(given.get("TORCHELASTIC_RESTART_COUNT", 0)),
            Path(given[MEETING]) if MEETING in given else None,
        )

    def environment(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "TORCHELASTIC_RESTART_COUNT": str(self.restarts),
            MEETING: str(self.meeting),
        }


def launcher() -> str:
    """Names the process that started this one. A restart does not change it."""
    return f"{socket.gethostname()} {os.getppid()} {os.environ.get('TORCHELASTIC_RUN_ID', '')}"
