"""Where a task keeps its own files."""

from __future__ import annotations

from ..core.state.run import RunState
from ..rundir.folder import RunFolder


def task_dir(folder: RunFolder, state: RunState, task: int) -> str | None:
    return folder.task_dir(state.ids[task], state.generation.get(task, 0)) if state.has_task_dir(task) else None
