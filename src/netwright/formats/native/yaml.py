"""Parsing YAML to a document that keeps its lines, and writing a document as YAML."""

import io
import itertools
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.scanner import Scanner

from netwright.findings import InputError, Location, input_error
from netwright.spec.document import MAX_DEPTH, Section, too_deep

MAX_VALUES = 2_000_000
"""The most values in a job. Aliases can make a short file stand for any number of them."""
LONGEST_NUMBER = 100

_CHARACTERS_PER_VALUE = 16
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}
_MERGE_TAG = "tag:yaml.org,2002:merge"
_TAB_WIDTHS = 4, 2
"""The first puts a layer's options below its type, and the other aligns fields after a dash."""
_INDENT_OR_TAB = re.compile(r"""^(?P<indent>[\t -]++)|"[^"\n]*+"|'[^'\n]*+'|\t""", re.MULTILINE)
_SPACE_INDENT = re.compile(r"^ ++[^\s#]", re.MULTILINE)


class Items(list[Any]):
    """A list that knows the line of each item."""

    locations: list[Location]


def parse(text: str, file: Path | str) -> Any:
    """Return a text's document, with Sections for mappings and Items for sequences.

    No tag builds an object.
    """
    errors = []
    for spaced in _without_tabs(text):
        try:
            root = _compose(spaced, file)
        except InputError as error:
            errors.append(error)
        else:
            return None if root is None else _Builder(file).build(root, depth=0)
    raise errors[0]


def _without_tabs(text: str) -> list[str]:
    """Return the ways to read a text with spaces for its tabs.

    If spaces indent it too, no reading can be trusted, so the indenting tabs stay.
    """
    if "\t" not in text:
        return [text]
    is_mixed = _SPACE_INDENT.search(text)

    def spaced(match: re.Match[str], width: int) -> str:
        if not match["indent"]:
            return " " if match[0] == "\t" else match[0]
        is_blank = text[match.end() : match.end() + 1] in ("", "\n", "#")
        keeps = is_mixed and not is_blank and "\t" in match[0].partition("-")[0]
        return match[0] if keeps else match[0].expandtabs(width)

    readings = (_INDENT_OR_TAB.sub(partial(spaced, width=width), text) for width in _TAB_WIDTHS)
    return list(dict.fromkeys(readings))


class _ShallowScanner(Scanner):
    """A scanner that gives up on deep nesting, since its time grows with the depth squared."""

    def fetch_more_tokens(self) -> Any:
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        return super().fetch_more_tokens()


def _compose(text: str, file: Path | str) -> Node | None:
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _ShallowScanner
    yaml.composer.warn_double_anchors = False
    try:
        root: Node | None = yaml.compose(text)
        if count_values(root) > MAX_VALUES:
            message = f"with its aliases written out, it holds more than {MAX_VALUES:,} values"
            raise input_error("too-large", message, Location(file))
    except YAMLError as error:
        raise _syntax_error(error, text, file) from error
    except RecursionError:
        raise too_deep(Location(file)) from None
    except (AssertionError, OverflowError, ValueError) as error:  # in a directive or an escape
        raise input_error("syntax", f"it is no valid YAML: {error}", Location(file)) from error
    return root


def count_values(whole: Any) -> int:
    """Count the values in a node or a document, as if what it shares were written out.

    Long text counts as several values. Raises RecursionError where it is nested too deep.
    """
    counted: dict[int, int] = {}

    def count(value: Any, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise RecursionError
        if id(value) not in counted:
            text = getattr(value, "value", value)
            length = len(text) if isinstance(text, str) else 0
            below = sum(count(part, depth + 1) for part in _parts(value))
            counted[id(value)] = 1 + length // _CHARACTERS_PER_VALUE + below
        return counted[id(value)]

    return count(whole, 0)


def _parts(value: Any) -> Iterable[Any]:
    match value:
        case MappingNode():
            return itertools.chain.from_iterable(value.value)
        case SequenceNode():
            return list(value.value)
        case dict():
            return itertools.chain.from_iterable(value.items())
    return value if isinstance(value, list) else ()


def _syntax_error(error: YAMLError, text: str, file: Path | str) -> InputError:
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    if (start := getattr(error, "context_mark", None)) and mark and start.line != mark.line:
        problem += f", {getattr(error, 'context', '')} that starts on line {start.line + 1}"
    line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
    fix = None
    if "escape" in problem:
        fix = "put a path with backslashes in single quotes, or in none"
    elif "\t" in "".join(text.split("\n")[line : line + 1]):
        fix = "the file is indented with both spaces and tabs: replace the tabs"
    elif (at := text.find("\N{NO-BREAK SPACE}")) >= 0:
        number = text.count("\n", 0, at) + 1
        fix = f"line {number} has a no-break space, as pasting leaves: make it a plain one"
    return input_error("syntax", problem, Location(file, line + 1), fix=fix)


class _Builder:
    """A converter from YAML's nodes to Sections, Items and plain values."""

    def __init__(self, file: Path | str) -> None:
        self._constructor = YAML(typ="safe", pure=True).constructor
        self._file = file

    def build(self, node: Node, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise too_deep(self._location(node))
        if not str(node.tag).startswith("tag:yaml.org,2002:") or "python" in str(node.tag):
            raise input_error("syntax", f"the tag {node.tag} is not allowed", self._location(node))
        if isinstance(node, MappingNode):
            return self._section(node, depth)
        if isinstance(node, SequenceNode):
            items = Items(self.build(item, depth + 1) for item in node.value)
            items.locations = [self._location(item) for item in node.value]
            return items
        if str(node.tag) not in _PLAIN_TAGS:
            return node.value
        if len(node.value) > LONGEST_NUMBER:
            message = f"this number has more than {LONGEST_NUMBER} digits"
            raise input_error("too-large", message, self._location(node))
        try:
            return self._constructor.construct_object(node)
        except (ValueError, KeyError, IndexError):
            message = f"cannot read {node.value!r:.40}"
            raise input_error("syntax", message, self._location(node)) from None

    def _section(self, node: MappingNode, depth: int) -> Section:
        section = Section(self._location(node))
        merged = []
        for key, item in node.value:
            value = self.build(item, depth + 1)
            location = self._location(key)
            if not isinstance(key.value, str):
                raise input_error("syntax", "a field's name should be plain text", location)
            if key.value in section:
                raise input_error("duplicate-field", f"'{key.value}' is given twice", location)
            if str(key.tag) == _MERGE_TAG:
                merged += [
                    (part, location) for part in (value if isinstance(value, list) else [value])
                ]
            else:
                section.put(key.value, value, location)
        for part, location in merged:
            if not isinstance(part, Section):
                raise input_error("syntax", "'<<' merges mappings only", location)
            section.take(part, [key for key in part if key not in section])
        return section

    def _location(self, node: Node) -> Location:
        return Location(self._file, node.start_mark.line + 1)


def dump(document: dict[str, Any], *, indented_levels: int) -> str:
    """Return YAML in which deeper levels, and lists of plain values, stand on one line."""
    yaml = YAML()
    yaml.width = 1 << 20
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(_styled(document, indented_levels), text)
    return text.getvalue()


def _styled(value: Any, levels: int) -> Any:
    styled: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        styled = CommentedMap((key, _styled(item, levels - 1)) for key, item in value.items())
    elif isinstance(value, list):
        styled = CommentedSeq(_styled(item, levels - 1) for item in value)
        levels = levels if any(isinstance(item, dict) for item in value) else 0
    else:
        return value
    if levels <= 0:
        styled.fa.set_flow_style()
    return styled
