"""Moving accepted outputs to their final names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from ...base.io import records
from ...base.io.removal import discard
from ...base.io.retry import exists
from ...core import events
from ...core.events import Event
from ...core.state.run import RunState
from ...protocol import facts
from ...rundir.folder import RunFolder
from ...rundir.paths import attempt_name
from .rejects import source_of

PATIENCE = 1.5  # times as long as the site's filesystem may hide a file
LOOK_AGAIN_SECONDS = 0.25


class Publisher:
    """`look`, then have the journal synced, then `move`. Each is harmless to do twice.

    What was seen is in the journal before it is moved, so the next coordinator can tell an output that has been moved
    from one that it cannot see yet.
    """

    def __init__(
        self, folder: RunFolder, state: RunState, handle: Callable[[Event], None], cache_seconds: float
    ) -> None:
        self._folder, self._state, self._handle = folder, state, handle
        self._patience = cache_seconds * PATIENCE
        self._waits: dict[tuple[int, int], float] = {}  # since when, by task and attempt
        self._lost: set[int] = set()
        self._next_poll = 0.0

    def is_due(self, now: float) -> bool:
        outputs = self._state.unpublished.items()
        return any(now >= self._next_poll or (task, each.attempt) not in self._waits for task, each in outputs)

    def look(self) -> None:
        state, found = self._state, {}
        for task in state.unpublished.keys() - state.outputs_seen.keys():
            if self._is_whole(task, source := self._source(task)) and self._has_its_rejects(task):
                found[task] = records.changed_at(source)
        if found:
            self._handle(events.Record(facts.OutputsSeen(list(map(facts.SeenOutput._make, found.items())))))

    def move(self, now: float) -> None:
        state = self._state
        if moved := [task for task in state.unpublished if task in state.outputs_seen and self._move(task)]:
            self._handle(events.Record(facts.OutputsPublished(moved)))
        left = [(task, output.attempt) for task, output in state.unpublished.items()]
        self._waits, self._next_poll = {each: self._waits.get(each, now) for each in left}, now + LOOK_AGAIN_SECONDS
        for (task, _), since in self._waits.items():
            if now - since > self._patience:
                self._handle(events.OutputLost(task, task in self._lost))
                self._lost.add(task)

    def _source(self, task: int) -> str:
        output = self._state.unpublished[task]
        return self._folder.agent(output.agent).output(attempt_name(task, output.attempt))

    def _is_whole(self, task: int, path: str) -> bool:
        if not exists(path, follows_links=False):
            with contextlib.suppress(FileNotFoundError):
                os.listdir(os.path.dirname(path))  # which makes a network filesystem look again
        return exists(path, follows_links=False) and records.bytes_in(path) >= self._state.output_bytes[task]

    def _has_its_rejects(self, task: int) -> bool:
        rejects = self._state.stage_of[task].rejects.get(task)
        return rejects is None or records.bytes_in(source_of(self._folder, task, rejects)) >= rejects.size

    def _move(self, task: int) -> bool:
        source, target = self._source(task), self._folder.output(self._state.unpublished[task].name)
        if not exists(source, follows_links=False):
            return self._is_whole(task, target) and records.changed_at(target) == self._state.outputs_seen[task]
        records.make_folders(os.path.dirname(target))
        if os.path.lexists(target) and (os.path.isdir(target) or os.path.isdir(source)):
            discard(target, self._folder.cache)
        if not os.path.islink(source):
            os.chmod(source, os.stat(source).st_mode & 0o755)
        os.replace(source, target)
        return True
