"""Words for people: amounts, and tasks' output made safe to show."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

HIDDEN = "(hidden)"
_TENTHS_BELOW_SECONDS = 10
_WHOLE_FROM, _WHOLE_BELOW = 1e3, 1e12
_GIGABYTES_FROM_MB = 10240
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Text that cannot drive a terminal, and that XML can hold."""
    return _CONTROL.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))


def last_lines(output: bytes, count: int = 10, width: int = 300) -> list[str]:
    lines = [line.rstrip() for line in printable(output[-16384:].decode(errors="replace")).split("\n") if line.strip()]
    return [shorten(line, width) for line in lines[-count:]]


def hide_exports(words: Sequence[str]) -> list[str]:
    """A command line without the values that Slurm's --export gives to variables, since they may be secrets."""
    shown = []
    for before, word in zip(["", *words], words):
        option, _, value = word.partition("=")
        if option.startswith("--exp") and "=" in value:
            word = f"{option}={HIDDEN}"
        elif before.startswith("--exp") and "=" not in before and value:
            word = HIDDEN
        shown.append(word)
    return shown


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def some_of(things: Sequence[T], most: int = 3, name: Callable[[T], str] = str) -> str:
    return ", ".join(map(name, things[:most])) + (f" and {len(things) - most:,} more" if len(things) > most else "")


def duration(seconds: float) -> str:
    if seconds < _TENTHS_BELOW_SECONDS:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (rest, "s")]
    while parts[0][0] == 0:
        del parts[0]
    return " ".join(f"{amount}{unit}" for amount, unit in parts[:2] if amount)


def number(value: float) -> str:
    """To four digits, except that a whole part is never rounded away."""
    if isinstance(value, int) or _WHOLE_FROM <= abs(value) < _WHOLE_BELOW:
        return str(round(value))
    return f"{value:.4g}"


def megabytes(amount: float) -> str:
    if amount >= _GIGABYTES_FROM_MB or (amount and amount % 1024 == 0):
        return f"{amount / 1024:.4g}G"
    return f"{amount:.0f}M"
