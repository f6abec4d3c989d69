"""Building blocks for the recipe's grammar. Each reads a node, reports by line, and describes itself as JSON Schema."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...base.errors import did_you_mean
from ...base.io.records import Json
from . import units
from .document import Node, Problems

MAX_TEXT = 100_000  # one argument or variable may hold 128 KB


class Field(NamedTuple):
    """How one key's value is read, and its JSON Schema, side by side so that they agree."""

    read: Callable[[Node, str, Problems], Any]  # None after a problem
    schema: Json

    def doc(self, text: str) -> Field:
        return Field(self.read, {"description": text, **self.schema})


def _kind(node: Node) -> str:
    return {str: "a single value", list: "a list", dict: "a mapping"}[type(node.value)]


def scalar(parse: Callable[[str], Any], schema: Json) -> Field:
    def read(node: Node, path: str, problems: Problems) -> Any:
        try:
            if not isinstance(node.value, str):
                raise ValueError(f"this takes a single value, not {_kind(node)}. If it is text, put quotes around it.")
            if len(node.value.encode(errors="replace")) > MAX_TEXT or "\0" in node.value:
                raise ValueError(f"this holds a NUL or more than {MAX_TEXT:,} bytes. Move it to a file of its own.")
            return parse(node.value)
        except ValueError as error:
            problems.add(node, path, str(error))
            return None

    return Field(read, schema)


def count(least: int) -> Field:
    return scalar(lambda text: units.parse_count(text, least), {"type": "integer", "minimum": least})


def choice(*choices: str) -> Field:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f'"{text}" is not known. {did_you_mean(text, choices)}')
        return text

    return scalar(parse, {"enum": list(choices)})


def _regex(text: str) -> str:
    try:
        if re.compile(text).search(""):
            raise ValueError(f"/{text}/ matches even an empty line. Make it name some text.")
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"/{text}/ is not a regular expression: {error}. Put \\ before special characters.") from None
    return text


TEXT = scalar(str, {"type": ["string", "number", "boolean"]})
FLAG = scalar(units.parse_flag, {"type": "boolean"})
# To a YAML 1.1 editor, 1:30:00 is a number.
DURATION = scalar(units.parse_duration, {"type": ["string", "integer"], "examples": ["90s", "30m", "2h", "1:30:00"]})
MEMORY = scalar(units.parse_memory, {"type": "string", "examples": ["512M", "8G"]})
REGEX = scalar(_regex, {"type": "string"})


def list_of(item: Field, or_one: bool = True) -> Field:
    def read(node: Node, path: str, problems: Problems) -> list[Any] | None:
        if not isinstance(node.value, list) and not or_one:
            problems.add(node, path, f"this takes a list, not {_kind(node)}. Write it as [first, second].")
            return None
        values = [item.read(each, path, problems) for each in (node.value if isinstance(node.value, list) else [node])]
        return [value for value in values if value is not None]

    array = {"type": "array", "items": item.schema}
    return Field(read, {"anyOf": [array, item.schema]} if or_one else array)


def _entries(node: Node, path: str, problems: Problems) -> dict[str, Node] | None:
    if isinstance(node.value, dict):
        return node.value
    problems.add(node, path, f"this takes keys with values, not {_kind(node)}. Write them as `key: value`.")
    return None


def mapping(value: Field, check_key: Callable[[str], str | None] = lambda key: None, in_path: bool = True) -> Field:
    """Keys that the user chooses."""

    def read(node: Node, path: str, problems: Problems) -> Json | None:
        if (entries := _entries(node, path, problems)) is None:
            return None
        values = {}
        for key, entry in entries.items():
            if complaint := check_key(key):
                problems.add(node.at_key(key), path, complaint)
            elif (found := value.read(entry, f"{path}.{key}" if in_path else key, problems)) is not None:
                values[key] = found
        return values

    return Field(read, {"type": "object", "additionalProperties": value.schema})


def record(
    fields: dict[str, Field],
    required: Sequence[str] = (),
    hints: dict[str, str] | None = None,
    ignored_prefix: str = "",
    keeps_nulls: bool = False,
) -> Field:
    """Keys that we fix. One left empty counts as absent. With `keeps_nulls`, `null` is None, which undoes a default."""

    def read(node: Node, path: str, problems: Problems) -> Json | None:
        if (entries := {} if node.is_null else _entries(node, path, problems)) is None:
            return None
        values: Json = {}
        for key, entry in entries.items():
            if ignored_prefix and key.startswith(ignored_prefix):
                continue
            if key not in fields:
                hint = (hints or {}).get(key) or did_you_mean(key, fields)
                problems.add(node.at_key(key), path, f'"{key}" is not a known key. {hint}')
            elif entry.is_null and entry.value and keeps_nulls:
                values[key] = None
            elif (
                not entry.is_null
                and (found := fields[key].read(entry, f"{path}.{key}".lstrip("."), problems)) is not None
            ):
                values[key] = found
        for key in required:
            if node.get(key) is None and entries.keys() <= fields.keys():
                problems.add(node, path, f"`{key}` is missing. Add it.")
        return values if all(key in values for key in required) else None

    properties = {key: field.schema for key, field in fields.items()}
    schema = {"type": "object", "properties": properties, "additionalProperties": False, "required": list(required)}
    return Field(read, schema | ({"patternProperties": {f"^{ignored_prefix}": {}}} if ignored_prefix else {}))


def either(plain: Field, keyed: Field) -> Field:
    """A short form, or a long one written as a mapping."""

    def read(node: Node, path: str, problems: Problems) -> Any:
        return (keyed if isinstance(node.value, dict) else plain).read(node, path, problems)

    return Field(read, {"anyOf": [plain.schema, keyed.schema]})


def then(field: Field, convert: Callable[[Any, Node], Any]) -> Field:
    """Reads by `field` and, if that finds no problem, passes the value through `convert`. It may raise ValueError."""

    def read(node: Node, path: str, problems: Problems) -> Any:
        before = len(problems)
        value = field.read(node, path, problems)
        try:
            return None if value is None or len(problems) > before else convert(value, node)
        except ValueError as error:
            problems.add(node, path, str(error))
            return None

    return Field(read, field.schema)
