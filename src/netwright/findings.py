"""What netwright has to say about a file or a run, and the errors that carry it."""

import difflib
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning", "note"]

MAX_FAULTS = 100
"""Where each costs a search for the nearest name, a pass ends at this many."""


@dataclass(frozen=True)
class Location:
    """Where something was written. A setting from the command line has the option as its file."""

    file: str | Path | None = None
    line: int | None = None
    layer: str | None = field(default=None, compare=False)
    """The file's own name for what stands there, where that becomes several layers."""


NOWHERE = Location()


@dataclass(frozen=True)
class Finding:
    """One fault or remark. Fields that are unknown are None."""

    severity: Severity
    code: str
    layer: str | None
    file: str | None
    line: int | None
    message: str
    fix: str | None

    def __str__(self) -> str:
        location = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        layer = f"layer {self.layer}" if self.layer else ""
        text = ": ".join(part for part in (location, self.severity, layer, self.message) if part)
        return f"{text}\n  fix: {self.fix}" if self.fix else text


def finding(
    code: str,
    message: str,
    at: Location = NOWHERE,
    *,
    layer: str | None = None,
    fix: str | None = None,
    severity: Severity = "error",
) -> Finding:
    file = None if at.file is None else str(at.file)
    return Finding(severity, code, layer and (at.layer or layer), file, at.line, message, fix)


class FindingsError(Exception):
    """An error that is explained by its `findings`."""

    _is_shared = False
    """Whether all workers of the run are raising it."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def mark_shared(error: FindingsError) -> FindingsError:
    error._is_shared = True
    return error


def is_shared(error: FindingsError) -> bool:
    return error._is_shared


class InputError(FindingsError):
    """A file or a setting was refused; `findings` says where and why."""


class TrainingFault(FindingsError):
    """A run was stopped; `findings` says why."""


def input_error(
    code: str,
    message: str,
    at: Location = NOWHERE,
    *,
    layer: str | None = None,
    fix: str | None = None,
) -> InputError:
    return InputError(finding(code, message, at, layer=layer, fix=fix))


class Faults:
    """Gathers the errors of one pass over a file, so that the user sees them all at once."""

    def __init__(self, most: float = math.inf) -> None:
        self.found: list[Finding] = []
        self._most = most

    def add(self, error: InputError) -> None:
        self.found += error.findings
        if len(self.found) >= self._most:
            message = f"the search ends at {len(self.found)} faults, so there may be more"
            note("too-large", message, Location(self.found[-1].file))
            self.raise_any()

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add(error)

    def raise_any(self) -> None:
        if self.found:
            unique = dict.fromkeys(self.found)
            raise InputError(*sorted(unique, key=lambda fault: fault.line or 0))


def listing(names: Iterable[str], most: int = 6) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that this one is likely to be a typo of."""
    folded = {choice.lower(): choice for choice in reversed(list(known))}
    return next(map(folded.get, difflib.get_close_matches(word.lower(), folded, n=1)), None)


def suggestion(word: str, known: Iterable[str]) -> str | None:
    """A fix for a word that is not among the known ones: the nearest, or all if they are few."""
    choices = list(dict.fromkeys(known))
    if (meant := nearest(word, choices)) is not None:
        return f"did you mean '{meant}'?"
    return f"use one of: {', '.join(choices)}" if 0 < len(choices) <= 12 else None


def _tell_python(found: Finding) -> None:
    if found.severity == "note":
        logging.getLogger("netwright").warning("%s", found)
    else:
        warnings.warn(str(found), stacklevel=3)


_listener: ContextVar[Callable[[Finding], None]] = ContextVar("listener", default=_tell_python)


@contextmanager
def listening(listener: Callable[[Finding], None]) -> Iterator[None]:
    """Send notes and warnings to `listener`, instead of Python's logging and warnings."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def emit(found: Finding) -> None:
    """Say a note or a warning that is already made."""
    _listener.get()(found)


@contextmanager
def overhearing(listener: Callable[[Finding], None]) -> Iterator[None]:
    """Send notes and warnings to `listener` too."""
    outer = _listener.get()

    def both(found: Finding) -> None:
        listener(found)
        outer(found)

    with listening(both):
        yield


def note(code: str, message: str, at: Location = NOWHERE, *, layer: str | None = None) -> None:
    _listener.get()(finding(code, message, at, layer=layer, severity="note"))


def warn(
    code: str,
    message: str,
    at: Location = NOWHERE,
    *,
    layer: str | None = None,
    fix: str | None = None,
) -> None:
    _listener.get()(finding(code, message, at, layer=layer, fix=fix, severity="warning"))
