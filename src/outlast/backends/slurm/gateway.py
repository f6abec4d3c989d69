"""A Slurm cluster: what it has, whether it would take a job, and the driver for it."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Collection

from ...base import hostlist
from ...base.records import Json
from ...protocol.backend import JobPhase, JobRequest, QueueUnavailable, Rejected, TryLater
from ...protocol.folder import RunFolder
from ...protocol.gateway import Backend, BatchGateway, Context, Remains, Say
from ...protocol.inventory import BatchCluster, NodeKind, Offer
from ...protocol.plan import Site
from ..batch.driver import BatchDriver
from . import client, commands, replies
from .commands import option_value
from .scheduler import SlurmScheduler

USUAL_MAX_ARRAY = 1000  # where the site does not say


class SlurmGateway(BatchGateway):
    """For a site that submits jobs of its own."""

    @property
    def memory_key(self) -> str:
        return memory_key(self.site)

    def survey(self, say: Say) -> Json:
        cluster = commands.cluster_in(self.site.options)
        listing = client.call_patiently(commands.node_kinds(cluster), say)
        config = replies.parse_config(client.call(commands.show_config(cluster)).out)
        limit = config.get("MaxArraySize", "")
        return {
            "kinds": replies.parse_partitions(listing.out),
            "max_array": int(limit) if limit.isdigit() else USUAL_MAX_ARRAY,
            "cluster": config.get("ClusterName", ""),
        }

    def inventory(self) -> BatchCluster:
        nodes = frozenset(name for kind in self._partitions for name in hostlist.expand(kind["nodes"]))
        return BatchCluster(SlurmScheduler.name, nodes, self.site.survey["max_array"], self._offer)

    def connect(self, context: Context) -> Backend:
        return BatchDriver(SlurmScheduler(self.site.folder, os.getuid()), context, self.site.lost_after)

    def has_heirs(self, folder: RunFolder, remains: Remains) -> bool:
        jobs = SlurmScheduler(self.site.folder, os.stat(folder.marker).st_uid).list_jobs(folder, remains.cluster)
        if has_written_lately(folder, remains, self.site):
            return True  # a controller that crashed may have forgotten a job that still runs
        if isinstance(jobs, QueueUnavailable):
            return remains.awaits_agents if jobs.is_for_good else bool(remains.agents)
        return any(job.phase not in (JobPhase.ENDED, JobPhase.COMPLETING) for job in jobs.values())

    def describe(self, request: JobRequest) -> str:
        output = commands.output_pattern("RUN/agents/TOKEN", request.is_array)
        return shlex.join(commands.sbatch(request, "outlast-RUN-TOKEN", output))

    def dry_run(self, request: JobRequest, nodes: Collection[str], say: Say) -> Rejected | TryLater | None:
        argv = [*commands.sbatch(request._replace(is_array=False), "outlast-check", "/dev/null"), "--test-only"]
        reply = client.call_patiently(argv, say, "#!/bin/sh\n", self.site.folder)
        if replies.NO_SUCH_NODES in reply.err:  # which it also says of nodes that are only down
            states = client.call_patiently(commands.node_states(commands.cluster_in(self.site.options)), say)
            if not replies.unusable_nodes(states.out).isdisjoint(nodes):
                return TryLater(reply.words)
            reply = client.call_patiently(argv, say, "#!/bin/sh\n", self.site.folder)  # they may only just be back
        answer = replies.submit_answer(reply, is_array=False)
        return answer if isinstance(answer, Rejected) else None

    @property
    def _partitions(self) -> list[replies.PartitionKind]:
        kinds: list[replies.PartitionKind] = self.site.survey["kinds"]
        return kinds

    def _offer(self, options: tuple[str, ...], host: str | None) -> Offer:
        named = option_value(options, "--partition", "-p") or os.environ.get("SBATCH_PARTITION")
        allowed = set(replies.nodes_in(host or option_value(options, "--nodelist", "-w") or ""))
        excluded = set(replies.nodes_in(option_value(options, "--exclude", "-x") or ""))
        kinds = []
        for kind in self._partitions:
            is_chosen = kind["partition"] in named.split(",") if named else kind["is_default"]
            nodes = frozenset(hostlist.expand(kind["nodes"])) - excluded
            if allowed:
                nodes &= allowed
            if nodes and is_chosen:
                kinds.append(
                    NodeKind(nodes, kind["cpus"], kind["mem"], kind["gpus"], kind["limit"], kind["preemptible"])
                )
        return Offer(kinds, replies.parse_time(option_value(options, "--time", "-t") or ""))


def memory_key(site: Site) -> str:
    return f"slurm-{site.survey.get('cluster', '')}"


def has_written_lately(folder: RunFolder, remains: Remains, site: Site) -> bool:
    """Whether any of the run's agents has."""
    for agent in remains.agents:
        try:
            with open(folder.agent(agent).outbox, "rb") as file:  # opening makes a network filesystem look again
                status = os.fstat(file.fileno())
        except OSError:
            continue
        if status.st_size > 0 and time.time() - status.st_mtime < site.lost_after:
            return True
    return False
