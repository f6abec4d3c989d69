"""Where a task starts, where its `outputs` are, and whether it has written them."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Mapping

from ...base.taskid import substitute

TASK_DIR = "OUTLAST_TASK_DIR"
_VARIABLE = "${" + TASK_DIR + "}"
_QUOTED_OR_VARIABLE = re.compile(r"""\\.|(?<!\S)#[^\n]*|'[^']*'|"(?:[^"\\]|\\.)*"|""" + re.escape(_VARIABLE), re.DOTALL)
_MOST_ENTRIES = 2000  # of an output that is a folder. A larger one is taken as written

Times = list[tuple[int, int]]


def workdir_of(folder: str, workdir: str | None, values: Mapping[str, str]) -> str:
    """`values` are its parameters, and its `TASK_DIR`."""
    if not workdir:
        return folder
    return os.path.normpath(os.path.join(folder, os.path.expanduser(substitute(workdir, values))))


def declared_outputs(outputs: list[str], values: Mapping[str, str]) -> list[str]:
    """From its working folder."""
    return [os.path.expanduser(substitute(path, values)) for path in outputs]


def with_task_dir(script: str, path: str) -> str:
    """For a script in which we have put the variable without knowing what quotes stand around it."""
    if shlex.quote(path) == path:  # then it means the same anywhere, even in a here-document
        return script.replace(_VARIABLE, path)

    def replace(found: re.Match[str]) -> str:
        if found[0] == _VARIABLE:
            return f'"{_VARIABLE}"'
        return found[0].replace(_VARIABLE, f"'\"{_VARIABLE}\"'") if found[0][0] == "'" else found[0]

    return _QUOTED_OR_VARIABLE.sub(replace, script)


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
