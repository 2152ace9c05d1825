"""Tables of numbers in text: CSV as programs and spreadsheets write it."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from netwright.formats.files import read_lines
from netwright.spec.findings import Place, note, refusal
from netwright.spec.types import Array

_DECIMAL_MARK = re.compile(r"(?<=\d)[.,](?=(?:\d{1,2}|\d{4,})(?!\d))")
"""One that cannot be a mark of thousands."""


@dataclass(frozen=True)
class Table:
    header: list[str]
    """Empty if the file has none."""
    values: Array
    lines: list[int]
    """The line of each row."""


def read_table(path: Path, separators: str | None = None) -> Table:
    """Rows of equally many numbers. Lines of text above them are a title and a header."""
    lines = read_lines(path)
    separators = separators or _separator([line for _, line in lines[-20:]])
    marks = {mark for _, line in lines for mark in _DECIMAL_MARK.findall(line)} - set(separators)
    above: list[tuple[int, list[str]]] = []
    rows: list[Array] = []
    numbers: list[int] = []
    for number, line in lines:
        cells = _split(line, separators)
        if not cells:
            continue
        if not rows and _is_heading(cells):
            above.append((number, cells))
            continue
        _refuse_grouped(line, cells, marks, Place(path, number))
        row = _numbers(cells, Place(path, number))
        if rows and len(row) != len(rows[0]):
            message = f"this row has {len(row)} values, but line {numbers[0]} has {len(rows[0])}"
            raise refusal("bad-record", message, Place(path, number))
        rows.append(row)
        numbers.append(number)
    if not rows:
        raise refusal("empty-data", "it has no row of numbers", Place(path))

    header = above.pop()[1] if above and len(above[-1][1]) == len(rows[0]) else []
    for number, _ in above:
        note("title-skipped", "this line of text is taken for a title", Place(path, number))
    return Table(header, np.stack(rows), numbers)


def _separator(sample: list[str]) -> str:
    """Commas come late: beside semicolons or tabs they are decimal marks."""
    return next((mark for mark in ";\t|," if any(mark in line for line in sample)), " ")


def _split(line: str, separators: str) -> list[str]:
    if '"' in line and len(separators) == 1:
        cells = next(csv.reader([line], delimiter=separators, skipinitialspace=True))
    elif separators == " ":
        cells = line.split()
    else:
        cells = re.split(f"[{re.escape(separators)}]", line)
    if len(separators) > 1:  # as in ", ", where a run of them is one gap
        cells = [cell for cell in cells if cell]
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _refuse_grouped(line: str, cells: list[str], marks: set[str], place: Place) -> None:
    """`1,200` and `1.200` may be a thousand and more. The file's other numbers must settle it."""
    doubtful = "." if "," in marks else "," if "." in marks or '"' in line else None
    if doubtful and doubtful in line:
        for cell in cells:
            if re.fullmatch(rf"\s*-?[1-9]\d{{0,2}}(\{doubtful}\d{{3}})+\s*", cell):
                message = f"in {cell!r:.40} the '{doubtful}' may mark thousands or decimals"
                raise refusal("bad-record", message, place, fix="write it without grouping")


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def _is_heading(cells: list[str]) -> bool:
    """A row with numbers in it is data with a bad cell, unless they only number the columns."""
    numbers = [number for cell in cells if (number := _number(cell)) is not None]
    has_label = any(cell.strip().lower() == "label" for cell in cells)
    return not numbers or has_label


def _numbers(cells: list[str], place: Place) -> Array:
    try:
        return np.array(cells, np.float32)
    except ValueError:
        numbers = [_number(cell) for cell in cells]
    if None in numbers:
        column = numbers.index(None)
        message = f"column {column + 1} should be a number, but is {cells[column]!r:.40}"
        raise refusal("bad-record", message, place)
    return np.array(numbers, np.float32)
