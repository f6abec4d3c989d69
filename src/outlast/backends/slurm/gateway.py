"""A Slurm cluster: what it has, whether it would take a job, and the driver for it."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Collection
from typing import cast

from ...base import hostlist
from ...base.io.records import Json
from ...base.text import hide_exports
from ...protocol.backend import JobPhase, JobRequest, QueueUnavailable, Rejected, TryLater, WouldTake
from ...protocol.inventory import BatchCluster, Maintenance, NodeKind, Offer
from ...protocol.plan import Site
from ...rundir.folder import RunFolder
from ..batch.driver import BatchDriver
from ..batch.poller import list_everywhere
from ..gateway import Backend, BatchGateway, Context, Remains, Say
from . import client, commands, replies
from .options import SbatchSizeOptions, clusters_in, option_value
from .scheduler import SlurmScheduler, judge_quota
from .survey import EXTRAS_SECONDS, USUAL_KILL_WAIT, PartitionKind, Survey, take_survey

UNSTATED_MB = 1  # what Slurm says of a node whose RealMemory was never set


class SlurmGateway(BatchGateway):
    """For a site that submits jobs of its own."""

    @property
    def memory_key(self) -> str:
        return memory_key(self.site)

    @property
    def signals_all(self) -> bool:
        return self._survey.get("signals_all", True)

    @property
    def binds_cpus(self) -> bool:
        return self._survey.get("binds_cpus", True)

    @property
    def kill_wait(self) -> float:
        return self._survey.get("kill_wait", USUAL_KILL_WAIT)

    def survey(self, say: Say) -> Json:
        return dict(take_survey(clusters_in(self.site.options), say))

    def nodes_out_of_service(self) -> dict[str, str]:
        cluster = option_value(self.site.options, "--clusters", "-M")
        return replies.out_of_service(client.call(commands.node_reasons(cluster), deadline=EXTRAS_SECONDS).out)

    def inventory(self) -> BatchCluster:
        found = self._survey
        return BatchCluster(
            SlurmScheduler.name,
            frozenset(name for kind in found["kinds"] for name in hostlist.expand(kind["nodes"])),
            found["max_array"],
            self._offer,
            tuple(found.get("time_limits", ())),
            tuple(Maintenance(at, frozenset(replies.nodes_in(nodes))) for at, nodes in found.get("maintenance", ())),
            found.get("has_prolog", False),
            frozenset(name for nodes in found.get("busy_nodes", ()) for name in replies.nodes_in(nodes)),
        )

    def connect(self, context: Context) -> Backend:
        scheduler = SlurmScheduler(self.site.folder, os.getuid(), self._survey.get("oom_kills_step", False))
        return BatchDriver(scheduler, context, self.site.lost_after, self._named_clusters())

    def has_successors(self, folder: RunFolder, remains: Remains) -> bool:
        scheduler = SlurmScheduler(self.site.folder, os.stat(folder.marker).st_uid)
        jobs = list_everywhere(scheduler, folder, remains.clusters | self._named_clusters())
        if has_written_lately(folder, remains, self.site):
            return True  # a controller that crashed may have forgotten a job that still runs
        if isinstance(jobs, QueueUnavailable):
            return remains.awaits_agents if jobs.is_for_good else bool(remains.agents)
        return any(job.phase not in (JobPhase.ENDED, JobPhase.COMPLETING) for job in jobs.values())

    def describe(self, request: JobRequest) -> str:
        output = commands.console_pattern("RUN/agents/TOKEN", request.is_array)
        return shlex.join(hide_exports(commands.sbatch(request, "NAME.outlast-RUN-TOKEN", output)))

    def dry_run(self, request: JobRequest, nodes: Collection[str], say: Say) -> WouldTake | Rejected | TryLater:
        argv = [*commands.sbatch(request._replace(is_array=False), "outlast-check", os.devnull), "--test-only"]

        def ask() -> replies.Reply:
            return client.call_patiently(argv, say, "#!/bin/sh\n", self.site.folder)

        reply = ask()
        if replies.NO_SUCH_NODES in reply.err and nodes:  # which it also says of nodes that are only down
            states = client.call_patiently(commands.node_states(option_value(request.options, "--clusters", "-M")), say)
            if not replies.unusable_nodes(states.out).isdisjoint(nodes):
                return TryLater(reply.words)
            reply = ask()  # they may only just be back
        answer = judge_quota(reply, ask, request._replace(jobs=1, is_array=False), os.getuid())
        if isinstance(answer, Rejected):
            return answer
        return WouldTake(None if self._partitions_in(request.options) else replies.chosen_partition(reply))

    @property
    def _survey(self) -> Survey:
        return cast(Survey, self.site.survey)

    def _named_clusters(self) -> frozenset[str | None]:
        added = [[], *(keys.get("options", []) for keys in self.site.stages.values())]
        return frozenset(cluster for options in added for cluster in clusters_in([*self.site.options, *options]))

    @staticmethod
    def _partitions_in(options: tuple[str, ...]) -> list[str]:
        named = option_value(options, "--partition", "-p") or os.environ.get("SBATCH_PARTITION")
        return named.split(",") if named else []

    def _offer(self, options: tuple[str, ...], host: str | None, routes: tuple[str, ...]) -> Offer:
        chosen = self._partitions_in(options) or routes
        allowed = set(replies.nodes_in(host or option_value(options, "--nodelist", "-w") or ""))
        excluded = set(replies.nodes_in(option_value(options, "--exclude", "-x") or ""))
        kinds = []
        for kind in self._survey["kinds"]:
            nodes = frozenset(hostlist.expand(kind["nodes"])) - excluded
            if allowed:
                nodes &= allowed
            if nodes and (kind["partition"] in chosen if chosen else kind["is_default"]):
                kinds.append(self._node_kind(kind, nodes, asks_for_whole_nodes="--exclusive" in options))
        seconds = replies.parse_time(option_value(options, "--time", "-t") or "")
        return Offer(kinds, seconds, SbatchSizeOptions(options))

    def _node_kind(self, kind: PartitionKind, nodes: frozenset[str], asks_for_whole_nodes: bool) -> NodeKind:
        default_mem = self._survey.get("default_mem", {}).get(kind["partition"])
        return NodeKind(
            nodes,
            kind["cpus"],
            kind["mem"] if kind["mem"] > UNSTATED_MB else None,
            kind["gpus"],
            kind["limit"],
            kind["preemptible"],
            asks_for_whole_nodes or kind["partition"] in self._survey.get("exclusive", ()),
            default_mem if default_mem and default_mem < kind["mem"] else None,  # all of it is there to be shared
        )


def memory_key(site: Site) -> str:
    return f"slurm-{site.survey.get('cluster', '')}"


def has_written_lately(folder: RunFolder, remains: Remains, site: Site) -> bool:
    """Whether any of the run's agents has written to its outbox within `lost_after`."""
    for agent in remains.agents:
        try:
            with open(folder.agent(agent).outbox, "rb") as file:  # opening makes a network filesystem look again
                status = os.fstat(file.fileno())
        except OSError:
            continue
        if status.st_size > 0 and time.time() - status.st_mtime < site.lost_after:
            return True
    return False
