"""Errors that are shown to users as a message, never as a traceback, and help in telling and wording errors."""

from __future__ import annotations

import errno
import itertools
from collections.abc import Iterable
from typing import NoReturn

_CHOICES_COMPARED, _CHOICES_SHOWN = 5000, 30


class OutlastError(Exception):
    """Bad input, or a site that refused. Each problem says what is wrong, where, and what to do."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class NotFinishedError(OutlastError):
    """The command could not see its run to the end, through no fault of its input."""


class RunOutOfReachError(NotFinishedError):
    """A run's folder has gone, or has failed for too long. The run is not finished."""


def assert_never(value: NoReturn) -> NoReturn:
    """Has mypy check that every member of a union was handled. `typing` has this from Python 3.11."""
    raise AssertionError(f"nothing handles {value!r}")


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word, _first_of(choices), n=1)), None)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the nearest choice, or else the first few."""
    known = _first_of(choices)
    if near := nearest(word, known):
        return f'Did you mean "{near}"?'
    if not known:
        return "There are none to choose from."
    return "Choose from: " + ", ".join(known[:_CHOICES_SHOWN]) + (", ..." if len(known) > _CHOICES_SHOWN else ".")


def _first_of(choices: Iterable[str]) -> list[str]:
    return sorted(set(itertools.islice(choices, _CHOICES_COMPARED)))


class Reject(Exception):
    """Says that a row of a `map` is bad, and why. Return it in the row's place, or raise it for a batch of one row."""
