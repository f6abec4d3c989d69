"""What the cluster has, and so how each stage is run on it."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ...base import hostlist
from ...base.errors import did_you_mean
from ...base.text import duration, plural
from ...protocol.plan import Site, Stage
from ...protocol.resources import Capacity, Resources
from ..base import too_big
from .commands import Request, option_value
from .replies import nodes_in, parse_time

POOL, JOBS = "pool", "jobs"
LONG_TASK = 3600.0
USUAL_ALLOCATION = 4 * 3600.0
LONGEST_ALLOCATION = 7 * 86400.0
START_AND_STOP = 60.0
AGENT_MB = 128


class NodeKind(NamedTuple):
    nodes: frozenset[str]
    capacity: Capacity
    limit: float | None
    preemptible: bool


class Cluster:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._kinds = functools.cache(self._find_kinds)
        self._eligible = functools.cache(self._find_eligible)
        self.nodes = {name for kind in site.survey.get("kinds", ()) for name in hostlist.expand(kind["nodes"])}
        self.max_array = int(site.survey.get("max_array", 1000))

    def options(self, stage: Stage) -> tuple[str, ...]:
        return (*self._site.options, *self._site.stages.get(stage.name, {}).get("options", ()))

    def mode(self, stage: Stage, size: Resources) -> tuple[str, str]:
        """And the reason for it."""
        site = self._site
        chosen = site.stages.get(stage.name, {}).get("mode") or site.mode
        if size.nodes > site.nodes_per_job or (size.nodes > 1 and chosen == JOBS):
            return JOBS, "a task on several nodes gets a job of its own"
        if chosen != "auto":
            return chosen, f"the site says `mode: {chosen}`"
        if site.nodes_per_job > 1:
            return POOL, "the site asks for wide jobs"
        if re.search(r"\bsrun\b", stage.run + " ".join(stage.wrap)):
            return JOBS, "it calls srun"
        if size.time and size.time >= LONG_TASK:
            return JOBS, "its tasks may take an hour or more, so each holds only what it uses"
        return POOL, "its tasks may be short, so they share nodes and queue once"

    def pool(self, stage: Stage, size: Resources) -> str:
        own = [stage.name, size] if self.mode(stage, size)[0] == JOBS else [size.gpus > 0, size.gpu_type, size.host]
        return json.dumps([self.options(stage), *own])

    def kinds(self, stage: Stage, size: Resources) -> list[NodeKind]:
        """Those that could run the task, commonest first."""
        return [
            kind for kind in self._kinds(self.options(stage), size.gpu_type, size.host) if kind.capacity.holds(size)
        ]

    def eligible(self, stage: Stage, size: Resources) -> Collection[str]:
        return self._eligible(tuple(self.kinds(stage, size)))

    def longest(self, stage: Stage, size: Resources) -> float:
        """The longest allocation that the task can have."""
        limit = max((kind.limit or LONGEST_ALLOCATION * 52 for kind in self.kinds(stage, size)), default=None)
        return self._chosen_time(stage) or limit or LONGEST_ALLOCATION

    def objection(self, stage: Stage, size: Resources) -> str | None:
        options = self.options(stage)
        if size.host and size.host not in self.nodes:
            return f'{stage.at("resources")}: there is no node "{size.host}". {did_you_mean(size.host, self.nodes)}'
        everything, fitting = self._kinds(options, None, size.host), self.kinds(stage, size)
        if not everything:
            return None  # an unknown partition: Slurm's own refusal says it best
        if not fitting:
            largest = max((kind.capacity for kind in everything), key=lambda has: (has.holds(size), has.gpus, has))
            lacks_type = size.gpu_type and largest.holds(size)
            where = f"no node has {size.gpu_type} GPUs" if lacks_type else f"the largest node has {largest.describe()}"
            return too_big(stage, size, where, "Ask for less, or for another --partition in the site's `options`")
        if self._site.cpus and size.cpus > self._site.cpus:
            return too_big(stage, size, f"-j allows {plural(self._site.cpus, 'CPU')}", "Raise it, or ask for less")
        most = min(len(self.eligible(stage, size)), self._site.nodes or size.nodes)
        if size.nodes > most:
            return too_big(stage, size, f"the site allows {plural(most, 'such node')}")
        limit, chosen = max(kind.limit or float("inf") for kind in fitting), self._chosen_time(stage)
        if chosen and chosen > limit:
            return f"The site's `time` is {duration(chosen)}, but the partition allows {duration(limit)}. Lower it."
        if size.time and size.time > (chosen or limit) and not stage.checkpoint:
            where = f"an allocation lasts at most {duration(chosen or limit)}"
            return too_big(stage, size, where, "Lower its `time`, or give it a `checkpoint`")
        return None

    def request(self, stage: Stage, size: Resources, count: int, to_come: Iterable[tuple[Resources, int]]) -> Request:
        """The job to ask for when `count` such tasks wait. A pool's node also fits the work that will follow."""
        kinds = self.kinds(stage, size) or [
            NodeKind(frozenset(), Capacity(size.cpus, size.mem or 0, size.gpus), None, False)
        ]
        node, longest = kinds[0].capacity, self.longest(stage, size)
        node = node._replace(cpus=min(node.cpus, self._site.cpus or node.cpus))
        once = self.mode(stage, size)[0] == JOBS
        work = [(size, 1)] if once else [(size, count), *(each for each in to_come if node.holds(each[0]))]
        cpus = mem = gpus = 0
        for each, waiting in work:
            slots = max(1, min(node.slots(each), waiting))
            cpus, gpus = max(cpus, slots * each.cpus), max(gpus, slots * each.gpus)
            if any(other.mem for other, _ in work):
                mem = max(mem, slots * (each.mem or node.mem * each.cpus // kinds[0].capacity.cpus) + AGENT_MB)
        capacity = Capacity(cpus, min(mem, node.mem), gpus)
        if once and size.time:
            seconds = min(size.time + START_AND_STOP, longest)
        elif all(each.time for each, _ in work) and not self._chosen_time(stage):
            seconds = min(max(USUAL_ALLOCATION, *(2 * (each.time or 0) for each, _ in work)), longest)
        else:
            seconds = self._chosen_time(stage) or min(longest, max(LONGEST_ALLOCATION, (size.time or 0) * 1.1))
        width = min(self._site.nodes_per_job, len(self.eligible(stage, size)) or 1, self._site.nodes or 1 << 30)
        wanted = -(-count // max(1, capacity.slots(size))) * size.nodes
        return Request(
            self.pool(stage, size),
            capacity,
            parse_time(option_value(self.options(stage), "--time", "-t") or "") or seconds,
            self.options(stage),
            size.gpu_type,
            size.host,
            nodes=size.nodes if once else max(size.nodes, min(width, wanted)),
            once=once,
            jobs=min(count, self.max_array) if once and self.max_array else 1,
            is_array=once and self.max_array > 0,
            preemptible=any(kind.preemptible for kind in kinds),
        )

    def share_of_node(self, stage: Stage, size: Resources) -> float:
        kinds = self.kinds(stage, size)
        return 1 / kinds[0].capacity.slots(size) if kinds else 1

    def _chosen_time(self, stage: Stage) -> float | None:
        in_options = parse_time(option_value(self.options(stage), "--time", "-t") or "")
        return in_options or self._site.stages.get(stage.name, {}).get("time") or self._site.time

    def _find_kinds(self, options: tuple[str, ...], gpu_type: str | None, host: str | None) -> list[NodeKind]:
        named = option_value(options, "--partition", "-p") or os.environ.get("SBATCH_PARTITION")
        allowed = set(nodes_in(host or option_value(options, "--nodelist", "-w") or ""))
        excluded = set(nodes_in(option_value(options, "--exclude", "-x") or ""))
        kinds = []
        for kind in self._site.survey.get("kinds", ()):
            nodes = frozenset(hostlist.expand(kind["nodes"])) - excluded
            nodes = nodes & allowed if allowed else nodes
            if nodes and (kind["partition"] in named.split(",") if named else kind["is_default"]):
                gpus = kind["gpus"].get(gpu_type, 0) if gpu_type else sum(kind["gpus"].values())
                kinds.append(
                    NodeKind(nodes, Capacity(kind["cpus"], kind["mem"], gpus), kind["limit"], kind["preemptible"])
                )
        return sorted(kinds, key=lambda kind: -len(kind.nodes))

    @staticmethod
    def _find_eligible(kinds: tuple[NodeKind, ...]) -> frozenset[str]:
        return frozenset().union(*(kind.nodes for kind in kinds))
