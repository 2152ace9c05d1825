"""The syntax of protocol-buffer text, parsed to a tree that keeps its lines."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from netwright.findings import InputError, Location, input_error
from netwright.spec.document import MAX_DEPTH, too_deep

_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\n]*)
      | (?P<string>"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')
      | (?P<word>[-+\w.]+)
      | (?P<mark>[{}<>\[\]:,;])
      | (?P<stray>.)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"""\\(?:[0-3][0-7]{2}|x[0-9a-fA-F]{2}|[abfnrtv\\'"])""")
_CLOSERS = {"{": "}", "<": ">"}


class Scalar(NamedTuple):
    """A single value as it was written, without its quotes."""

    text: str
    quoted: bool


@dataclass(frozen=True)
class Entry:
    """One `name: value` or `name { ... }`. An extension's name keeps its square brackets."""

    name: str
    value: "Scalar | list[Entry]"
    location: Location


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


def parse(text: str, file: Path) -> list[Entry]:
    """Return the top-level entries of a text. `file` is for their locations."""
    return _Parser(text, file).entries(opener=None, depth=0)


class _Parser:
    """A recursive-descent parser that looks one token ahead."""

    def __init__(self, text: str, file: Path) -> None:
        self._file = file
        self._tokens = self._scan(text)
        self._next = next(self._tokens)

    def entries(self, opener: _Token | None, depth: int) -> list[Entry]:
        if opener and depth > MAX_DEPTH:
            raise too_deep(Location(self._file, opener.line))
        entries: list[Entry] = []
        while not (opener and self._accept(_CLOSERS[opener.text])):
            if self._next.kind == "end":
                if opener:
                    raise self._error(opener, f"this '{opener.text}' is never closed")
                break
            location = Location(self._file, self._next.line)
            name = self._name()
            entries += [Entry(name, value, location) for value in self._values(name, depth)]
            self._accept(",", ";")
        return entries

    def _name(self) -> str:
        if not self._accept("["):
            return self._word("a field name")
        name = self._word("the name of an extension")
        self._expect("]", "']'")
        return f"[{name}]"

    def _values(self, name: str, depth: int) -> list[Scalar | list[Entry]]:
        if self._next.text not in _CLOSERS:
            self._expect(":", f"':' or '{{' after '{name}'")
        if not self._accept("["):
            return [self._value(name, depth)]
        values: list[Scalar | list[Entry]] = []
        while not self._accept("]"):
            if values:
                self._expect(",", "',' or ']'")
            values.append(self._value(name, depth))
        return values

    def _value(self, name: str, depth: int) -> Scalar | list[Entry]:
        if self._next.text in _CLOSERS:
            return self.entries(self._advance(), depth + 1)
        if self._next.kind != "string":
            return Scalar(self._word(f"a value for '{name}'"), quoted=False)
        parts = []
        while self._next.kind == "string":
            parts.append(_unescape(self._advance().text[1:-1]))
        return Scalar("".join(parts), quoted=True)

    def _word(self, wanted: str) -> str:
        if self._next.kind != "word":
            raise self._unexpected(wanted)
        return self._advance().text

    def _expect(self, mark: str, wanted: str) -> None:
        if not self._accept(mark):
            raise self._unexpected(wanted)

    def _accept(self, *marks: str) -> bool:
        if is_next := self._next.text in marks:
            self._advance()
        return is_next

    def _advance(self) -> _Token:
        token = self._next
        self._next = next(self._tokens)
        return token

    def _unexpected(self, wanted: str) -> InputError:
        actual = "the end of the file" if self._next.kind == "end" else f"{self._next.text!r:.40}"
        return self._error(self._next, f"expected {wanted}, but found {actual}")

    def _error(self, token: _Token, message: str, fix: str | None = None) -> InputError:
        return input_error("syntax", message, Location(self._file, token.line), fix=fix)

    def _scan(self, text: str) -> Iterator[_Token]:
        line = 1
        for match in _TOKEN.finditer(text):
            token = _Token(match.lastgroup or "", match.group(), line)
            if token.kind == "blank":
                line += token.text.count("\n")
            elif token.kind != "stray":
                yield token
            elif token.text in "\"'":
                rest = text[match.end() :].partition("\n")[0]
                fix = "end a path with / and not with \\" if f"\\{token.text}" in rest else None
                raise self._error(token, "this string is not closed on its line", fix)
            else:
                raise self._error(token, f"unexpected character {token.text!r}")
        yield _Token("end", "", line)


def _unescape(text: str) -> str:
    """Resolve C escapes. Backslashes that make no sense as those are a Windows path's, and stay."""
    if "\\" not in text or "\\" in _ESCAPE.sub("", text):
        return text
    try:
        return codecs.escape_decode(text.encode())[0].decode()
    except UnicodeDecodeError:
        return text


def children(entry: Entry, name: str | None = None) -> list[Entry]:
    """Return the fields of a block, or only those of one name."""
    if isinstance(entry.value, Scalar):
        raise input_error("bad-value", f"'{entry.name}' should be a {{ block }}", entry.location)
    return [field for field in entry.value if name in (None, field.name)]


def text_of(entry: Entry) -> str:
    """Return the text of an entry that has to be a single value."""
    if not isinstance(entry.value, Scalar):
        raise input_error("bad-value", f"'{entry.name}' should be a single value", entry.location)
    return entry.value.text
