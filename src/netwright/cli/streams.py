"""Standard streams that take any text, and that outlive whatever was reading them."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

ESCAPES = "backslashreplace"
"""The error handler for characters that a stream's encoding lacks."""
_CLOSED_PIPE = errno.EINVAL if sys.platform == "win32" else errno.EPIPE


@contextmanager
def tolerant_streams() -> Iterator[None]:
    """Keep a narrow encoding, a closed pipe and a closed terminal from ending the command."""
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors=ESCAPES)
                stack.enter_context(redirect(cast(TextIO, _TolerantStream(stream))))
        yield


class _TolerantStream:
    """A stream that drops its text once its reader has gone. A full disk is still an error."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream = stream
        self._reader_gone = {errno.EIO} if stream.isatty() else {errno.EPIPE, _CLOSED_PIPE}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in self._reader_gone:
                raise
            with Path(os.devnull).open("wb") as null:
                os.dup2(null.fileno(), self._stream.fileno())
        return len(text)
