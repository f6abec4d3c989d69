"""YAML with positions, and with every value as it was typed: `3.10`, `no` and `1:30:00` stay text."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from ...base.errors import OutlastError
from ...formats.text.textfile import read_text, shown

MAX_BYTES = 16 << 20
MAX_VALUES = 2_000_000  # once aliases are expanded
MAX_EXPANDED_BYTES = 64 << 20
MAX_DEPTH = 40
MAX_PROBLEMS = 200

_HINTS = (
    (
        r"cannot start any token",
        "Indent with spaces, not tabs, and put quotes around a value that starts with @, ` or %.",
    ),
    (r"mapping values are not allowed", 'A value that holds ": " needs quotes around it, or a `|` block.'),
    (r"alphabetic or numeric|undefined alias", "A value that starts with * or & needs quotes around it."),
)


@dataclass
class Node:
    """A YAML value and where it was typed. Scalars stay text, so that `1.10` and `no` mean what they say."""

    value: str | list[Node] | dict[str, Node]
    file: str
    line: int
    is_plain: bool = False
    key_lines: dict[str, int] = field(default_factory=dict)
    values: int = 1
    size: int = 0

    @property
    def is_null(self) -> bool:
        return self.is_plain and self.value in ("", "~", "null")

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"

    def get(self, key: str) -> Node | None:
        found = self.value.get(key) if isinstance(self.value, dict) else None
        return None if found is None or found.is_null else found

    def at_key(self, key: str) -> Node:
        return Node(key, self.file, self.key_lines.get(key, self.line))


class Problems:
    """Gathers errors, so that all are shown at once."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[str, int]] = {}
        self.warnings: list[str] = []

    def __len__(self) -> int:
        return len(self._found)

    def add(self, node: Node, path: str, text: str) -> None:
        self._found[f"{node.where}: {path + ': ' if path else ''}{text}"] = (node.file, node.line)
        if len(self._found) >= MAX_PROBLEMS:
            self.raise_any()

    def include(self, *messages: str) -> None:
        for message in messages:
            found = re.match(r"(.*?):(\d+): ", message)
            self._found[message] = (found[1], int(found[2])) if found else ("", 0)

    def raise_any(self) -> None:
        if self._found:
            raise OutlastError(*sorted(self._found, key=self._found.__getitem__))


def load(path: str, problems: Problems) -> Node:
    return parse(read_text(path, MAX_BYTES), shown(path), problems)


def parse(text: str, name: str, problems: Problems) -> Node:
    builder = _Builder(name, problems)
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            builder.take(event)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = min(mark.line + 1, text.rstrip().count("\n") + 1) if mark else 1
        hint = next((hint for sign, hint in _HINTS if re.search(sign, error.problem or "")), "")
        start = f" (in what starts on line {error.context_mark.line + 1})" if error.context_mark else ""
        if "expected ',' or" in (error.problem or "") and "${" in "".join(text.split("\n")[line - 1 : line]):
            hint = "Inside [...] or {...}, a value that holds ${name} needs quotes around it."
        hint = hint or "Check the indentation, brackets and quotes."
        raise OutlastError(f"{name}:{line}: this is not valid YAML: {error.problem}{start}. {hint}") from None
    except yaml.YAMLError as error:
        line = text.encode().count(b"\n", 0, getattr(error, "position", 0)) + 1
        raise OutlastError(f"{name}:{line}: this holds a control character, which YAML forbids. Remove it.") from None
    return builder.root or Node("", name, 1, is_plain=True)


class _Builder:
    """Makes nodes of the parser's events, and stops at the limits before an alias can expand past them."""

    def __init__(self, name: str, problems: Problems) -> None:
        self._name, self._problems = name, problems
        self._open: list[tuple[Node, list[Node], str | None]] = []
        self._anchors: dict[str, Node] = {}
        self.root: Node | None = None

    def take(self, event: Any) -> None:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.ScalarEvent):
            if event.tag and not event.tag.startswith("tag:yaml.org"):
                self._problems.add(
                    Node("", self._name, line), "", 'a value that starts with "!" needs quotes around it.'
                )
            self._place(Node(event.value, self._name, line, not event.style, size=len(event.value)), event.anchor)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(line, f"*{event.anchor} names no anchor above it. If it is text, put quotes around it.")
            self._place(self._anchors[str(event.anchor)], None)
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(self._open) >= MAX_DEPTH:
                self._refuse(line, f"this is nested more than {MAX_DEPTH} deep, which is the limit.")
            node = Node({} if isinstance(event, yaml.MappingStartEvent) else [], self._name, line)
            self._open.append((node, [], event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent):
            node, items, anchor = self._open.pop()
            node.value = self._mapping(node, items) if isinstance(node.value, dict) else items
            self._place(node, anchor)

    def _place(self, node: Node, anchor: str | None) -> None:
        if anchor:
            self._anchors[anchor] = node
        if self._open:
            parent, items, _ = self._open[-1]
            items.append(node)
            parent.values += node.values
            parent.size += node.size
            if parent.values > MAX_VALUES or parent.size > MAX_EXPANDED_BYTES:
                limit = f"{MAX_VALUES:,} values or {MAX_EXPANDED_BYTES >> 20} MB"
                self._refuse(
                    parent.line, f"with aliases expanded this passes the limit of {limit}. Use `range` or `lines`."
                )
        elif self.root is None:
            self.root = node
        elif not node.is_null:
            self._refuse(node.line, "a second YAML document starts here. Keep one to a file.")

    def _mapping(self, node: Node, items: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for key, value in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key.value, str):
                self._problems.add(key, "", "a key must be a name. If this is text with braces, put quotes around it.")
            elif key.value == "<<" and key.is_plain:
                for source in value.value if isinstance(value.value, list) else [value]:
                    if isinstance(source.value, dict):
                        inherited = source.value | inherited
                    else:
                        self._problems.add(key, "", "`<<` takes a mapping, such as *name.")
            elif key.value in own:
                first = node.key_lines[key.value]
                self._problems.add(key, "", f'"{key.value}" is given twice, here and on line {first}. Keep one.')
            else:
                own[key.value], node.key_lines[key.value] = value, key.line
        return inherited | own

    def _refuse(self, line: int, text: str) -> None:
        raise OutlastError(f"{self._name}:{line}: {text}")
