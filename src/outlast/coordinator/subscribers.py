"""What follows a run from outside its journal: the saved summary and metrics, and the site's memory of bad nodes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from ..base import records
from ..base.clock import Clock
from ..core.engine import Engine
from ..core.events import AvoidNode
from ..core.leaders import Leaderboard
from ..core.summary import summarise
from ..protocol.causes import NodeState
from ..protocol.facts import Position
from ..protocol.folder import RunFolder
from ..protocol.messages import EDITION, LiveMetrics
from ..protocol.summary import Leaders, Summary
from ..store import live_metrics
from ..store.node_memory import NodeMemory
from .pacing import Throttle
from .row_rates import RowRates

SUMMARY_EVERY, SUMMARY_AFTER_NEWS, STALEST_SUMMARY = 1.0, 0.2, 3.0
SUMMARY_SHARE = 0.02  # of the coordinator's time


class SummaryFile:
    """Keeps `summary.json` fresh, and rewrites it only when it has changed."""

    def __init__(self, folder: RunFolder, engine: Engine, clock: Clock, before_writing: Callable[[], None]) -> None:
        self._folder, self._engine, self._clock, self._before_writing = folder, engine, clock, before_writing
        self._due = self._earliest = 0.0
        self._row_rates = RowRates()
        self._last: Summary | None = None
        self._ranking = Throttle(clock, 0, SUMMARY_SHARE)
        self._leaderboard = Leaderboard(engine.state)
        self._leaders: Leaders | None = None

    def _rank(self) -> None:
        self._leaders = self._leaderboard.look()

    def expect_change(self, is_awaited: bool) -> None:
        soon = self._clock.monotonic() + SUMMARY_AFTER_NEWS
        self._due = min(self._due, soon if is_awaited else max(self._earliest, soon))

    def refresh(self, position: Position) -> None:
        began = self._clock.monotonic()
        if began >= self._due:
            cpu_before = time.thread_time()  # a slow folder is no reason to tell less often
            self.write(position, is_live=True)
            self._earliest = began + min((time.thread_time() - cpu_before) / SUMMARY_SHARE, STALEST_SUMMARY)
            self._due = began + max(SUMMARY_EVERY, (self._clock.monotonic() - began) / SUMMARY_SHARE)

    def write(self, position: Position, is_live: bool) -> None:
        engine = self._engine
        summary = summarise(engine.state, is_live).with_rejects_in(self._folder)
        summary.lease, summary.position = engine.state.lease, list(position)
        summary.unconfirmed, summary.edition = engine.may_have_left_something, EDITION
        if is_live:
            summary.waiting_for, summary.stage_waits = engine.waiting_for(), engine.stage_waits()
            self._ranking.run(self._rank)
            summary.leaders = self._leaders
            self._row_rates.add_to(summary.stages, self._clock.monotonic())
        if summary != self._last:
            if not engine.state.ending:
                self._before_writing()
            records.replace_file(self._folder.summary, records.encode(summary.to_json()))
            self._last = summary


class LiveMetricsFile:
    """Keeps the metrics of running attempts where commands can read them. They change too often for the journal."""

    def __init__(self, folder: RunFolder, engine: Engine, clock: Clock, before_writing: Callable[[], None]) -> None:
        self._folder, self._state, self._before_writing = folder, engine.state, before_writing
        self._saving = Throttle(clock, SUMMARY_EVERY / 2, SUMMARY_SHARE)
        self._last: list[LiveMetrics] = []

    def refresh(self) -> None:
        self._saving.run(self._save)

    def _save(self) -> None:
        state = self._state
        live = [
            LiveMetrics(task, state.attempts[task], each.live) for task, each in state.assigned.items() if each.live
        ]
        if live and live != self._last:
            self._before_writing()
            live_metrics.save(self._folder, live)
            self._last = live


class BadNodes:
    """Carries the nodes that were set aside from one run on a site to the next. An errand takes no part."""

    def __init__(self, engine: Engine, memory_key: str | None) -> None:
        self._engine, self._state = engine, engine.state
        self._memory = NodeMemory(memory_key) if memory_key and not self._state.plan.is_errand else None
        self._saved: set[str] = set()

    def recall(self) -> list[AvoidNode]:
        entries = self._memory.recall().values() if self._memory else []
        known = self._engine.topology.node_names
        return [AvoidNode(entry.node, entry.why, is_recalled=True) for entry in entries if entry.node in known]

    def save(self) -> None:
        stats = self._state.node_stats
        # A check that every node fails is more likely wrong than all of them.
        if self._memory is None or self._state.plan.drill or len(stats.nodes) <= len(stats.quarantined):
            return
        for node in stats.in_state(NodeState.SET_ASIDE):
            if node.is_to_be_remembered and node.name not in self._saved:
                self._saved.add(node.name)
                with contextlib.suppress(OSError):
                    self._memory.remember(node.name, node.why)
