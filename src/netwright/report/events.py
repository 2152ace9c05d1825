"""Writing TensorBoard's event files."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from netwright.findings import input_error
from netwright.io.files import writing

_FLUSH_SECONDS = 2


class EventWriter:
    """A new event file in the folder `path`. One with a `name` replaces the last of that name.

    It is written without tensorboardX's thread, so that the caller hears of a full disk.
    """

    def __init__(self, path: Path, name: str | None = None) -> None:
        try:
            from tensorboardX import RecordWriter
            from tensorboardX.proto.event_pb2 import Event
        except ImportError:
            message = "TensorBoard events need tensorboardX, which is not installed"
            fix = "pip install 'netwright[tensorboard]'"
            raise input_error("missing-extra", message, fix=fix) from None
        # TensorBoard reads a folder's files in the order of their names.
        name = name or f"{time.time():.6f}.{os.getpid()}"
        self._file = path / f"events.out.tfevents.{name}"
        self._event = Event
        with writing(self._file):
            # Absolute, or a folder such as `s3:` would be taken for a remote store.
            self._records = RecordWriter(str(self._file.absolute()))
        self._next_flush = time.monotonic()
        self._write(file_version="brain.Event:2")

    def add(self, step: int, prefix: str, numbers: Mapping[str, float]) -> None:
        """Add each number to the curve `prefix/name`."""
        values = [
            {"tag": f"{prefix}/{name}".encode(errors="replace"), "simple_value": number}
            for name, number in numbers.items()
        ]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        with writing(self._file):
            self._records.close()

    def _write(self, **fields: Any) -> None:
        with writing(self._file):
            self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
            if time.monotonic() >= self._next_flush:
                self._records.flush()
                self._next_flush = time.monotonic() + _FLUSH_SECONDS
