"""Moving accepted outputs to their final names."""

from __future__ import annotations

import os
import shutil

from ..base import records
from ..base.patience import exists
from ..core.state import RunState
from ..protocol.folder import RunFolder
from ..protocol.paths import attempt_name


def publish(folder: RunFolder, state: RunState) -> list[int]:
    """Only after their successes are in the journal, and harmless to do twice. Returns the tasks."""
    for task, output in state.unpublished.items():
        source = folder.agent(output.agent).output(attempt_name(task, output.attempt))
        if exists(source, follows_links=False):
            _move(source, folder.output(output.name))
    return list(state.unpublished)


def _move(source: str, target: str) -> None:
    records.make_folders(os.path.dirname(target))
    if os.path.isdir(target) and not os.path.islink(target):
        shutil.rmtree(target)
    elif os.path.isdir(source) and os.path.lexists(target):
        os.unlink(target)
    if not os.path.islink(source):
        os.chmod(source, os.stat(source).st_mode & 0o755)
    os.replace(source, target)
