"""The journal read back: the run's state, and with it every attempt's story."""

from __future__ import annotations

import contextlib
import os

from ..base.errors import OutlastError, did_you_mean
from ..base.taskid import pair, params_of
from ..base.text import some_of
from ..core.graph.dependencies import Dependencies
from ..core.graph.index import TaskIndex
from ..core.state.apply import apply
from ..core.state.run import RunState
from ..protocol.causes import Cause
from ..protocol.facts import Fact, Noted, RankLog
from ..rundir.folder import RunFolder
from ..rundir.paths import attempt_name
from . import archive, journal, snapshot
from .attempt_files import Log
from .attempts import AttemptRecord
from .snapshot import SnapshotError, SnapshotFile
from .timeline import Milestone, Timeline


class History:
    """All that the journal holds, for reading only. `refresh` costs what has been added since.

    If much had to be read for lack of a sound and recent snapshot, it leaves one, unless the folder is someone else's.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._start_over()
        self._settle()

    @property
    def milestones(self) -> list[Milestone]:
        return self._timeline.milestones

    @property
    def health_notes(self) -> list[Noted]:
        return self._timeline.health_notes

    @property
    def sessions(self) -> int:
        return self._timeline.sessions

    def refresh(self) -> bool:
        """Whether anything is new."""
        before = self._reader.position
        if not self._read_on():
            self._start_over()
        self._settle()
        return self._reader.position != before

    def attempts(self, task: int) -> list[AttemptRecord]:
        try:
            return self._timeline.attempts(self.state, task)
        except SnapshotError:
            self._rebuild_timeline()
            return self._timeline.attempts(self.state, task)

    def latest_failures(self) -> list[AttemptRecord]:
        """The attempts that did not succeed, of the latest `run`."""
        attempts = (attempt for task in sorted(self._timeline.failed_tasks) for attempt in self.attempts(task))
        return [each for each in attempts if each.cause not in (None, Cause.PRUNED) and each.session == self.sessions]

    def find(self, part: str) -> int:
        return find_task(self.state, part)

    def logs(self, attempt: AttemptRecord) -> list[Log]:
        """One for each of its nodes."""
        name = attempt_name(attempt.task, attempt.number)
        ranks = attempt.ranks or [RankLog(attempt.agent, attempt.log)]
        return [Log(self.folder.agent(rank.agent), name, self.state.agent(rank.agent).node, rank.log) for rank in ranks]

    def _start_over(self) -> None:
        with contextlib.suppress(SnapshotError):
            saved = SnapshotFile(self.folder)
            if self._may_start_from(saved):
                self._begin(saved.state(), saved.timeline(), saved.bookmark)
                if self._read_on():
                    self._save(self._reader, self.state, self._timeline, least=journal.MUCH_FOR_A_SNAPSHOT)
                    return
        self._begin(RunState(), Timeline(), journal.Bookmark())
        self._reader.read()
        self._save(self._reader, self.state, self._timeline)

    def _may_start_from(self, saved: SnapshotFile) -> bool:
        return True

    def _begin(self, state: RunState, timeline: Timeline, bookmark: journal.Bookmark) -> None:
        self.state, self._timeline = state, timeline
        self.dependencies, self.index = Dependencies(state), TaskIndex(state)
        self._reader = journal.Reader(self.folder, self._apply, bookmark)

    def _read_on(self) -> bool:
        """False if what has been read so far is of no more use."""
        try:
            return self._reader.read()
        except SnapshotError:
            return False

    def _rebuild_timeline(self) -> None:
        """Up to the same line, since callers hold the state."""
        state, timeline = RunState(), Timeline()
        reader = archive.reader_into(self.folder, state, timeline, journal.Bookmark())
        reader.read(*self._reader.position)
        self._timeline = timeline
        self._save(reader, state, timeline)

    def _save(
        self, reader: journal.Reader, state: RunState, timeline: Timeline, least: int = journal.WORTH_A_SNAPSHOT
    ) -> None:
        """Only of a state that `Dependencies` has not added to."""
        with contextlib.suppress(OSError, SnapshotError):
            if reader.bytes_read >= least and os.stat(self.folder.path).st_uid == os.getuid():
                snapshot.save(self.folder, reader.bookmark, state, timeline)

    def _settle(self) -> None:
        self.dependencies.settle()

    def _apply(self, fact: Fact) -> None:
        self._timeline.notice(self.state, fact)
        apply(self.state, fact)
        self.dependencies.notice(fact)


def find_task(state: RunState, part: str) -> int:
    """The task with this id, or the only one whose id holds this text."""
    ids, holders, whole = state.ids, list[int](), list[int]()
    for task in ids.holding(part):
        if (task_id := ids[task]) == part:
            return task
        holders.append(task)
        if part + "," in task_id or part + "]" in task_id:  # seed=1 means that value, not seed=10 as well
            whole.append(task)
    if members := [task for task in holders if state.membership[task]]:
        holders, whole = members, [task for task in whole if state.membership[task]]
    found = whole or holders or _with_params(state, part)
    if not found:
        raise OutlastError(f'No task\'s id holds "{part}". {did_you_mean(part, ids)}')
    if len(found) > 1:
        raise OutlastError(f'"{part}" fits {some_of(found, 5, ids.__getitem__)}. Give more of the id.')
    return found[0]


def _with_params(state: RunState, typed: str) -> list[int]:
    """In any order, as in `lr=1,wd=0` or `train[wd=0,lr=1]`."""
    stage, bracket, _ = typed.partition("[")
    try:
        wanted = params_of(typed if bracket else f"[{typed}]").items()
    except ValueError:  # a quoted value that is no JSON
        return []
    if not wanted:
        return []
    longest = max((pair(key, value) for key, value in wanted), key=len)
    likely = sorted({*state.ids.holding(longest), *state.details})  # details hold the parameters that ids do not
    members = (task for task in likely if state.membership[task])
    in_stage = (task for task in members if not bracket or state.stage_of[task].spec.name == stage)
    return [task for task in in_stage if wanted <= state.params(task).items()]
