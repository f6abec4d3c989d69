"""Slurm's host lists: `n[01-03,7]`, `r[1-2]n[1-2]`, `a,b`."""

from __future__ import annotations

import itertools
import math
import re

MAX_HOSTS = 100_000
_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_SPAN = re.compile(r"([0-9]{1,12})(?:-([0-9]{1,12}))?")


def expand(text: str) -> list[str]:
    """The hosts in order, each once. Raises ValueError with the cause."""
    if _ITEM.sub("", text).strip(", \t\r\n"):
        raise ValueError(f'"{text}" has a bracket without its partner. Write it like n[01-04,7].')
    hosts: list[str] = []
    for item in _ITEM.findall(text):
        splits = re.split(r"\[([^\]]*)\]", item)
        choices = [_numbers(split) if index % 2 else [split] for index, split in enumerate(splits)]
        _check_count(len(hosts) + math.prod(map(len, choices)))
        hosts += map("".join, itertools.product(*choices))
    return list(dict.fromkeys(hosts))


def _numbers(spans: str) -> list[str]:
    numbers: list[str] = []
    for span in spans.split(","):
        found = _SPAN.fullmatch(span.strip())
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise ValueError(f'"[{spans}]" is not a list of rising ranges. Write it like n[01-04,7].')
        values = range(int(found[1]), int(found[2] or found[1]) + 1)
        _check_count(len(numbers) + len(values))
        numbers += (str(value).zfill(len(found[1])) for value in values)
    return numbers


def _check_count(count: int) -> None:
    if count > MAX_HOSTS:
        raise ValueError(f"this names more than {MAX_HOSTS:,} hosts, which is the limit.")
