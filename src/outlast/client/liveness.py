"""Where a run stands, as seen from any host and without write access."""

from __future__ import annotations

import dataclasses
import os
import time
from typing import TYPE_CHECKING, NamedTuple

from ..base.io import records
from ..base.process import procs
from ..protocol.summary import EXIT_NOT_FINISHED, RunStatus, Summary
from ..rundir import lease
from ..rundir.folder import RunFolder
from ..rundir.lease import LeaseState

if TYPE_CHECKING:
    from ..core.state.run import RunState

_FRESH = 3 * lease.BEAT_SECONDS  # the age up to which a heartbeat shows life
_WATCH_EVERY = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE, _BACKOFF = 0.25, 30.0, 1.5  # between replays of the journal
_LAST_DEPARTED = 3  # how many of the agents that left last may still have a guardian


class _Rebuilt(NamedTuple):
    """A summary made from the journal, and how long it may serve."""

    lease: tuple[int, LeaseState]
    summary: Summary
    pause: float
    until: float


class Liveness:
    """Reads the saved summary while the lease vouches for it, and otherwise replays the journal."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._watcher = lease.Watcher(folder.leases)
        self._rebuilt: _Rebuilt | None = None
        self._saved: tuple[bytes, Summary] | None = None

    @property
    def lease(self) -> int:
        return self._watcher.number

    def lease_state(self) -> LeaseState:
        """A heartbeat from another host that looks old may be a clock's fault, so it is watched for a moment."""
        watcher = self._watcher
        state = watcher.look()
        if watcher.number <= self._folder.inherited:  # its owner works in the folder that this one was copied from
            return LeaseState.ENDED
        while watcher.changes == 1 and state is LeaseState.LIVE and watcher.content:
            if abs(time.time() - watcher.content.at) < _FRESH or procs.is_alive(watcher.content.owner):
                break
            if watcher.quiet_for > _FRESH:
                return LeaseState.VACANT
            time.sleep(_WATCH_EVERY)
            state = watcher.look()
        return state

    def excuse(self) -> None:
        """The folder fails, so the coordinator's silence means nothing."""
        self._watcher.excuse()

    def with_trouble(self, live: Summary) -> Summary:
        """A coordinator that cannot write its summary can often still say so in its lease."""
        content = self._watcher.content
        if content and content.state is LeaseState.LIVE and content.message:
            return dataclasses.replace(live, waiting_for=[content.message])
        return live

    def summary(self, state: LeaseState | None = None) -> Summary:
        state = state or self.lease_state()
        saved = self.saved_summary()
        if saved and saved.lease == self.lease:
            if state is LeaseState.LIVE:  # it has not ended until the lease says so
                return self.with_trouble(
                    dataclasses.replace(saved, state=RunStatus.RUNNING, exit_code=EXIT_NOT_FINISHED)
                )
            if state is LeaseState.ENDED and not saved.is_live and self._covers_the_journal(saved):
                return saved
        last = self._rebuilt if self._rebuilt and self._rebuilt.lease == (self.lease, state) else None
        if last and time.monotonic() <= last.until:
            return last.summary
        key, summary = (self.lease, state), self._rebuild(state)
        pause = min(last.pause * _BACKOFF, _LONGEST_PAUSE) if last else _FIRST_PAUSE
        self._rebuilt = _Rebuilt(key, summary, pause, time.monotonic() + pause)
        return summary

    def saved_summary(self) -> Summary | None:
        """The same object for as long as the file says the same."""
        try:
            line = records.read_file(self._folder.summary).partition(b"\n")[0]
            if self._saved is None or self._saved[0] != line:
                self._saved = line, Summary.from_json(records.decode(line))
        except (OSError, ValueError):
            return None
        return self._saved[1]

    def _covers_the_journal(self, summary: Summary) -> bool:
        """Whether the journal ends exactly where this summary says."""
        segment, size = summary.position
        path = self._folder.segment(segment)
        return os.path.exists(path) and os.path.getsize(path) == size

    def _rebuild(self, state: LeaseState) -> Summary:
        from ..core.views.summary import summarise
        from ..store.replay import replay

        run_state = replay(self._folder)
        is_live = state is LeaseState.LIVE or (state is LeaseState.VACANT and self._will_be_taken_over(run_state))
        summary = summarise(run_state, is_live).with_rejects_in(self._folder.rejects)
        content = self._watcher.content
        last_word = content.message if content and content.state is LeaseState.ENDED else ""
        if state is LeaseState.VACANT and is_live:
            summary.waiting_for = ["one of its nodes to take over from a coordinator that is gone"]
            summary.stage_waits = {}
        elif state is LeaseState.VACANT and not run_state.ending:
            summary.problems.append("Its coordinator is gone, and nothing is left to take over. Run again to resume.")
        elif state is LeaseState.ENDED and last_word and not (run_state.ending and run_state.ending.message):
            summary.problems.append(last_word)
            summary.state = RunStatus.STOPPED
            summary.exit_code = summary.exit_code_of_selection = EXIT_NOT_FINISHED
        return summary

    def _will_be_taken_over(self, state: RunState) -> bool:
        from ..backends import gateway_for
        from ..backends.gateway import Remains

        awaits_agents = any(agent.up_at is None for agent in state.agents.values())
        remains = Remains(list(state.agents), list(state.departed)[-_LAST_DEPARTED:], awaits_agents, state.clusters)
        if gateway_for(state.plan.site).has_successors(self._folder, remains):
            return True
        return self._watcher.look() is LeaseState.LIVE and self._watcher.quiet_for < _FRESH  # it just has been
