"""YAML text to a document that keeps its lines, and back."""

import io
import itertools
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from netwright.spec.document import Section
from netwright.spec.findings import InputError, Place, refusal

MAX_DEPTH = 64
MAX_VALUES = 2_000_000
"""Aliases can make a short file stand for any number of values."""

_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}
_MERGE_TAG = "tag:yaml.org,2002:merge"


class Items(list[Any]):
    """A list that knows the line of each item."""

    places: list[Place]


def parse(text: str, file: Path | str) -> Any:
    """Mappings become Sections and sequences Items. No tag builds an object."""
    yaml = YAML(typ="safe", pure=True)
    # The scanner's time grows with the square of the open brackets.
    depths = itertools.accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", text))
    if max(depths, default=0) > 4 * MAX_DEPTH:
        raise refusal("too-large", f"it is nested more than {MAX_DEPTH} deep", Place(file))
    try:
        root = yaml.compose(text)
    except YAMLError as error:
        raise _syntax_error(error, text, file) from error
    except RecursionError:
        raise refusal(
            "too-large", f"it is nested more than {MAX_DEPTH} deep", Place(file)
        ) from None
    return None if root is None else _Builder(yaml, file).build(root, depth=0)


def _syntax_error(error: YAMLError, text: str, file: Path | str) -> InputError:
    mark = getattr(error, "problem_mark", None)
    line = mark.line + 1 if mark else None
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    if (start := getattr(error, "context_mark", None)) and mark and start.line != mark.line:
        problem += f", {getattr(error, 'context', '')} that starts on line {start.line + 1}"
    tabbed = mark and "\t" in "".join(text.split("\n")[mark.line : mark.line + 1])
    fix = "YAML is indented with spaces: replace the tabs" if tabbed else None
    return refusal("syntax", problem, Place(file, line), fix=fix)


class _Builder:
    def __init__(self, yaml: YAML, file: Path | str) -> None:
        self._constructor, self._file, self._count = yaml.constructor, file, 0

    def build(self, node: Node, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_VALUES:
            message = f"it is nested more than {MAX_DEPTH} deep or holds over {MAX_VALUES:,} values"
            raise refusal("too-large", message, self._place(node))
        if not str(node.tag).startswith("tag:yaml.org,2002:") or "python" in str(node.tag):
            raise refusal("syntax", f"the tag {node.tag} is not allowed", self._place(node))
        if isinstance(node, MappingNode):
            return self._section(node, depth)
        if isinstance(node, SequenceNode):
            items = Items(self.build(item, depth + 1) for item in node.value)
            items.places = [self._place(item) for item in node.value]
            return items
        if str(node.tag) not in _PLAIN_TAGS:
            return node.value
        try:
            return self._constructor.construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise refusal("syntax", f"cannot read {node.value!r:.40}", self._place(node)) from None

    def _section(self, node: MappingNode, depth: int) -> Section:
        section, merged = Section(self._place(node)), []
        for key, item in node.value:
            value, place = self.build(item, depth + 1), self._place(key)
            if not isinstance(key.value, str):
                raise refusal("syntax", "a field's name should be plain text", place)
            if key.value in section:
                raise refusal("duplicate-field", f"'{key.value}' is given twice", place)
            if str(key.tag) == _MERGE_TAG:
                merged += [
                    (part, place) for part in (value if isinstance(value, list) else [value])
                ]
            else:
                section.put(key.value, value, place)
        for part, place in merged:
            if not isinstance(part, Section):
                raise refusal("syntax", "'<<' merges mappings only", place)
            section.take(part, [key for key in part if key not in section])
        return section

    def _place(self, node: Node) -> Place:
        return Place(self._file, node.start_mark.line + 1)


def dump(document: dict[str, Any], *, indented_levels: int) -> str:
    """Text in which deeper levels, and lists of plain values, stand on one line."""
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
