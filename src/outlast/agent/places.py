"""Where a task starts, and where its `outputs` are."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ..base.taskid import substitute

TASK_DIR = "OUTLAST_TASK_DIR"


def workdir_of(folder: str, workdir: str | None, values: Mapping[str, str]) -> str:
    """`values` are its parameters, and its `TASK_DIR`."""
    if not workdir:
        return folder
    return os.path.normpath(os.path.join(folder, os.path.expanduser(substitute(workdir, values))))


def declared_outputs(outputs: list[str], values: Mapping[str, str]) -> list[str]:
    """From its working folder."""
    return [os.path.expanduser(substitute(path, values)) for path in outputs]
