"""Files as they were probably meant, in which to look for the faults that a typo hides."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

from netwright.formats.files import exists, read_text
from netwright.spec.findings import Finding

_WORD = re.compile(r"[\w/-]+")
_MEANT = re.compile(r"did you mean '(.+)'\?")


def is_typo(found: Finding) -> bool:
    return _MEANT.fullmatch(found.fix or "") is not None


def corrected(findings: Iterable[Finding]) -> dict[Path, str]:
    """The texts of the files that have typos, by their resolved paths, with the suggested words."""
    texts: dict[Path, str] = {}
    for found in findings:
        meant = _MEANT.fullmatch(found.fix or "")
        if not (meant and found.file and found.line and exists(Path(found.file))):
            continue
        path = Path(found.file).resolve()
        lines = (texts.get(path) or read_text(path)).split("\n")
        line, named = "".join(lines[found.line - 1 : found.line]), _WORD.findall(found.message)
        words = {
            w[0].lower(): w for w in _WORD.finditer(line) if w[0] in named and w[0] != meant[1]
        }
        for nearest in difflib.get_close_matches(meant[1].lower(), words, n=1):
            start, end = words[nearest].span()
            lines[found.line - 1] = line[:start] + meant[1] + line[end:]
            texts[path] = "\n".join(lines)
    return texts
