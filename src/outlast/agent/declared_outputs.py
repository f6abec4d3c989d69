"""Whether an attempt has written its `outputs`, or has only found them there."""

from __future__ import annotations

import contextlib
import itertools
import os

_MOST_ENTRIES = 2000  # of an output that is a folder. A larger one is taken as written

Times = list[tuple[int, int]]


def times_of(folder: str, outputs: list[str]) -> dict[str, Times]:
    """Of those that exist. Writing to one, or to anything within it, or touching it, gives other times."""
    times = {}
    for name in outputs:
        path = os.path.join(folder, name)
        inside = (os.path.join(top, each) for top, folders, files in os.walk(path) for each in folders + files)
        paths = [path, *itertools.islice(inside, _MOST_ENTRIES + 1)]
        with contextlib.suppress(OSError):
            if len(paths) <= _MOST_ENTRIES:
                times[name] = [(each.st_mtime_ns, each.st_ctime_ns) for each in (os.stat(path), *map(os.lstat, paths))]
    return times


def untouched(folder: str, before: dict[str, Times]) -> list[str]:
    return [name for name, times in times_of(folder, list(before)).items() if times == before[name]]
