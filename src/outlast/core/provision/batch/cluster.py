"""What a batch cluster has, and so how each stage is run on it."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Collection
from typing import NamedTuple

from ....base.errors import did_you_mean
from ....base.text import duration, plural
from ....protocol.backend import Rejected
from ....protocol.inventory import BatchCluster, NodeKind, Offer, SizeOptions
from ....protocol.plan import Site, Stage
from ....protocol.resources import Capacity, Resources
from ...scheduling.topology import Topology, too_big
from . import tuning
from .limits import JobKind, Limits

POOL, JOBS = "pool", "jobs"
NO_TIME_LIMIT = 52 * tuning.LONGEST_WALLTIME
UNCOUNTED_MB = 1 << 30
GUESSED_NODE = Capacity(32, UNCOUNTED_MB, 4)  # where the scheduler does not say; its refusals then cut this down


class NodeGroup(NamedTuple):
    """Nodes that are alike. Only their GPUs of the type that a task wants are counted, if it names one."""

    nodes: frozenset[str]
    capacity: Capacity
    limit: float | None = None
    preemptible: bool = False
    is_exclusive: bool = False
    default_mem: int | None = None
    counts_memory: bool = True

    @property
    def is_memory_known(self) -> bool:
        return self.capacity.mem < UNCOUNTED_MB


class Mode(NamedTuple):
    """`POOL` or `JOBS`, and the reason for it."""

    name: str
    why: str


class ClusterTopology(Topology):
    """Answers from what the scheduler said of its nodes when the run began, and from its refusals since."""

    gangs_share_a_job = True

    def __init__(self, site: Site, cluster: BatchCluster) -> None:
        super().__init__(cluster.nodes)
        self.site = site
        self.scheduler = cluster.scheduler
        self.has_prolog = cluster.has_prolog
        self.limits = Limits(cluster.time_limits, cluster.max_array)
        self._gpu_counts: dict[str, int] = {}  # of the nodes that some stage has been offered
        self._maintenance, self._busy_nodes = cluster.maintenance, cluster.busy_nodes
        self._offer = functools.cache(cluster.offer)
        self._groups = functools.cache(self._find_groups)
        self._nodes_of = functools.cache(_nodes_of)

    def revise(self, site: Site) -> None:
        self.site = site

    def options(self, stage: Stage) -> tuple[str, ...]:
        return (*self.site.options, *stage.body.job_options, *self.site.stages.get(stage.name, {}).get("options", ()))

    def size_options(self, stage: Stage) -> SizeOptions:
        return self._offer_to(stage).size_options

    def kind(self, stage: Stage, size: Resources) -> JobKind:
        return JobKind(self.options(stage), self.pool(stage, size), size)

    def refusal(self, stages: str, answer: Rejected) -> str:
        return f"{self.scheduler} refused the job for {stages}: {answer.words}\n{answer.remedy}"

    def mode(self, stage: Stage, size: Resources) -> Mode:
        site = self.site
        chosen = site.stages.get(stage.name, {}).get("mode") or site.mode
        if stage.body.has_own_job:
            return Mode(JOBS, "a batch script gets the job that it asks for")
        if size.nodes > site.nodes_per_job or (size.nodes > 1 and chosen == JOBS):
            return Mode(JOBS, "a task on several nodes gets a job of its own")
        if chosen != "auto":
            return Mode(chosen, f"the site says `mode: {chosen}`")
        if site.nodes_per_job > 1:
            return Mode(POOL, "the site asks for wide jobs")
        if stage.stays_loaded:
            return Mode(POOL, f"its {'service stays' if stage.service else 'workers stay'} alive for many tasks")
        if size.shares_a_gpu:
            return Mode(POOL, "its tasks share GPUs")
        if self.gives_whole_nodes(stage, size) and self.usual_group(stage, size).capacity.slots(size) > 1:
            return Mode(POOL, "a job gets a whole node here, which several of its tasks can share")
        if re.search(r"\bsrun\b", stage.run + " ".join(stage.wrap)):
            return Mode(JOBS, "it calls srun")
        if size.time and size.time >= tuning.LONG_TASK:
            return Mode(JOBS, "its tasks may take an hour or more, so each holds only what it uses")
        return Mode(POOL, "its tasks may be short, so they share nodes and queue once")

    def pool(self, stage: Stage, size: Resources) -> str:
        if self.mode(stage, size).name == JOBS:
            return json.dumps([self.options(stage), stage.name, size])
        own_time = self.site.stages.get(stage.name, {}).get("time")  # named only if set, since jobs store their pool
        return json.dumps([self.options(stage), size.gpus > 0, size.gpu_type, size.host, *filter(None, [own_time])])

    def groups(self, stage: Stage, size: Resources) -> list[NodeGroup]:
        """Those that could run the task, commonest first."""
        return [group for group in self._every_group(stage, size.gpu_type, size.host) if group.capacity.holds(size)]

    def usual_group(self, stage: Stage, size: Resources) -> NodeGroup:
        """The one that jobs are cut for."""
        if groups := self.groups(stage, size):
            return groups[0]
        guess = self.size_options(stage).within(GUESSED_NODE)
        return NodeGroup(
            frozenset(),
            Capacity(max(guess.cpus, size.cpus), max(guess.mem, size.mem or 0), max(guess.gpus, size.gpus_for(1))),
        )

    def idle_at_first(self, stage: Stage, size: Resources) -> int | None:
        """How many nodes that could run the task were idle when the run began. None unless others had parts to give."""
        nodes = self.eligible(stage, size)
        busy = len(self._busy_nodes.intersection(nodes))
        return len(nodes) - busy if busy and size.nodes == 1 and not self.gives_whole_nodes(stage, size) else None

    def gives_whole_nodes(self, stage: Stage, size: Resources) -> bool:
        groups = self.groups(stage, size)
        return bool(groups) and all(group.is_exclusive for group in groups)

    def eligible(self, stage: Stage, size: Resources) -> Collection[str]:
        return self._nodes_of(tuple(self.groups(stage, size)))

    def gpus_on(self, node: str) -> int:
        return self._gpu_counts.get(node, 0)

    def ceiling(self, stage: Stage, size: Resources) -> tuple[int | None, float | None]:
        most_mem = max((group.capacity.mem for group in self.groups(stage, size)), default=None)
        return most_mem, min(self.longest(stage, size), self.limits.longest(self.kind(stage, size)))

    def most_memory(self, stage: Stage, size: Resources) -> int:
        return self.usual_group(stage, size).capacity.mem

    def longest(self, stage: Stage, size: Resources) -> float:
        """The longest allocation that the task can have."""
        limit = max((group.limit or NO_TIME_LIMIT for group in self.groups(stage, size)), default=None)
        return self.chosen_time(stage) or limit or tuning.LONGEST_WALLTIME

    def time_in_options(self, stage: Stage) -> float | None:
        return self._offer_to(stage).seconds

    def chosen_time(self, stage: Stage) -> float | None:
        """The length of each allocation, if the user has set it."""
        if stage.body.has_own_job:
            return self.time_in_options(stage)
        return self.time_in_options(stage) or self.site.stages.get(stage.name, {}).get("time") or self.site.time

    def time_to_maintenance(self, stage: Stage, size: Resources, now: float) -> float:
        """Seconds until a maintenance takes all of the task's nodes."""
        nodes = self.eligible(stage, size)
        ahead = (each.begins - now for each in self._maintenance if each.begins > now and each.nodes.issuperset(nodes))
        return min(ahead, default=math.inf)

    def warnings(self, stage: Stage, size: Resources) -> list[str]:
        warnings = []
        if not self.node_names:
            warnings.append(
                f"{self.scheduler} does not tell what its nodes have, so the size of jobs is found by trying."
            )
        if (held := self.size_options(stage).gpus) and not size.gpus and not stage.body.has_own_job:
            warnings.append(
                f"{stage.at()}: the site's `options` make each job hold {plural(held, 'GPU')}, but tasks see only "
                "the GPUs that they ask for. Give the stage `gpus`, or take that option out."
            )
        if size.shares_a_gpu and self.mode(stage, size).name == JOBS:
            warnings.append(
                f"{stage.at()}: with `mode: jobs` each task has a job, and so a whole GPU. To share, use `mode: pool`."
            )
        return warnings

    def validate(self, stage: Stage, size: Resources) -> str | None:
        if stage.body.has_own_job:
            return self._validate_script(stage, size)
        if conflict := self.size_options(stage).conflict(size, max(size.nodes, self.site.nodes_per_job)):
            return too_big(
                stage, size, conflict, "Take it out of the site's `options`, and size tasks with `resources`"
            )
        if size.host and self.node_names and size.host not in self.node_names:
            hint = did_you_mean(size.host, self.node_names)
            return f'{stage.at("resources")}: there is no node "{size.host}". {hint}'
        everything = self._every_group(stage, None, size.host)
        if not everything:
            return None  # an unknown partition: the scheduler's own refusal says it best
        if not self.groups(stage, size):
            largest = max((group.capacity for group in everything), key=lambda has: (has.holds(size), has.gpus, has))
            lacks_type = size.gpu_type and largest.holds(size)
            where = f"no node has {size.gpu_type} GPUs" if lacks_type else f"the largest node has {largest.describe()}"
            return too_big(stage, size, where, "Ask for less, or for another --partition in the site's `options`")
        if self.site.cpus and size.cpus > self.site.cpus:
            return too_big(stage, size, f"-j allows {plural(self.site.cpus, 'CPU')}", "Raise it, or ask for less")
        most = min(len(self.eligible(stage, size)), self.site.nodes or size.nodes)
        if size.nodes > most:
            return too_big(stage, size, f"the site allows {plural(most, 'such node')}")
        return self._validate_time(stage, size)

    def _validate_script(self, stage: Stage, size: Resources) -> str | None:
        """Its job is the scheduler's to judge, but that would leave one with too long a time pending for ever."""
        asked, limits = self.time_in_options(stage), [group.limit or math.inf for group in self.groups(stage, size)]
        if asked and limits and asked > max(limits):
            most = duration(max(limits))
            return f"{stage.at()}: --time is {duration(asked)}, but the partition allows {most}. Lower it."
        return None

    def _validate_time(self, stage: Stage, size: Resources) -> str | None:
        limit, chosen = max(group.limit or math.inf for group in self.groups(stage, size)), self.chosen_time(stage)
        if chosen and chosen > limit:
            return f"The site's `time` is {duration(chosen)}, but the partition allows {duration(limit)}. Lower it."
        if size.time and size.time > (chosen or limit) and not stage.checkpoint:
            where = f"an allocation lasts at most {duration(chosen or limit)}"
            return too_big(stage, size, where, "Lower its `time`, or give it a `checkpoint`")
        return None

    def _routes(self, stage: Stage) -> tuple[str, ...]:
        return tuple(self.site.routes.get(stage.name, ()))

    def _offer_to(self, stage: Stage) -> Offer:
        return self._offer(self.options(stage), None, self._routes(stage))

    def _every_group(self, stage: Stage, gpu_type: str | None, host: str | None) -> list[NodeGroup]:
        return self._groups(self.options(stage), self._routes(stage), gpu_type, host)

    def _find_groups(
        self, options: tuple[str, ...], routes: tuple[str, ...], gpu_type: str | None, host: str | None
    ) -> list[NodeGroup]:
        offer = self._offer(options, host, routes)
        for kind in offer.kinds:
            self._gpu_counts.update(dict.fromkeys(kind.nodes, sum(kind.gpus.values())))
        groups = [_group_of(kind, gpu_type, offer.size_options) for kind in offer.kinds]
        return sorted(groups, key=lambda group: -len(group.nodes))


def _group_of(kind: NodeKind, gpu_type: str | None, options: SizeOptions) -> NodeGroup:
    gpus = kind.gpus.get(gpu_type, 0) if gpu_type else sum(kind.gpus.values())
    capacity = options.within(Capacity(kind.cpus, kind.mem or UNCOUNTED_MB, gpus))
    return NodeGroup(
        kind.nodes, capacity, kind.limit, kind.preemptible, kind.is_exclusive, kind.default_mem, kind.mem is not None
    )


def _nodes_of(groups: tuple[NodeGroup, ...]) -> frozenset[str]:
    return frozenset().union(*(group.nodes for group in groups))
