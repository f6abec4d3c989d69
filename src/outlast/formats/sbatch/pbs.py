"""#PBS lines, as the options of sbatch that ask for the same."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Optional

Option = tuple[str, Optional[str]]

_SAME = {
    "A": "account", "e": "error", "J": "array", "M": "mail-user", "N": "job-name", "o": "output", "q": "partition",
    "t": "array",
}  # fmt: skip
_IGNORED = "cjkrSu"  # by sbatch too
_WITHOUT_A_VALUE = "Vz"
_MAIL = {"b": "BEGIN", "e": "END", "a": "FAIL", "n": "NONE"}
_MEMORY = {"mem": "mem", "pmem": "mem-per-cpu"}


def options(words: list[str]) -> Iterator[Option]:
    """Of one line. Raises ValueError with what it does not know."""
    rest = iter(words)
    for word in rest:
        letter = word[1:2] if word.startswith("-") else ""
        if letter and letter in _WITHOUT_A_VALUE:
            continue
        if not (letter and (value := word[2:] or next(rest, ""))):
            raise ValueError(f'"{word}"')
        if letter in _SAME:
            yield _SAME[letter], value
        elif letter == "l":
            yield from (option for resource in value.split(",") for option in _resource(resource))
        elif letter == "m":
            yield "mail-type", ",".join(_MAIL[each] for each in value if each in _MAIL)
        elif letter == "v":
            yield "export", f"ALL,{value}"
        elif letter not in _IGNORED:
            raise ValueError(f"the option -{letter}")


def _resource(text: str) -> Iterator[Option]:
    """Such as `walltime=1:00:00`, `nodes=2:ppn=8` or `select=2:ncpus=8:mem=4gb`."""
    if text.startswith("walltime="):
        yield "time", text.partition("=")[2]
        return
    parts = dict(part.partition("=")[::2] for part in text.split(":"))
    for name, value in parts.items():
        if name in _MEMORY and re.fullmatch(r"(?i)\d+[kmgt]b?", value):
            yield _MEMORY[name], value.upper().removesuffix("B")
        elif not re.fullmatch(r"[1-9]\d{0,8}", value):
            raise ValueError(f'the resource "{name}={value}"')
        else:
            yield from _counted(name, int(value), parts)


def _counted(name: str, count: int, parts: dict[str, str]) -> Iterator[Option]:
    """`parts` are the others of its resource."""
    if name in ("nodes", "select"):
        yield "nodes", str(count)
    elif name == "ppn":
        yield "ntasks", str(count * int(parts.get("nodes", 1)))
    elif name in ("gpus", "ngpus"):
        yield "gres", f"gpu:{count}"
    elif name == "ncpus":
        yield "mincpus", str(count)
    elif name == "mpiprocs":
        yield "ntasks-per-node", str(count)
        if (cpus := parts.get("ncpus", "")).isdigit() and int(cpus) > count and int(cpus) % count == 0:
            yield "cpus-per-task", str(int(cpus) // count)
    else:
        raise ValueError(f'the resource "{name}"')
