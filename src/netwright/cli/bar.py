"""The line at the foot of a terminal that shows what a command is doing, and how far it is."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

T = TypeVar("T")
PATIENCE = 0.5
"""The seconds that a loop may take without a bar."""


class Status(NamedTuple):
    """The text beside the bar, and how much of the work is done."""

    text: str
    done: int = 0
    total: int | None = None
    """The amount of work. If it is None, the bar pulses."""


class Bar:
    """A progress bar that erases itself, and writes nothing to a file or a pipe."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._status = Status("")
        self._live: Live | None = None

    @property
    def can_show(self) -> bool:
        return self._console.is_terminal and not self._console.quiet

    def show(self, status: Status | None) -> None:
        """Show a status, or hide the bar for None. A thread draws it, so a loop may call this."""
        self._status = status or self._status
        if status and not self._live and self.can_show:
            self._live = Live(console=self._console, get_renderable=self._render, transient=True)
            self._live.start(refresh=True)
        elif self._live and not status:
            self._live.stop()
            self._live = None

    @contextmanager
    def showing(self, status: Status | None) -> Iterator[None]:
        """Show a status for the length of a block, and then restore the one before it."""
        before = self._status if self._live else None
        self.show(status)
        try:
            yield
        finally:
            self.show(before)

    def track(self, items: Sequence[T], doing: str) -> Iterator[T]:
        """Yield the items, and show their progress once the loop has taken `PATIENCE` seconds.

        If the loop is left early, the enclosing `showing` restores the bar.
        """
        before = self._status if self._live else None
        due = time.monotonic() + PATIENCE
        for done, item in enumerate(items):
            if time.monotonic() >= due:
                self.show(Status(f"{doing}: {done:,}/{len(items):,}", done, len(items)))
            yield item
        self.show(before)

    def _render(self) -> Table:
        text, done, total = self._status
        line = Table.grid(Column(ratio=1), Column(no_wrap=True), padding=(0, 1), expand=True)
        line.add_row(ProgressBar(total, done), Text(text))
        return line
