"""How large a job to ask a batch scheduler for."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from ....protocol.backend import JobRequest
from ....protocol.body import Script
from ....protocol.plan import MAX_TASKS, Stage
from ....protocol.resources import Capacity, Resources
from . import tuning
from .cluster import JOBS, ClusterTopology, NodeGroup
from .packing import TaskGroup, capacity_for, first_tasks, jobs_filled_alike
from .walltime import Experience, duration_for, shortest_for

NO_EXPERIENCE = Experience()


class Sized(NamedTuple):
    """A request for as many equal jobs as the tasks fill, with what the planner must know of them."""

    request: JobRequest
    slots: int  # as in `JobOrdered`
    share: float  # of a node, that each of its agents counts as
    longest: float  # the time that the site is thought to allow
    least: float | None  # the time that would do, if that is less
    is_part: bool  # the tasks could fill a larger job


class _Room(NamedTuple):
    """What one job holds."""

    capacity: Capacity  # on each node
    nodes: int

    def slots(self, size: Resources) -> int:
        return max(1, self.capacity.slots(size)) * (self.nodes // size.nodes)


def size_jobs(
    cluster: ClusterTopology,
    stage: Stage,
    demand: TaskGroup,
    to_come: Iterable[TaskGroup] = (),
    experience: Experience = NO_EXPERIENCE,
    most_slots: int | None = None,
) -> Sized:
    """The jobs to ask for while these tasks wait. Unless it must be smaller, each also fits the pool's other work."""
    size, group = demand.size, cluster.usual_group(stage, demand.size)
    once, node = cluster.mode(stage, size).name == JOBS, _usable(cluster, group)
    kind = cluster.kind(stage, size)
    work = [TaskGroup(size, 1)] if once else [demand, *(each for each in to_come if node.holds(each.size))]
    ready = first_tasks(work, MAX_TASKS)
    room = _room_for(cluster, stage, work, once)
    slots = full = _nominal_slots(cluster, stage, size, room)
    caps = [cap for cap in (most_slots, cluster.limits.most_slots(kind)) if cap is not None]
    if len(ready) > 1 and (most := cluster.limits.most_slots_in(kind.pool)) is not None:
        caps.append(max(most, demand.tasks))  # or each size would meet the same refusal anew
    if is_part := bool(caps) and min(caps) < full:
        work = first_tasks(ready, max(1, min(caps)))
        room = _room_for(cluster, stage, work, once, is_bare=min(caps) == 0)
        slots = min(*caps, _nominal_slots(cluster, stage, size, room))
    time = duration_for(cluster, stage, [each.size for each in work], once, experience)
    count = (
        demand.tasks if once else max(1, min(demand.tasks // room.slots(size), jobs_filled_alike(ready, room.capacity)))
    )
    is_array = (
        cluster.limits.max_array > 0 and stage.body.may_be_in_an_array and (once or (count > 1 and room.nodes == 1))
    )
    request = JobRequest(
        kind.pool,
        room.capacity,
        time.seconds,
        cluster.options(stage),
        size.gpu_type,
        size.host,
        nodes=room.nodes,
        once=once,
        jobs=min(count, cluster.limits.max_array) if is_array else 1,
        is_array=is_array,
        preemptible=any(each.preemptible for each in cluster.groups(stage, size)),
        names_memory=group.counts_memory,
        is_verbatim=stage.body.has_own_job,
        may_be_requeued=stage.body.may_be_requeued,
    )
    is_whole_node = group.is_exclusive or not (once or is_part)
    used = 1 if once else max(1, room.capacity.slots(size))
    share = 1 if is_whole_node else min(1, used / max(1, (group.capacity if once else node).slots(size)))
    return Sized(request, slots, share, time.longest, None if stage.body.has_own_job else time.least, is_part)


def part_of_a_node(cluster: ClusterTopology, stage: Stage, size: Resources, job: Capacity) -> float:
    """How much of a node's worth a job is to these tasks."""
    group = cluster.usual_group(stage, size)
    node = _usable(cluster, group)
    return 1 if group.is_exclusive else min(1, max(job.cpus / node.cpus, job.slots(size) / max(1, node.slots(size))))


def smallest_request(cluster: ClusterTopology, stage: Stage, size: Resources) -> JobRequest:
    """The least that holds one such task."""
    request = size_jobs(cluster, stage, TaskGroup(size, 1), most_slots=0).request
    return request._replace(seconds=shortest_for(cluster, stage, size, request.once))


def standby_request(cluster: ClusterTopology, stage: Stage, like_a_task: bool) -> JobRequest:
    """For a job that only holds a coordinator, with that stage's options. Some sites take none without a GPU."""
    stage = dataclasses.replace(stage, body=Script())
    size = stage.resources._replace(nodes=1, time=None, host=None) if like_a_task else Resources()
    request = size_jobs(cluster, stage, TaskGroup(size, 1), most_slots=0).request
    known_to_work = cluster.limits.known_to_work(cluster.kind(stage, stage.resources)) or tuning.LONGEST_STANDBY
    return request._replace(
        pool="", seconds=min(request.seconds, known_to_work, tuning.LONGEST_STANDBY), once=False, is_array=False
    )


def _usable(cluster: ClusterTopology, group: NodeGroup) -> Capacity:
    node = group.capacity
    return node._replace(cpus=min(node.cpus, cluster.site.cpus or node.cpus))


def _nominal_slots(cluster: ClusterTopology, stage: Stage, size: Resources, room: _Room) -> int:
    """0 for one task with no room to spare, 1 for one task, and else at least 2, since a smaller job could be had."""
    alone = [TaskGroup(size, 1)]
    if room == _room_for(cluster, stage, alone, once=True, is_bare=True):
        return 0
    return 1 if room == _room_for(cluster, stage, alone, once=True) else max(2, room.slots(size))


def _room_for(
    cluster: ClusterTopology, stage: Stage, work: list[TaskGroup], once: bool, is_bare: bool = False
) -> _Room:
    size, options = work[0].size, cluster.size_options(stage)
    group = cluster.usual_group(stage, size)
    capacity = options.applied_to(capacity_for(work, _usable(cluster, group), group, options.sets_memory))
    if capacity.mem and not (is_bare or options.sets_memory):
        capacity = capacity._replace(mem=max(capacity.mem, min(capacity.mem + tuning.AGENT_MB, group.capacity.mem)))
    return _Room(capacity, size.nodes if once else _width_for(cluster, stage, work[0], capacity))


def _width_for(cluster: ClusterTopology, stage: Stage, demand: TaskGroup, capacity: Capacity) -> int:
    """The nodes of one pool job."""
    site, size = cluster.site, demand.size
    widest = min(site.nodes_per_job, len(cluster.eligible(stage, size)) or math.inf, site.nodes or math.inf)
    wanted = math.ceil(demand.tasks / max(1, capacity.slots(size))) * size.nodes
    return max(size.nodes, int(min(widest, wanted)))
