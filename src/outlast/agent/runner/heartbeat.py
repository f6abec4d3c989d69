"""What each heartbeat tells of the attempts that are under way."""

from __future__ import annotations

from collections.abc import Iterable

from ...base.io.file_jobs import HUNG_AFTER
from ...protocol import messages
from ..attempts.attempt import Attempt

YOUNG = 60.0  # seconds. Up to this age, the wait for the next heartbeat would be much of what pruning saves


def has_news_for_a_pruner(attempts: Iterable[Attempt], now: float) -> bool:
    for attempt in (each for each in attempts if each.work.stage.spec.watched_metric and now - each.began < YOUNG):
        if attempt.rank == 0 and not attempt.has_ended:
            attempt.read_metrics()
            if attempt.reporter and attempt.reporter.has_new_points:
                return True
    return False


def heartbeat(node: str, attempts: Iterable[Attempt], now: float) -> messages.Heartbeat:
    beat = messages.Heartbeat(node)
    for attempt in attempts:
        if attempt.job and attempt.job.blocked_for(now) > HUNG_AFTER:
            beat.hung.append(messages.HungPath(attempt.work.task, attempt.job.path))
        if not attempt.has_ended:
            _add_gpus(beat, attempt, now)
        if attempt.rank == 0 and not attempt.has_ended:
            _add_metrics(beat, attempt, now)
    return beat


def _add_gpus(beat: messages.Heartbeat, attempt: Attempt, now: float) -> None:
    gpus = attempt.usage.gpus
    if gpus and any(each is not None for each in gpus.latest):
        idle = gpus.idle_stretches(now)
        utilisation, memory_mb = (None if each is None else round(each) for each in gpus.latest)
        idle_for = round(min(idle.values(), default=0))
        beat.gpus.append(messages.GpuUse(attempt.work.task, utilisation, memory_mb, len(idle), idle_for))


def _add_metrics(beat: messages.Heartbeat, attempt: Attempt, now: float) -> None:
    attempt.read_metrics()
    work, reporter, age = attempt.work, attempt.reporter, now - attempt.began
    if reporter and work.extras.shard and (rows := reporter.reader.total.get("rows")):
        beat.rows.append(messages.TaskRows(work.task, work.number, rows))
    if reporter and (news := reporter.news(age)):
        beat.metrics.append(messages.LiveMetrics(work.task, work.number, news, reporter.seconds_left(age)))
