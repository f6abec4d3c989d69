"""What can be asked of a site before anything runs on it."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ..backends import gateway_for
from ..base.errors import OutlastError
from ..base.text import some_of
from ..core.cluster import ClusterTopology
from ..core.sites import topology_for
from ..core.sizing import Demand, request_for
from ..protocol.backend import Rejected
from ..protocol.gateway import BatchGateway, Say
from ..protocol.plan import Site, Stage
from ..protocol.resources import Resources

SIZES_TRIED = 5  # of each stage


class Explanation(NamedTuple):
    """How a stage would be run on a cluster. These fields are in `plan --json`."""

    mode: str
    why: str
    sbatch: str


class Target:
    """A site that has been surveyed: its gateway, with what the core makes of its nodes."""

    def __init__(self, site: Site) -> None:
        self.gateway = gateway_for(site)
        self.topology = topology_for(site, self.gateway.inventory())

    def explain(self, stage: Stage, size: Resources, count: int) -> Explanation | None:
        gateway, cluster = self.gateway, self.topology
        if not (isinstance(gateway, BatchGateway) and isinstance(cluster, ClusterTopology)):
            return None
        mode = cluster.mode(stage, size)
        return Explanation(mode.name, mode.why, gateway.describe(request_for(cluster, stage, Demand(size, count))))

    def dry_run(self, sizes: list[tuple[Stage, Resources]], say: Say) -> None:
        """Raise OutlastError if the site would refuse a job for any of these, so that it does before anything runs."""
        if isinstance(self.gateway, BatchGateway) and isinstance(self.topology, ClusterTopology):
            _dry_run(self.gateway, self.topology, sizes, say)


def _dry_run(gateway: BatchGateway, cluster: ClusterTopology, sizes: list[tuple[Stage, Resources]], say: Say) -> None:
    users_of: dict[str, list[tuple[Stage, Resources]]] = {}  # equal jobs are tried once
    for stage, size in sizes:
        command = gateway.describe(request_for(cluster, stage, Demand(size, 1))._replace(is_array=False))
        users_of.setdefault(command, []).append((stage, size))
    refused: dict[Rejected, dict[str, None]] = {}
    unchecked: dict[str, None] = {}
    tried: Counter[str] = Counter()
    for users in users_of.values():
        names = dict.fromkeys(stage.name for stage, _ in users)
        tried.update(names.keys())
        if all(tried[name] > SIZES_TRIED for name in names):
            continue
        stage, size = users[0]
        answer = gateway.dry_run(request_for(cluster, stage, Demand(size, 1)), cluster.eligible(stage, size), say)
        if isinstance(answer, Rejected):
            refused.setdefault(answer, {}).update(names)
        elif answer is not None:
            unchecked |= names
    if refused:
        raise OutlastError(*(cluster.refusal(some_of(list(names)), why) for why, names in refused.items()))
    if unchecked:
        stages = some_of(list(unchecked))
        say(f"{cluster.scheduler} cannot place a job for {stages} now; some of its nodes are down or drained.")
