"""Task ids: `train[lr=1e-4,seed=2]`. An id holds its parameters, so they need not be stored beside it."""

from __future__ import annotations

import json
import re
from collections.abc import Container, Mapping

_NEEDS_QUOTES = re.compile(r'[,=\[\]"\s\x00-\x1f\x7f-\x9f]')
_PAIR = re.compile(r'([^=,]+)=("(?:[^"\\]|\\.)*"|[^,]*)')
_VARIABLE = re.compile(r"\$(?:\{([A-Za-z_]\w*)(?::-((?:[^{}]|\{\w*\})*))?\}|([A-Za-z_]\w*))", re.ASCII)


def quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if _NEEDS_QUOTES.search(value) else value


def pair(key: str, value: str) -> str:
    return f"{key}={quoted(value)}"


def format_id(stage: str, params: Mapping[str, str]) -> str:
    if not params:
        return stage
    return f"{stage}[{','.join(pair(key, params[key]) for key in sorted(params))}]"


def stage_in(task_id: str) -> str:
    return task_id.partition("[")[0]


def params_of(task_id: str) -> dict[str, str]:
    inside = task_id.partition("[")[2][:-1]
    return {key: json.loads(value) if value[:1] == '"' else value for key, value in _PAIR.findall(inside)}


def as_flags(flag: str, task_id: str) -> str:
    """What to type to choose this task with --only or --redo."""
    import shlex

    named = {"stage": stage_in(task_id), **params_of(task_id)}
    return " ".join(f"{flag} {shlex.quote(pair(key, value))}" for key, value in named.items())


def file_name(task_id: str) -> str:
    """A name that is safe on any filesystem, readable, and different for different ids."""
    import hashlib

    readable = re.sub(r"[^A-Za-z0-9=.+-]+", "_", task_id).strip("_.")[:80]
    return f"{readable}-{hashlib.sha256(task_id.encode(errors='surrogateescape')).hexdigest()[:10]}"


def variables_in(text: str) -> list[str]:
    found = _VARIABLE.findall(text)
    return [name for braced, default, bare in found for name in (braced or bare, *variables_in(default))]


def unset_in(text: str, names: Container[str]) -> list[str]:
    """The variables that it names, that are not among these, and that it gives no default with `${name:-default}`."""
    found = [each for each in _VARIABLE.finditer(text) if (each[1] or each[3]) not in names]
    return [name for each in found for name in ([each[1] or each[3]] if each[2] is None else unset_in(each[2], names))]


def substitute(text: str, values: Mapping[str, str], missing: str | None = None) -> str:
    """Replace `$name`, `${name}` and `${name:-default}` in one pass, so that a value is never expanded in its turn."""
    if "$" not in text:
        return text

    def value_of(found: re.Match[str]) -> str:
        if found[2] is not None:
            return values.get(found[1]) or substitute(found[2], values, missing)
        return values.get(found[1] or found[3], found[0] if missing is None else missing)

    return _VARIABLE.sub(value_of, text)
