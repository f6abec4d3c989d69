"""How much room runs take."""

from __future__ import annotations

import contextlib
import os

_UNITS, _STEP = ("K", "M", "G", "T"), 1024
_TENTHS_BELOW = 10


def size_of(path: str) -> int:
    """In bytes, without what links lead to. A live run's files may go while they are counted."""
    total, folders = 0, [path]
    while folders:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(folders.pop())):
                with contextlib.suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    else:
                        total += entry.stat(follow_symlinks=False).st_size
    return total


def size_text(size: float) -> str:
    power = next((power for power in range(1, len(_UNITS)) if size < _STEP ** (power + 1)), len(_UNITS))
    amount = size / _STEP**power
    return f"{amount:.{int(amount < _TENTHS_BELOW)}f}{_UNITS[power - 1]}"
