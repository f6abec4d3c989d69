"""Telling srun's options from its command."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

# Their value, if they have one, is never the next word. `srun --help` tells of any other long option, a site's too.
_SHORT_FLAGS = "EHOQVXZhlsuv"
_SHORT_WITH_OPTIONAL_VALUE = "IKk"
_LONG_FLAGS = ("--exact", "--exclusive", "--label", "--overlap", "--unbuffered", "--whole")
_LONG_NAMES = {"-n": "--ntasks", "-G": "--gpus", "-N": "--nodes", "-w": "--nodelist", "-c": "--cpus-per-task"}


class Option(NamedTuple):
    """One of srun's options."""

    name: str  # the long one, where it matters here
    value: str
    words: list[str]  # as typed


class Arguments(NamedTuple):
    """Those of one call."""

    options: list[Option]
    rest: list[str]
    is_command: bool  # or else the rest begins with an option of which we cannot tell where it ends


def parse(words: list[str], help_text: Callable[[], str]) -> Arguments:
    options, rest = list[Option](), list(words)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest[0]
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            found = (name, False) if equals or name in _LONG_FLAGS else _look_up(name, help_text())
            if found is None:
                return Arguments(options, rest, is_command=False)
            name, takes_next = found
        else:
            letters = word[1:].lstrip(_SHORT_FLAGS)
            name, value = f"-{letters[:1]}", letters[1:]
            takes_next = len(letters) == 1 and letters not in _SHORT_WITH_OPTIONAL_VALUE
        own, rest = rest[: 1 + takes_next], rest[1 + takes_next :]
        options.append(Option(_LONG_NAMES.get(name, name), "".join(own[1:]) or value, own))
    return Arguments(options, rest[1:] if rest[:1] == ["--"] else rest, is_command=True)


def _look_up(name: str, help_text: str) -> tuple[str, bool] | None:
    """The option's whole name, of which srun takes any unique beginning, and whether its value is the next word."""
    listed = re.findall(r"(?m)^ +(?:-\w, )?(--[\w-]+)(=?)", help_text)
    names = {each for each, _ in listed if each == name} or {each for each, _ in listed if each.startswith(name)}
    if len(names) != 1:
        return None
    (whole,) = names
    return whole, (whole, "=") in listed or whole == "--container"  # whose value some releases do not list
