"""How much memory there is, and how much of it a file may claim."""

import functools
import math
import os
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from netwright.findings import Location, input_error
from netwright.io.files import read_bytes, reading

MOST_TENSORS = 1_000_000
MOST_STEPS = 2**48
"""The largest value of any counter in a file. Times a batch size, it still fits in 64 bits."""
ALWAYS_UNPACKED = 2**28
"""The number of bytes that any file may unpack to."""
MOST_COMPRESSION = 200
"""Beyond that, a file may unpack to only so many times its own size."""

_GROUPS = Path("/sys/fs/cgroup")


class MemoryLimit(NamedTuple):
    """A limit on memory, in bytes."""

    size: float
    taken: float
    """The bytes that this process has taken so far."""
    holder: str
    """The words that come before the size in a message, such as `this machine has`."""
    is_shared: bool = False
    """Whether the limit is for all processes together."""

    def __str__(self) -> str:
        return f"{self.holder} {size_text(self.size)}"


def size_text(size: float) -> str:
    """Spell a number of bytes for a message, as in `1.5 GB`."""
    for power, unit in enumerate(("bytes", "kB", "MB", "GB", "TB")):
        if size < 999.5 * 1000**power:
            return f"{size / 1000**power:.3g} {unit}"
    return "over 1,000 TB"


def limits() -> list[MemoryLimit]:
    """Return the memory of the machine or its container, and what `ulimit` leaves this process."""
    mapped, resident, data = _usage()
    applying = [MemoryLimit(_shared_memory(), resident, "this machine has", is_shared=True)]
    if sys.platform == "linux":  # other systems do not hold a process to these
        import resource

        # Libraries and mapped files fill address space too.
        ulimits = {"-v": (resource.RLIMIT_AS, mapped - data), "-d": (resource.RLIMIT_DATA, 0)}
        for flag, (kind, lost) in ulimits.items():
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                applying.append(MemoryLimit(limit - lost, data, f"`ulimit {flag}` leaves"))
    return applying


def require_loadable(path: Path, size: int, packed: int | None = None) -> None:
    """Refuse to take `size` bytes of a file into memory, if that is absurd or cannot succeed.

    `packed` is what they take in the file, if they are compressed.
    """
    if size <= ALWAYS_UNPACKED:
        return
    if packed is not None and is_bomb(size, packed):
        message = (
            f"its {size_text(packed)} would unpack to {size_text(size)}, "
            f"more than {MOST_COMPRESSION} times as much"
        )
        fix = "unless it is damaged, store it without compression"
        raise input_error("too-large", message, Location(path), fix=fix)
    if size > (limit := min(limits())).size:
        raise input_error(
            "too-large", f"reading it takes {size_text(size)}, and {limit}", Location(path)
        )


def is_bomb(size: int, packed: int) -> bool:
    """Tell whether `packed` bytes unpack to an absurd `size`."""
    return size > max(ALWAYS_UNPACKED, MOST_COMPRESSION * packed)


def require_few(path: Path, tensors: int) -> None:
    """Refuse a file that claims an absurd number of tensors."""
    if tensors > MOST_TENSORS:
        message = f"it claims {tensors:,} tensors, and a file may have {MOST_TENSORS:,}"
        raise input_error("too-large", message, Location(path))


def file_size(path: Path) -> int:
    with reading(path):
        return path.stat().st_size


def read_whole(path: Path) -> bytes:
    """Read a file, but no more than its size, so that a device that never ends is empty."""
    require_loadable(path, size := file_size(path))
    return read_bytes(path, size)


def _usage() -> tuple[int, int, int]:
    """Return the bytes of this process's address space, of its resident part and of its data."""
    try:
        pages = Path("/proc/self/statm").read_text().split()
    except OSError:
        return 0, 0, 0
    mapped, resident, *_, data, _ = (int(count) * os.sysconf("SC_PAGE_SIZE") for count in pages)
    return mapped, resident, data


@functools.cache
def _shared_memory() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf
    groups = ""
    with suppress(OSError):
        groups = Path("/proc/self/cgroup").read_text()
    return min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), group_limit(groups))


def group_limit(groups: str, root: Path = _GROUPS) -> float:
    """Return the least limit of these control groups and those above them, in either version."""
    lines = (line.split(":", 2) for line in groups.splitlines())
    paths = [PurePosixPath(path.lstrip("/")) for _, kinds, path in lines if kinds in ("", "memory")]
    limit = math.inf
    for group in {PurePosixPath(), *paths, *(above for each in paths for above in each.parents)}:
        for file in (
            root / group / "memory.max",
            root / "memory" / group / "memory.limit_in_bytes",
        ):
            with suppress(OSError, ValueError):  # without a limit it holds a word
                limit = min(limit, int(file.read_text()))
    return limit
