"""How long a job to ask a batch scheduler for.

A job asks for ample time, since cutting a healthy task short is worse than waiting. The least that would do follows
what the stage's tasks have taken. Only a spare job says so (see `ladder`), because Slurm's backfill often grants
exactly that least time, even on an idle cluster.
"""

from __future__ import annotations

from typing import NamedTuple

from ....protocol.plan import Stage
from ....protocol.resources import Resources
from .cluster import LONGEST_ALLOCATION, ClusterTopology
from .limits import MINUTE, whole_minutes

USUAL_ALLOCATION = 4 * 3600.0
START_AND_STOP = 60.0  # added to a task's `time`
TASKS_PER_ALLOCATION = 2  # that a pool's job has time for at least
TIME_MARGIN = 1.1
LEAST_WHILE_UNKNOWN = 120.0
OVER_A_SUCCESS = 2  # times the stage's longest
OVER_A_CUT = 10  # times as long as an attempt had run when its job ended, so that few are cut
GRACES_WORTH_A_JOB, GRACES_AT_LEAST = 10, 3  # for a task with a checkpoint
BEFORE_MAINTENANCE = 0.9  # of the time until then, which leaves the rest for queueing


class Experience(NamedTuple):
    """What a run knows beyond its recipe. Before it has begun, that is nothing."""

    longest_success: float = 0
    longest_cut: float = 0
    now: float | None = None


class Duration(NamedTuple):
    """A job's time, in seconds."""

    seconds: float
    least: float | None  # if less would do
    longest: float  # that the site is thought to allow


def duration_for(
    cluster: ClusterTopology, stage: Stage, sizes: list[Resources], once: bool, experience: Experience
) -> Duration:
    """For a job that is asked for the first of these sizes of task, and may run the others too."""
    size, limits = sizes[0], cluster.limits
    if chosen := _chosen(cluster, stage, size, once):
        return Duration(chosen, None, chosen)
    kind, shortest = cluster.kind(stage, size), shortest_for(cluster, stage, size, once)
    longest = min(cluster.longest(stage, size), limits.longest(kind))
    wanted = min(_ample(sizes, once), cluster.longest(stage, size))
    needed = min(_needed(stage, size, experience), wanted)
    seconds = max(limits.seconds_for(kind, wanted, needed), shortest)
    if experience.now is not None:
        gap = cluster.time_to_maintenance(stage, size, experience.now) * BEFORE_MAINTENANCE
        if needed <= gap < seconds:
            seconds = max(gap // MINUTE * MINUTE, needed)
    is_flexible = limits.takes_least_time and whole_minutes(needed) < whole_minutes(seconds)
    return Duration(seconds, whole_minutes(needed) if is_flexible else None, longest)


def shortest_for(cluster: ClusterTopology, stage: Stage, size: Resources, once: bool) -> float:
    """The shortest job that is of any use to such a task. Only the refusal of that is the user's problem."""
    if chosen := _chosen(cluster, stage, size, once):
        return chosen
    if stage.checkpoint:
        worth_it = GRACES_AT_LEAST * stage.checkpoint["grace"]
        return min(size.time or worth_it, worth_it, cluster.longest(stage, size))
    return size.time or MINUTE


def _chosen(cluster: ClusterTopology, stage: Stage, size: Resources, once: bool) -> float | None:
    """The time that the user has set, if any. A task with a job to itself puts its own `time` before the site's."""
    return cluster.time_in_options(stage) if once and size.time else cluster.chosen_time(stage)


def _ample(sizes: list[Resources], once: bool) -> float:
    times = [size.time or 0 for size in sizes]
    if once and times[0]:
        return times[0] + START_AND_STOP
    if all(times):
        return max(USUAL_ALLOCATION, TASKS_PER_ALLOCATION * max(times))
    return max(LONGEST_ALLOCATION, times[0] * TIME_MARGIN)


def _needed(stage: Stage, size: Resources, experience: Experience) -> float:
    if size.time and not stage.checkpoint:
        return size.time + START_AND_STOP
    needed = max(LEAST_WHILE_UNKNOWN, OVER_A_SUCCESS * experience.longest_success + START_AND_STOP)
    if experience.longest_cut > experience.longest_success:
        needed = max(needed, OVER_A_CUT * experience.longest_cut)
    if stage.checkpoint:
        needed = max(needed, GRACES_WORTH_A_JOB * stage.checkpoint["grace"])
    return min(needed, size.time + START_AND_STOP) if size.time else needed
