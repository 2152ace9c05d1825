"""Reading the logs of a run folder, which may still be growing, or may have been cut short."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic_core import from_json

from netwright.findings import Finding, Location, warn
from netwright.formats.native.folder import RunFolder
from netwright.io.files import exists, reading

T = TypeVar("T")
SEVERITIES = ("error", "warning", "note")
_LAST_STEP = 2**53
_LARGEST = 1e300
"""Anything larger counts as infinite, so that laying out an axis cannot overflow."""


class Metrics(NamedTuple):
    """A line of metrics.jsonl. Here and below, NaN stands for all that is not finite."""

    step: int
    phase: str
    numbers: dict[str, float]


class MonitorEntry(NamedTuple):
    """A line of monitor.jsonl."""

    step: int
    kind: str
    layer: str
    name: str
    fields: dict[str, Any]

    def numbers(self) -> dict[str, float]:
        return _numbers(self.fields)

    def number(self, name: str) -> float | None:
        return _number(self.fields[name]) if name in self.fields else None


class LoggedFinding(NamedTuple):
    """A line of findings.jsonl."""

    step: int | None
    finding: Finding


def read_metrics(folder: RunFolder) -> Iterator[Metrics]:
    return _read(folder.metrics, lambda x: Metrics(_step(x), str(x["phase"]), _numbers(x)))


def read_monitor(folder: RunFolder) -> Iterator[MonitorEntry]:
    return _read(
        folder.monitor,
        lambda x: MonitorEntry(_step(x), str(x["kind"]), str(x["layer"]), str(x["name"]), x),
    )


def read_findings(folder: RunFolder) -> Iterator[LoggedFinding]:
    return _read(folder.findings, _logged_finding)


def tensor_label(layer: str, name: str) -> str:
    """Name a tensor, with its layer if needed: layers that work in place reuse one name."""
    return name if name == layer or name.startswith(f"{layer}.") else f"{layer}: {name}"


def _read(path: Path, convert: Callable[[Any], T]) -> Iterator[T]:
    """Yield a log's converted lines, and warn of those that cannot be read.

    A last line without its end is being written, or was torn by a kill, and counts as no damage.
    """
    if not exists(path):
        return
    damaged = []
    with reading(path), path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                yield convert(parse_line(line))
            except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
                if line.endswith(b"\n") and line.strip():
                    damaged.append(number)
    if damaged:
        others = f", and so are {len(damaged) - 1:,} more" if damaged[1:] else ""
        message = f"this line cannot be read, and is left out{others}"
        warn("damaged-file", message, Location(path, damaged[0]))


def parse_line(line: bytes) -> Any:
    """Parse JSON. pydantic's parser is faster, but refuses file names that are not UTF-8."""
    try:
        return from_json(line)
    except ValueError:
        return json.loads(line)


def _step(entry: Any) -> int:
    if not 0 <= (step := int(entry["step"])) <= _LAST_STEP:
        raise ValueError(step)
    return step


def _numbers(entry: dict[str, Any]) -> dict[str, float]:
    numbers = ((name, _number(value)) for name, value in entry.items() if name != "step")
    return {name: number for name, number in numbers if number is not None}


def _number(value: Any) -> float | None:
    if isinstance(value, int | float):
        return float(value) if abs(value) <= _LARGEST else math.nan
    return math.nan if value is None else None


def _logged_finding(entry: Any) -> LoggedFinding:
    if entry["severity"] not in SEVERITIES:
        raise ValueError(entry["severity"])
    found = Finding(**{field.name: entry.get(field.name) for field in fields(Finding)})
    if not all(isinstance(value, str | int | None) for value in vars(found).values()):
        raise TypeError(found)
    return LoggedFinding(None if entry.get("step") is None else _step(entry), found)
