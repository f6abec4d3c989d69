"""Where a task starts, and where its `outputs` are."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping

from ..base.taskid import substitute

TASK_DIR = "OUTLAST_TASK_DIR"
_VARIABLE = "${" + TASK_DIR + "}"
_QUOTED_OR_VARIABLE = re.compile(r"""\\.|(?<!\S)#[^\n]*|'[^']*'|"(?:[^"\\]|\\.)*"|""" + re.escape(_VARIABLE), re.DOTALL)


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
