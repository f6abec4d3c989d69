"""The process that brings a run's snapshot up to date. Its argument is the run folder.

It goes by the journal alone, so nothing that only a coordinator knows can get in, and the coordinator does not pause.
"""

from __future__ import annotations

import contextlib
import gc
import sys

from ..base.errors import OutlastError
from ..base.io import records
from ..core.state.apply import apply
from ..core.state.run import RunState
from ..protocol.facts import Fact
from ..rundir.folder import RunFolder
from . import journal, snapshot
from .snapshot import SnapshotError, SnapshotFile
from .timeline import Timeline


def main() -> None:
    gc.disable()
    with contextlib.suppress(OSError, OutlastError, SnapshotError):  # what matters of these, the coordinator meets too
        update(RunFolder.open(sys.argv[1]))


def update(folder: RunFolder) -> None:
    records.remove_drafts_of(folder.snapshot)
    with contextlib.suppress(SnapshotError):
        saved = SnapshotFile(folder)
        if _read_and_save(folder, saved.state(), saved.timeline(), saved.bookmark):
            return
    _read_and_save(folder, RunState(), Timeline(), journal.Bookmark())


def reader_into(folder: RunFolder, state: RunState, timeline: Timeline, start: journal.Bookmark) -> journal.Reader:
    def take(fact: Fact) -> None:
        timeline.notice(state, fact)
        apply(state, fact)

    return journal.Reader(folder, take, start)


def _read_and_save(folder: RunFolder, state: RunState, timeline: Timeline, start: journal.Bookmark) -> bool:
    reader = reader_into(folder, state, timeline, start)
    if not reader.read():
        return False
    snapshot.save(folder, reader.bookmark, state, timeline)
    return True
