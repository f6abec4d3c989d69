"""Following a run: a live display on a terminal, and a few plain lines anywhere else."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ..base.text import duration, number, printable, shorten
from ..protocol.summary import Leaders, RecentFailure, Summary, has_stalled
from .plain import counts_text, gpu_table, headline, leader_name, situation, table, time_left

if TYPE_CHECKING:
    from rich.console import RenderableType

_MOST_FAILURE_LINES = 10
_MOST_BARS = 15
_TENTHS_BELOW = 10
_PACE_SAMPLES, _PACE_SECONDS, _LEAST_PACE_SECONDS = 50, 60.0, 0.5


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have gone, but the run goes on
        print(printable(text), file=sys.stderr, flush=True)


class Pace:
    """Tasks a second over the recent past, and the time left at that rate."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def describe(self, summary: Summary, now: float) -> str:
        counts = summary.counts
        left = counts.waiting + counts.running
        samples, done = self._samples, counts.succeeded + counts.failed + counts.pruned
        if not samples or samples[-1][1] != done:
            samples.append((now, done))
        while len(samples) > _PACE_SAMPLES and now - samples[0][0] > _PACE_SECONDS:
            samples.popleft()
        if by_steps := time_left(summary):
            return by_steps
        if done <= samples[0][1] or now - samples[0][0] < _LEAST_PACE_SECONDS:
            return ""
        quiet_for, usual_pause = now - samples[-1][0], (samples[-1][0] - samples[0][0]) / (len(samples) - 1)
        if left and has_stalled(quiet_for, usual_pause):
            return f"No task has ended for {duration(round(quiet_for))}"
        if summary.is_probing:
            return ""
        rate = (done - samples[0][1]) / (now - samples[0][0])
        text = _rate_text(rate)
        return f"{text}, about {duration(max(1, round(left / rate)))} left" if left else text


def _rate_text(per_second: float) -> str:
    """In the shortest unit of time in which at least one task ends."""
    if per_second >= 1:
        amount, unit = per_second, "s"
    elif per_second * 60 >= 1:
        amount, unit = per_second * 60, "min"
    else:
        amount, unit = per_second * 3600, "h"
    decimals = 1 if amount < _TENTHS_BELOW else 0
    return f"{amount:,.{decimals}f} tasks/{unit}"


def show(summaries: Iterable[Summary]) -> Summary:
    """Returns the last summary. Notes are shown as they come."""
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        return _show_live(summaries)
    return _show_plainly(summaries)


def _show_plainly(summaries: Iterable[Summary]) -> Summary:
    """For a log: the first failures, and a line of progress that comes less often as the run goes on."""
    pace, told, is_idle = Pace(), set[str](), False
    began = time.monotonic()
    due, failures = began + 2, set[tuple[str, int]]()
    for summary in summaries:
        _tell_new(summary.notes, told, say)
        if not summary.is_live:
            break
        for failure in summary.recent:
            if (failure.id, failure.attempt) not in failures and len(failures) < _MOST_FAILURE_LINES:
                failures.add((failure.id, failure.attempt))
                say(_failure_line(failure))
        now = time.monotonic()
        speed = pace.describe(summary, now)
        was_idle, is_idle = is_idle, is_idle or any(each.idle_gpus for each in summary.gpus)
        if now >= due or is_idle != was_idle:  # the first idle GPU is told of at once
            due = now + min(max(10, (now - began) / 2), 600)
            say(" ".join([headline(summary), *([speed + "."] if speed else []), *situation(summary)]))
            if summary.leaders:
                say(" ".join(map(str.strip, _leader_lines(summary.leaders)[:2])))
    return summary


def _tell_new(lines: list[str], told: set[str], tell: Callable[[str], None]) -> None:
    for line in lines:
        if line not in told:
            told.add(line)
            tell(line)


def _failure_line(failure: RecentFailure) -> str:
    where = f"{shorten(failure.id, 80)}, attempt {failure.attempt} on {failure.node}"
    return f"{where}: {failure.why}; {failure.next}"


def _show_live(summaries: Iterable[Summary]) -> Summary:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    pace, told, due = Pace(), set[str](), 0.0
    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        for summary in summaries:
            _tell_new(summary.notes, told, lambda note: live.console.print(Text(printable(note), "yellow")))
            if time.monotonic() >= due:
                due = time.monotonic() + 0.25
                live.update(_picture(summary, pace.describe(summary, time.monotonic())), refresh=True)
    return summary


def _picture(summary: Summary, speed: str) -> RenderableType:
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def line(text: str, style: str = "") -> Text:
        return Text(printable(text).replace("\n", " "), style, no_wrap=True, overflow="ellipsis")

    bars = Table.grid(padding=(0, 2))
    stages = summary.stages
    if len(stages) > _MOST_BARS:
        stages = sorted(stages, key=lambda each: not each.counts.running)[:_MOST_BARS]
    for stage in stages:
        counts, colour = stage.counts, "red" if stage.counts.failed else "green"
        done = counts.total - counts.waiting - counts.running
        bar = ProgressBar(counts.total or 1, done, width=24, complete_style=colour, finished_style=colour)
        bars.add_row(line(stage.name), bar, line(stage.remark or counts_text(counts)))
    notices = [line(text, "yellow") for text in situation(summary)]
    failures = [line(_failure_line(failure), "red") for failure in summary.recent]
    leaders = [line(text, "cyan") for text in _leader_lines(summary.leaders)] if summary.leaders else []
    pace = [line(speed, "dim")] if speed else []
    gpus = [line(text, "dim") for text in gpu_table(summary)]
    return Group(line(headline(summary), "bold"), bars, *pace, *gpus, *leaders, *notices, *failures)


def _leader_lines(leaders: Leaders) -> list[str]:
    rows = [
        [
            leader_name(task),
            " ".join(f"{key}={number(value)}" for key, value in task.metrics.items()),
            "(running)" if task.is_running else "",
        ]
        for task in leaders.tasks
    ]
    return [f"{'Lowest' if leaders.is_lowest else 'Highest'} {leaders.metric}:", *table(rows, "  ")]
