"""Saying what is wrong with many records in a few findings."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

from netwright.findings import Finding, InputError, Location, emit, finding
from netwright.io.progress import tracked

SHOWN = 3
"""Faults of one kind that are named. The others are counted."""
_FIRST_TRIED = 100
_AT_ONCE = 256
_THREADS = min(os.cpu_count() or 1, 8)

T = TypeVar("T")


def collapsed(found: Sequence[Finding], count: int | None = None) -> list[Finding]:
    """The first few of `count` faults of one kind. The last says how many more there are."""
    shown = list(found[:SHOWN])
    if more := (count or len(found)) - len(shown):
        shown[-1] = replace(shown[-1], message=f"{shown[-1].message} (and {more:,} more like it)")
    return shown


def report(found: Iterable[Finding], findings: list[Finding] | None) -> None:
    """Add to the caller's `findings`. If it keeps none, raise the errors and say the rest."""
    if findings is not None:
        findings += found
        return
    errors = []
    for each in found:
        if each.severity == "error":
            errors.append(each)
        else:
            emit(each)
    if errors:
        raise InputError(*errors)


def first_readable(read: Callable[[int], T], count: int) -> T:
    """What the first sound record gives. The others are named when their turn comes."""
    for index in range(min(count, _FIRST_TRIED)):
        try:
            return read(index)
        except InputError:
            continue
    return read(0)


def faults_of(read: Callable[[int], object], count: int, doing: str) -> list[Finding | None]:
    """Read every record, several at a time, and return what is wrong with each."""

    def fault(index: int) -> Finding | None:
        try:
            read(index)
        except InputError as error:
            if error.findings[0].code == "out-of-memory":  # the record is not to blame
                raise
            return error.findings[0]
        return None

    faults: list[Finding | None] = []
    indices = iter(tracked(range(count), doing))
    with ThreadPoolExecutor(_THREADS) as pool:
        while some := list(islice(indices, _AT_ONCE)):
            faults += pool.map(fault, some)
    return faults


def readable(
    path: Path, read: Callable[[int], object], count: int, findings: list[Finding] | None
) -> list[int]:
    """The records that can be read, with a warning that counts the others."""
    faults = faults_of(read, count, "looking for bad records")
    if bad := list(filter(None, faults)):
        cause = bad[0].message if bad[0].file == str(path) else f"{bad[0].file}: {bad[0].message}"
        message = f"{len(bad):,} of {count:,} records are skipped, as asked; the first: {cause}"
        location = Location(path, bad[0].line)
        report([finding("records-skipped", message, location, severity="warning")], findings)
    return [index for index, found in enumerate(faults) if found is None]
