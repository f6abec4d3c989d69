"""What can be asked of a site before anything runs on it."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ..backends import gateway_for
from ..backends.gateway import BatchGateway, Say
from ..base.text import some_of
from ..core.provision.batch.cluster import ClusterTopology
from ..core.provision.batch.packing import TaskGroup
from ..core.provision.batch.sizing import size_jobs, smallest_request
from ..core.provision.sites import topology_for
from ..protocol.backend import JobRequest, Rejected, TryLater, WouldTake
from ..protocol.plan import Site, Stage
from ..protocol.resources import Resources

SIZES_TRIED = 5  # of each stage

Sizes = list[tuple[Stage, Resources]]


class Explanation(NamedTuple):
    """How a stage would be run on a cluster. These fields are in `plan --json`."""

    mode: str
    why: str
    sbatch: str


class Fitting(NamedTuple):
    """What stands in the way of some tasks on a site."""

    errors: list[str]
    warnings: list[str]


class Target:
    """A site that has been surveyed: its gateway, with what the core makes of its nodes."""

    def __init__(self, site: Site) -> None:
        self.gateway = gateway_for(site)
        self.topology = topology_for(site, self.gateway.inventory())

    def explain(self, stage: Stage, size: Resources, count: int) -> Explanation | None:
        gateway, cluster = self.gateway, self.topology
        if not (isinstance(gateway, BatchGateway) and isinstance(cluster, ClusterTopology)):
            return None
        mode, request = cluster.mode(stage, size), size_jobs(cluster, stage, TaskGroup(size, count)).request
        if not request.once:  # how many of them is decided as the run goes
            request = request._replace(jobs=1, is_array=False)
        return Explanation(mode.name, mode.why, gateway.describe(request))

    def check(self, sizes: Sizes, say: Say) -> Fitting:
        """Before anything runs. A scheduler is asked first, since it may send a job where we would not have looked."""
        gateway, topology = self.gateway, self.topology
        asked = Fitting([], [])
        if isinstance(gateway, BatchGateway) and isinstance(topology, ClusterTopology):
            asked = _dry_runs(gateway, topology, sizes, say)
            asked.warnings.extend(dict.fromkeys(text for each in sizes for text in topology.warnings(*each)))
        misfits = {stage.name: why for stage, size in sizes if (why := topology.validate(stage, size))}
        return Fitting(list(misfits.values()), []) if misfits else asked


def _dry_runs(gateway: BatchGateway, cluster: ClusterTopology, sizes: Sizes, say: Say) -> Fitting:
    users_of: dict[JobRequest, Sizes] = {}  # equal jobs are tried once
    for stage, size in sizes:
        users_of.setdefault(_one_task(cluster, stage, size)._replace(pool=""), []).append((stage, size))
    refused: dict[Rejected, dict[str, None]] = {}
    unchecked: dict[str, None] = {}
    tried: Counter[str] = Counter()
    routes: dict[str, set[str]] = {}
    for request, users in users_of.items():
        names = dict.fromkeys(stage.name for stage, _ in users)
        tried.update(names.keys())
        if all(tried[name] > SIZES_TRIED for name in names):
            continue
        answer = _dry_run(gateway, cluster, request, *users[0], say)
        if isinstance(answer, Rejected):
            refused.setdefault(answer, {}).update(names)
        elif isinstance(answer, TryLater):
            unchecked |= names
        elif answer.partition:
            for name in names:
                routes.setdefault(name, set()).add(answer.partition)
    cluster.site.routes = {name: sorted(partitions) for name, partitions in routes.items()}
    down = f"{cluster.scheduler} cannot place a job for {{}} now; some of its nodes are down or drained."
    return Fitting(
        [cluster.refusal(some_of(list(names)), why) for why, names in refused.items()],
        [down.format(some_of(list(unchecked)))] if unchecked else [],
    )


def _one_task(cluster: ClusterTopology, stage: Stage, size: Resources) -> JobRequest:
    return size_jobs(cluster, stage, TaskGroup(size, 1)).request._replace(is_array=False)


def _dry_run(
    gateway: BatchGateway, cluster: ClusterTopology, request: JobRequest, stage: Stage, size: Resources, say: Say
) -> WouldTake | Rejected | TryLater:
    """Only the refusal of the smallest job counts. The run finds out for itself how much more it may have."""
    nodes, smallest = cluster.eligible(stage, size), smallest_request(cluster, stage, size)
    answer = gateway.dry_run(request, nodes, say)
    is_smallest = (smallest.capacity, smallest.seconds) == (request.capacity, request.seconds)
    if not isinstance(answer, Rejected) or answer.obstacle is None or is_smallest:
        return answer
    answer = gateway.dry_run(smallest, nodes, say)
    return WouldTake() if isinstance(answer, WouldTake) else answer  # so short a job may go where no other would
