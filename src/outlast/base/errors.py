"""Errors that are shown to users as a message, never as a traceback."""

from __future__ import annotations

import errno
from collections.abc import Iterable


class OutlastError(Exception):
    """Bad input, or a site that refused. Each problem says what is wrong, where, and what to do."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the nearest choice, or else the first few."""
    import difflib
    import itertools

    known = sorted(set(itertools.islice(choices, 5000)))
    near = difflib.get_close_matches(word, known, n=1)
    if near:
        return f'Did you mean "{near[0]}"?'
    if not known:
        return "There are none to choose from."
    return "Choose from: " + ", ".join(known[:30]) + (", ..." if len(known) > 30 else ".")
