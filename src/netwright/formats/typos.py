"""Jobs as they were probably meant, in which to look for the faults that a typo hides."""

import difflib
import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from netwright.findings import MAX_FAULTS, Finding
from netwright.io.files import exists, read_text

_WORD = re.compile(r"[\w/-]+")
_MEANT = re.compile(r"did you mean '(.+)'\?")


def is_mendable(found: Finding) -> bool:
    """Whether the job can be read on, with the suggested word or without the field."""
    return found.code == "unknown-field" or _MEANT.fullmatch(found.fix or "") is not None


def corrected(findings: Iterable[Finding]) -> dict[Path, str]:
    """The texts of the files that have typos, by their resolved paths, with the suggested words."""
    files: dict[Path, list[str]] = {}
    for found in itertools.islice(findings, MAX_FAULTS):
        meant = _MEANT.fullmatch(found.fix or "")
        if not (meant and found.file and found.line and exists(Path(found.file))):
            continue
        if (path := Path(found.file).resolve()) not in files:
            files[path] = read_text(path).split("\n")
        lines = files[path]
        line = "".join(lines[found.line - 1 : found.line])
        named = set(_WORD.findall(found.message)) - {meant[1]}
        words = {word[0].lower(): word for word in _WORD.finditer(line) if word[0] in named}
        for nearest in difflib.get_close_matches(meant[1].lower(), words, n=1):
            start, end = words[nearest].span()
            lines[found.line - 1] = line[:start] + meant[1] + line[end:]
    return {path: "\n".join(lines) for path, lines in files.items()}


def corrected_types(job: Mapping[str, Any], findings: Iterable[Finding]) -> Any:
    """A job from Python with the suggested layer types. It has no lines to find other typos by."""
    types = {
        found.message.split("'")[1]: meant[1]
        for found in findings
        if found.code == "unknown-type" and (meant := _MEANT.fullmatch(found.fix or ""))
    }

    def mended(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {mended(key): mended(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(mended, value))
        return types.get(value, value) if isinstance(value, str) else value

    return mended(job)
