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
    """The consoles, findings and result of one command.

    Much of the text comes from users' files, so none is read as markup or sent as a control code.
    """

    def __init__(self, arguments: Sequence[str] = ()) -> None:
        self.arguments = arguments
        """The command's arguments, for workers that run it again."""
        self.unprinted: set[str] = set()
        """The codes of findings that are kept but not printed."""
        self._findings: dict[Finding, None] = {}
        self.own_errors: list[Finding] = []
        """The errors that ended the command, unless rank 0 has them too."""
        self.result = Result()
        """What the command returned, or the part that it had when it failed."""
        self.console = Console(markup=False, emoji=False, highlight=False)
        self._errors = Console(markup=False, emoji=False, highlight=False, stderr=True)
        self.bar = Bar(self.console)
        self.log_prefix: Callable[[], str] | None = None
        """If set, `say` writes a log on standard error, whose lines start with this."""

    @property
    def findings(self) -> list[Finding]:
        """The findings so far, in order and without repeats."""
        return list(self._findings)

    @property
    def is_muted(self) -> bool:
        return self.console.quiet

    def mute(self) -> None:
        """Print nothing more, as befits a worker other than rank 0."""
        self.console.quiet = True

    def say(self, text: str = "", style: str | None = None) -> None:
        """Print text for people, in a Rich style such as `bold`."""
        if self.log_prefix is None:
            self.console.print(plain(text), style=style, soft_wrap=True)
        elif text.strip() and not self.is_muted:
            lines = filter(str.strip, text.split("\n"))
            self._print_error("\n".join(self.log_prefix() + line for line in lines), style)

    def report(self, finding: Finding) -> None:
        """Keep a finding and print it, unless it has been reported before."""
        if finding not in self._findings:
            self.keep([finding])
            if not self.is_muted and finding.code not in self.unprinted:
                self.print_finding(finding)

    def keep(self, findings: Iterable[Finding]) -> None:
        """Keep findings without printing them, as when another process has done so."""
        self._findings |= dict.fromkeys(findings)

    def print_finding(self, finding: Finding, prefix: str = "") -> None:
        """Print a finding to standard error, even when muted."""
        self._print_error(f"{prefix}{finding}", _STYLES[finding.severity])

    def _print_error(self, text: str, style: str | None) -> None:
        with self.bar.showing(None):  # Rich moves the bar aside only for its own console
            self._errors.print(plain(text), style=style, soft_wrap=True)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Print a table. A column whose header starts with `>` is aligned to the right.

        Only a terminal folds long cells. The lines go through `say`, so that a log prefixes them.
        """
        options = self.console.options
        if not self.console.is_terminal:
            options = options.update_width(sys.maxsize)
        borders = box.MARKDOWN if options.ascii_only else box.SIMPLE_HEAD
        table = Table(box=borders, pad_edge=False, show_edge=False)
        for header in headers:
            is_number = header.startswith(">")
            table.add_column(
                header.lstrip(">"), justify="right" if is_number else "left", overflow="fold"
            )
        for row in rows:
            table.add_row(*map(self._cell, row))
        rendered = self.console.render_lines(table, options, pad=False)
        first, *rest = ("".join(part.text for part in line).rstrip() for line in rendered)
        self.say(first, "bold")
        self.say("\n".join(rest))

    def _cell(self, text: str) -> Text:
        """Return the text as the stream will write it, so that its column fits any escapes."""
        encoding = self.console.encoding
        return Text(plain(text).encode(encoding, ESCAPES).decode(encoding))

    def suggest(self, *steps: tuple[Sequence[str | Path], str]) -> None:
        """Print commands to run next. Each step is a command's arguments and its purpose."""
        lines = [shlex.join([_program(), *map(str, arguments)]) for arguments, _ in steps]
        width = max(map(len, lines))
        self.say("\nNext:", "bold")
        for line, (_, purpose) in zip(lines, steps, strict=True):
            self.say(f"  {line.ljust(width)}  # {purpose}")

    def result_values(self) -> dict[str, Any]:
        """Return the keys and values of the JSON object, but for `findings`."""
        return dict(json_value(self.result))

    def as_json(self) -> str:
        """Return the object that `--json` prints: the result, and then the findings."""
        return json.dumps(self.result_values() | {"findings": json_value(self.findings)})


def plain(text: str) -> str:
    """Return the text with its control characters and surrogates escaped."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _program() -> str:
    """Return the program's name, or the path that started it if the name is not on PATH."""
    started = sys.argv[0]
    needs_path = Path(started).name == "netwright" and not shutil.which("netwright")
    return started if needs_path else "netwright"
