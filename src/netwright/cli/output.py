"""What a command prints: text and tables for people, and one object for `--json`."""

import json
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from netwright.cli.bar import Bar
from netwright.cli.results import Result, json_value
from netwright.cli.streams import ESCAPES
from netwright.findings import Finding

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_STYLES = {"error": "red", "warning": "yellow", "note": "dim"}


class Output:
    """No text is read as markup or reaches the terminal as a control code: much of it is users'."""

    def __init__(self, arguments: Sequence[str] = ()) -> None:
        self.arguments = arguments
        """The command's, for workers that run it again."""
        self.unprinted: set[str] = set()
        """The codes of findings that are only kept."""
        self._findings: dict[Finding, None] = {}
        self.own_errors: list[Finding] = []
        """Those that ended the command, unless the first worker has them too."""
        self.result = Result()
        """What the command returned, or the part that it had when it failed."""
        self.results: dict[str, Any] = {}
        """Further keys of the JSON object."""
        self.console = Console(markup=False, emoji=False, highlight=False)
        self._errors = Console(markup=False, emoji=False, highlight=False, stderr=True)
        self.bar = Bar(self.console)
        self.log_prefix: Callable[[], str] | None = None
        """If set, what is said becomes a log on standard error, whose lines start with this."""

    @property
    def findings(self) -> list[Finding]:
        return list(self._findings)

    @property
    def is_muted(self) -> bool:
        return self.console.quiet

    def mute(self) -> None:
        """For a worker other than the first."""
        self.console.quiet = True

    def say(self, text: str = "", style: str | None = None) -> None:
        if self.log_prefix is None:
            self.console.print(plain(text), style=style, soft_wrap=True)
        elif text.strip() and not self.is_muted:
            lines = filter(str.strip, text.split("\n"))
            self._print_error("\n".join(self.log_prefix() + line for line in lines), style)

    def report(self, finding: Finding) -> None:
        if finding not in self._findings:
            self.keep([finding])
            if not self.is_muted and finding.code not in self.unprinted:
                self.complain(finding)

    def keep(self, findings: Iterable[Finding]) -> None:
        """Those that another process has printed."""
        self._findings |= dict.fromkeys(findings)

    def complain(self, finding: Finding, start: str = "") -> None:
        self._print_error(f"{start}{finding}", _STYLES[finding.severity])

    def _print_error(self, text: str, style: str | None) -> None:
        with self.bar.showing(None):  # it makes way only for its own console
            self._errors.print(plain(text), style=style, soft_wrap=True)

    def table(self, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """A head that starts with `>` is that of a column of numbers. Only a terminal folds it."""
        options = self.console.options
        options = options if self.console.is_terminal else options.update_width(sys.maxsize)
        form = box.MARKDOWN if options.ascii_only else box.SIMPLE_HEAD
        table = Table(box=form, pad_edge=False, show_edge=False)
        for head in heads:
            is_number = head.startswith(">")
            table.add_column(
                head.lstrip(">"), justify="right" if is_number else "left", overflow="fold"
            )
        for row in rows:
            table.add_row(*map(self._cell, row))
        rendered = self.console.render_lines(table, options, pad=False)
        first, *rest = ("".join(part.text for part in line).rstrip() for line in rendered)
        self.say(first, "bold")
        self.say("\n".join(rest))

    def _cell(self, text: str) -> Text:
        """The text as the stream will write it, so that its column is as wide as the escapes."""
        encoding = self.console.encoding
        return Text(plain(text).encode(encoding, ESCAPES).decode(encoding))

    def suggest(self, *steps: tuple[Sequence[str | Path], str]) -> None:
        """Commands to run next, each as its arguments and its purpose."""
        lines = [shlex.join([_program(), *map(str, arguments)]) for arguments, _ in steps]
        self.say("\nNext:", "bold")
        for line, (_, purpose) in zip(lines, steps, strict=True):
            self.say(f"  {line.ljust(max(map(len, lines)))}  # {purpose}")

    def result_values(self) -> dict[str, Any]:
        """Return the keys and values of the JSON object, but for `findings`."""
        return dict(json_value(self.result) | json_value(self.results))

    def as_json(self) -> str:
        """Return the object that `--json` prints: the result, and then the findings."""
        return json.dumps(self.result_values() | {"findings": json_value(self.findings)})


def plain(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _program() -> str:
    """As it was started, where the name alone would not be found."""
    started = sys.argv[0]
    return (
        started
        if Path(started).name == "netwright" and not shutil.which("netwright")
        else "netwright"
    )
