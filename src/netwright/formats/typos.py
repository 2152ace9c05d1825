"""Correcting the typos that findings name, so that a job can be read as it was probably meant."""

import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from netwright.findings import MAX_FAULTS, DidYouMean, Finding
from netwright.io.files import exists, read_text


def is_mendable(fault: Finding) -> bool:
    """Return whether the job can be read with the suggested word, or without the unknown field."""
    return fault.code == "unknown-field" or isinstance(fault.fix, DidYouMean)


def corrected(faults: Iterable[Finding]) -> dict[Path, str]:
    """Return the corrected text of each file that has typos, by its resolved path."""
    files: dict[Path, list[str]] = {}
    for fault in itertools.islice(faults, MAX_FAULTS):
        if not (isinstance(fault.fix, DidYouMean) and fault.file and fault.line):
            continue
        if not exists(Path(fault.file)):
            continue
        path = Path(fault.file).resolve()
        if path not in files:
            files[path] = read_text(path).split("\n")
        lines = files[path]
        if fault.line <= len(lines):
            lines[fault.line - 1] = _corrected_line(lines[fault.line - 1], fault.fix)
    return {path: "\n".join(lines) for path, lines in files.items()}


def _corrected_line(line: str, typo: DidYouMean) -> str:
    """Replace the last whole-word occurrence of the unknown word."""
    matches = list(re.finditer(rf"(?<![\w/-]){re.escape(typo.unknown)}(?![\w/-])", line))
    if not matches:
        return line
    start, end = matches[-1].span()
    return line[:start] + typo.meant + line[end:]


def corrected_types(job: Mapping[str, Any], faults: Iterable[Finding]) -> Any:
    """Return a job dict with the suggested layer types. It has no lines to find other typos by."""
    types = {
        fault.fix.unknown: fault.fix.meant
        for fault in faults
        if fault.code == "unknown-type" and isinstance(fault.fix, DidYouMean)
    }

    def correct(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {correct(key): correct(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(correct, value))
        return types.get(value, value) if isinstance(value, str) else value

    return correct(job)
