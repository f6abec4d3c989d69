"""How large, and how long, a job to ask a batch scheduler for."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..protocol.backend import JobRequest
from ..protocol.plan import Stage
from ..protocol.resources import Capacity, Resources
from .cluster import JOBS, LONGEST_ALLOCATION, ClusterTopology

USUAL_ALLOCATION = 4 * 3600.0
START_AND_STOP = 60.0  # added to the `time` of a task that has a job to itself
TASKS_PER_ALLOCATION = 2  # that a pool's job has time for at least
TIME_MARGIN = 1.1
AGENT_MB = 128
LONGEST_STANDBY = 86400.0


class Demand(NamedTuple):
    """Tasks of one size that have yet to start."""

    size: Resources
    tasks: int


def request_for(cluster: ClusterTopology, stage: Stage, demand: Demand, to_come: Iterable[Demand] = ()) -> JobRequest:
    """The job to ask for while these tasks wait. A pool's node also fits the work that will follow."""
    size, site, groups = demand.size, cluster.site, cluster.groups(stage, demand.size)
    whole_node = groups[0].capacity if groups else Capacity(size.cpus, size.mem or 0, size.gpus)
    node = whole_node._replace(cpus=min(whole_node.cpus, site.cpus or whole_node.cpus))
    once = cluster.mode(stage, size).name == JOBS
    work = [Demand(size, 1)] if once else [demand, *(each for each in to_come if node.holds(each.size))]
    capacity = _capacity_for(work, node, whole_node)
    is_array = once and cluster.max_array > 0
    return JobRequest(
        cluster.pool(stage, size),
        capacity,
        cluster.time_in_options(stage) or _time_for(cluster, stage, work, once),
        cluster.options(stage),
        size.gpu_type,
        size.host,
        nodes=size.nodes if once else _width_for(cluster, stage, demand, capacity),
        once=once,
        jobs=min(demand.tasks, cluster.max_array) if is_array else 1,
        is_array=is_array,
        preemptible=any(group.preemptible for group in groups),
    )


def standby_request(cluster: ClusterTopology, stage: Stage) -> JobRequest:
    """For a job that only holds a coordinator, with that stage's options."""
    seconds = min(cluster.longest(stage, stage.resources), LONGEST_STANDBY)
    return JobRequest("", Capacity(1, 0, 0), seconds, cluster.options(stage))


def share_of_node(cluster: ClusterTopology, stage: Stage, size: Resources) -> float:
    groups = cluster.groups(stage, size)
    return 1 / groups[0].capacity.slots(size) if groups else 1


def _capacity_for(work: list[Demand], node: Capacity, whole_node: Capacity) -> Capacity:
    """Enough for as many of any one size as wait and fit. Memory is left to the site unless some task names it."""
    cpus = mem = gpus = 0
    names_memory = any(each.size.mem for each in work)
    for size, waiting in work:
        slots = max(1, min(node.slots(size), waiting))
        cpus, gpus = max(cpus, slots * size.cpus), max(gpus, slots * size.gpus)
        if names_memory:
            mem = max(mem, slots * (size.mem or node.mem * size.cpus // whole_node.cpus) + AGENT_MB)
    return Capacity(cpus, min(mem, node.mem), gpus)


def _time_for(cluster: ClusterTopology, stage: Stage, work: list[Demand], once: bool) -> float:
    size = work[0].size
    longest, times = cluster.longest(stage, size), [each.size.time or 0 for each in work]
    if once and size.time:
        return min(size.time + START_AND_STOP, longest)
    if chosen := cluster.chosen_time(stage):
        return chosen
    if all(times):
        return min(max(USUAL_ALLOCATION, TASKS_PER_ALLOCATION * max(times)), longest)
    return min(max(LONGEST_ALLOCATION, (size.time or 0) * TIME_MARGIN), longest)


def _width_for(cluster: ClusterTopology, stage: Stage, demand: Demand, capacity: Capacity) -> int:
    """The nodes of one pool job."""
    site, size = cluster.site, demand.size
    widest = min(site.nodes_per_job, len(cluster.eligible(stage, size)) or 1, site.nodes or site.nodes_per_job)
    wanted = math.ceil(demand.tasks / max(1, capacity.slots(size))) * size.nodes
    return max(size.nodes, min(widest, wanted))
