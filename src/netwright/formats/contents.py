"""The bytes that a reader is given, whether they are in a file or already in memory."""

import mmap
from dataclasses import dataclass, field
from pathlib import Path

from netwright.findings import InputError, Location, input_error
from netwright.io import files
from netwright.io.memory_limit import file_size, read_whole

Bytes = bytes | memoryview
Buffer = bytes | bytearray | memoryview | mmap.mmap


@dataclass(frozen=True, eq=False)
class Contents:
    """The bytes of a file, with the path that messages and relative paths use.

    Without a `buffer`, they are read from `path`, and only as far as a reader asks for them. With
    one, no file need exist at `path`. Nothing that a reader returns refers to the buffer.
    """

    path: Path
    buffer: Buffer | None = field(default=None, repr=False)

    @property
    def is_on_disk(self) -> bool:
        return self.buffer is None

    def size(self) -> int:
        return file_size(self.path) if self.is_on_disk else len(self.read())

    def start(self, count: int = 16) -> bytes:
        """Return the first bytes, by which a format is recognised."""
        return files.read_bytes(self.path, count) if self.is_on_disk else bytes(self.read()[:count])

    def read(self) -> Bytes:
        """Return all the bytes. A buffer is not copied."""
        if self.buffer is None:
            return read_whole(self.path)
        return self.buffer if isinstance(self.buffer, bytes) else memoryview(self.buffer).cast("B")

    def job_text(self) -> str:
        """Return the bytes as the text of a job or a net."""
        if self.is_on_disk:
            return files.read_job_text(self.path)
        if (size := self.size()) > files.MAX_JOB_BYTES:
            message = f"it has {size:,} bytes, and such a file may have {files.MAX_JOB_BYTES:,}"
            raise input_error("too-large", message, Location(self.path))
        return files.decode_text(bytes(self.read()), self.path)

    def damaged(self, expected: str, cause: str) -> InputError:
        """Return the error for bytes that cannot be read as the `expected` format."""
        if self.is_on_disk:
            return files.damaged(self.path, expected, cause)
        message = f"cannot be read as {expected}: {cause}"
        return input_error("damaged-file", message, Location(self.path))
