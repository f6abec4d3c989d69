"""What follows a run from outside its journal: the saved summary and metrics, and the site's memory of bad nodes."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable

from ..base.clock import Clock
from ..base.io import records
from ..core.engine import Engine
from ..core.events import AvoidNode
from ..core.scheduling import budget
from ..core.views.gpus import live_gpus
from ..core.views.leaders import Leaderboard
from ..core.views.summary import summarise
from ..core.views.time_left import run_ends_at
from ..protocol.causes import NodeState
from ..protocol.facts import Position
from ..protocol.messages import VERSION, LiveMetrics
from ..protocol.summary import Leaders, RowProgress, StageSummary, Summary, has_stalled
from ..rundir.folder import RunFolder
from ..store import attempt_files
from ..store.node_memory import NodeMemory
from .pacing import Throttle

SUMMARY_EVERY, SUMMARY_AFTER_NEWS, STALEST_SUMMARY = 1.0, 0.2, 3.0
SUMMARY_SHARE = 0.02  # of the coordinator's time
WINDOW_SECONDS, LEAST_SAMPLES = 600.0, 20


class SummaryFile:
    """Keeps `summary.json` fresh, and rewrites it only when it has changed."""

    def __init__(
        self,
        folder: RunFolder,
        engine: Engine,
        clock: Clock,
        before_writing: Callable[[], None],
        other_waits: Callable[[], list[str]],
    ) -> None:
        self._folder, self._engine, self._clock, self._before_writing = folder, engine, clock, before_writing
        self._other_waits = other_waits  # than those that the engine knows of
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
        summary = summarise(engine.state, is_live).with_rejects_in(self._folder.rejects)
        summary.lease, summary.position = engine.state.lease, list(position)
        summary.unconfirmed, summary.protocol = engine.may_have_left_something, VERSION
        if is_live:
            summary.waiting_for, summary.stage_waits = engine.waiting_for() + self._other_waits(), engine.stage_waits()
            self._ranking.run(self._rank)
            summary.leaders, summary.gpus = self._leaders, live_gpus(engine.state)
            summary.ends_at = run_ends_at(engine.state)
            summary.budget = budget.describe(engine.state, self._clock.time())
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
        live = [each.live for each in state.assigned.values() if each.live]
        if live and live != self._last:
            self._before_writing()
            attempt_files.save_live_metrics(self._folder, live)
            self._last = live


class BadNodes:
    """Carries the nodes that were quarantined from one run on a site to the next. An ad-hoc run takes no part."""

    def __init__(self, engine: Engine, memory_key: str | None) -> None:
        self._engine, self._state = engine, engine.state
        self._memory = NodeMemory(memory_key) if memory_key and not self._state.plan.is_ad_hoc else None
        self._saved: set[str] = set()

    def recall(self) -> list[AvoidNode]:
        entries = self._memory.recall().values() if self._memory else []
        known = self._engine.topology.node_names
        return [AvoidNode(entry.node, entry.why, is_recalled=True) for entry in entries if entry.node in known]

    def save(self) -> None:
        stats = self._state.node_history
        # A check that every node fails is more likely wrong than all of them.
        if self._memory is None or self._state.plan.drill or len(stats.nodes) <= len(stats.out_of_service):
            return
        for node in stats.in_state(NodeState.QUARANTINED):
            if node.is_to_be_remembered and node.name not in self._saved:
                self._saved.add(node.name)
                with contextlib.suppress(OSError):
                    self._memory.remember(node.name, node.why)


class RowRates:
    """Over the last ten minutes or so. A rate changes only when rows are done, so an idle summary stays as it is."""

    def __init__(self) -> None:
        self._samples: dict[str, deque[tuple[float, int]]] = {}

    def add_to(self, stages: list[StageSummary], now: float) -> None:
        for stage in stages:
            if stage.rows and (stage.counts.running or stage.name in self._samples):
                self._measure(stage.rows, self._samples.setdefault(stage.name, deque()), now)

    def _measure(self, rows: RowProgress, samples: deque[tuple[float, int]], now: float) -> None:
        if samples and rows.done < samples[0][1]:  # attempts were lost, and their rows with them
            samples.clear()
        if not samples or samples[-1][1] != rows.done:
            samples.append((now, rows.done))
        while len(samples) > LEAST_SAMPLES and samples[-1][0] - samples[0][0] > WINDOW_SECONDS:
            samples.popleft()
        seconds, gained = samples[-1][0] - samples[0][0], samples[-1][1] - samples[0][1]
        if seconds > 0 and gained > 0:
            rows.per_second = float(f"{gained / seconds:.3g}")
            if rows.total is not None and not has_stalled(now - samples[-1][0], seconds / (len(samples) - 1)):
                rows.seconds_left = round((rows.total - rows.done) / rows.per_second)
