"""How long a job to ask a batch scheduler for.

A job asks for ample time, since cutting a healthy task short is worse than waiting. The least that would do follows
what the stage's tasks have taken. Only a backfill job says so, because Slurm's backfill often grants
exactly that least time, even on an idle cluster.
"""

from __future__ import annotations

from typing import NamedTuple

from ....protocol.plan import Stage
from ....protocol.resources import Resources
from . import tuning
from .cluster import ClusterTopology
from .limits import whole_minutes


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
        gap = cluster.time_to_maintenance(stage, size, experience.now) * tuning.BEFORE_MAINTENANCE
        if needed <= gap < seconds:
            seconds = max(gap // tuning.MINUTE * tuning.MINUTE, needed)
    is_flexible = limits.takes_least_time and whole_minutes(needed) < whole_minutes(seconds)
    return Duration(seconds, whole_minutes(needed) if is_flexible else None, longest)


def shortest_for(cluster: ClusterTopology, stage: Stage, size: Resources, once: bool) -> float:
    """The shortest job that is of any use to such a task. Only the refusal of that is the user's problem."""
    if chosen := _chosen(cluster, stage, size, once):
        return chosen
    if stage.checkpoint:
        worth_it = tuning.GRACES_AT_LEAST * stage.checkpoint["grace"]
        return min(size.time or worth_it, worth_it, cluster.longest(stage, size))
    return size.time or tuning.MINUTE


def _chosen(cluster: ClusterTopology, stage: Stage, size: Resources, once: bool) -> float | None:
    """The time that the user has set, if any. A task with a job to itself puts its own `time` before the site's."""
    return cluster.time_in_options(stage) if once and size.time else cluster.chosen_time(stage)


def _ample(sizes: list[Resources], once: bool) -> float:
    times = [size.time or 0 for size in sizes]
    if once and times[0]:
        return times[0] + tuning.START_AND_STOP
    if all(times):
        return max(tuning.USUAL_WALLTIME, tuning.TASKS_PER_ALLOCATION * max(times))
    return max(tuning.LONGEST_WALLTIME, times[0] * tuning.TIME_MARGIN)


def _needed(stage: Stage, size: Resources, experience: Experience) -> float:
    if size.time and not stage.checkpoint:
        return size.time + tuning.START_AND_STOP
    needed = max(tuning.LEAST_WHILE_UNKNOWN, tuning.OVER_A_SUCCESS * experience.longest_success + tuning.START_AND_STOP)
    if experience.longest_cut > experience.longest_success:
        needed = max(needed, tuning.OVER_A_CUT * experience.longest_cut)
    if stage.checkpoint:
        needed = max(needed, tuning.GRACES_WORTH_A_JOB * stage.checkpoint["grace"])
    return min(needed, size.time + tuning.START_AND_STOP) if size.time else needed
