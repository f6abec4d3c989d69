"""Agents as Slurm jobs: a pool of one-node jobs, or an array element for each task."""

from __future__ import annotations

import shlex
import time
from collections.abc import Collection

from ...base.records import Json
from ...base.text import some_of
from ...core.state import Agent
from ...protocol.plan import Site, Stage
from ...protocol.resources import Resources
from ..base import Backend, Context, RunEnded, Say, too_big
from . import client, commands, replies
from .cluster import Cluster
from .guest import Guest
from .queue import Queue
from .rehearsal import rehearse
from .submitter import Submitter
from .successor import Successor
from .supply import Supply

CANCEL_SECONDS = 120.0  # for a controller that does not answer, at the end of a run
COMPLETING_SECONDS = 8.0


class SlurmBackend(Backend):
    gangs_share_a_job = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._cluster = Cluster(site)
        self.node_names = self._cluster.nodes
        self.memory_key = memory_key(site)
        self._next_review = 0.0
        self._winding_since: float | None = None

    def survey(self, say: Say) -> Json:
        cluster = commands.cluster_in(self.site.options)
        listing = client.call_patiently(commands.node_kinds(cluster), say)
        config = replies.parse_config(client.call(commands.show_config(cluster)).out)
        limit = config.get("MaxArraySize", "")
        return {
            "kinds": replies.parse_partitions(listing.out),
            "max_array": int(limit) if limit.isdigit() else 1000,
            "cluster": config.get("ClusterName", ""),
        }

    def pool(self, stage: Stage, size: Resources) -> str:
        return self._cluster.pool(stage, size)

    def eligible(self, stage: Stage, size: Resources) -> Collection[str]:
        return self._cluster.eligible(stage, size)

    def ceiling(self, stage: Stage, size: Resources) -> tuple[int | None, float | None]:
        most_mem = max((kind.capacity.mem for kind in self._cluster.kinds(stage, size)), default=None)
        return most_mem, self._cluster.longest(stage, size)

    def objection(self, stage: Stage, size: Resources) -> str | None:
        return self._cluster.objection(stage, size)

    def rehearse(self, sizes: list[tuple[Stage, Resources]], say: Say) -> None:
        rehearse(self.site, self._cluster, sizes, say)

    def explain(self, stage: Stage, size: Resources, count: int | None) -> Json:
        mode, why = self._cluster.mode(stage, size)
        request = self._cluster.request(stage, size, count or 1, ())
        argv = commands.sbatch(
            request, "outlast-RUN-TOKEN", commands.output_pattern("RUN/agents/TOKEN", request.is_array)
        )
        return {"mode": mode, "why": why, "sbatch": shlex.join(argv)}

    def attach(self, context: Context) -> None:
        super().attach(context)
        self._successor = successor = Successor(self, self._cluster)
        self._guest = guest = None if context.host is None else Guest(self, successor, context.host)
        self._queue = Queue(self, lambda key: successor.spares(key) or (guest is not None and key == guest.job))
        self._queue.is_urgent = context.post.lease > self.ledger.first_lease
        self._submitter = Submitter(self, self._cluster, self._queue)
        self._supply = Supply(self.site, self._cluster, self.engine)

    def setup_for(self, agent: Agent) -> Json:
        job = self.ledger.jobs[agent.job]
        mem = agent.capacity.mem
        own = {"in_slurm": True, "life": job.get("life"), "preemptible": job.get("preemptible"), "mem": mem, "node": ""}
        return super().setup_for(agent) | own

    @property
    def has_plans(self) -> bool:
        return self._queue.has_plans or self._submitter.has_plans or self._successor.has_plans

    def supply(self, now: float) -> None:
        if time.monotonic() < self._next_review:
            return
        started, submitter = time.monotonic(), self._submitter
        self.give_up_if_nothing_starts("`outlast doctor` checks that the nodes can reach the run folder and Python.")
        self._refuse_misfits()
        if order := self._supply.review(now, submitter.is_ready, submitter.at_quota):
            submitter.plan(order, now)
        elif submitter.cannot_submit and not self.ledger.agents and self.engine.has_work(now):
            raise RunEnded(
                "stopped",
                f"The login node's coordinator died, and nodes cannot submit jobs here ({submitter.cannot_submit}). "
                "What fitted has been done; run again to resume.",
            )
        self._next_review = time.monotonic() + max(0.02, (time.monotonic() - started) * 20)

    def _refuse_misfits(self) -> None:
        """The site's options can make a job smaller than the task that it was asked for."""
        for agent in self.ledger.agents.values():
            job = self.ledger.jobs[agent.job]
            stage = self.ledger.stages.get(job["stage"])
            if stage and agent.up_at and not agent.used and not agent.capacity.holds(size := Resources(**job["size"])):
                where = f"Slurm gave its job {agent.capacity.describe()}"
                raise RunEnded("refused", too_big(stage.spec, size, where, "Check the site's `options`"))

    def watch(self, now: float) -> None:
        self._submitter.watch(now)
        self._queue.watch(now)
        self._successor.watch(self._queue)
        if self._guest:
            self._guest.watch(may_leave=not self._submitter.is_busy)
        else:
            self._successor.stand_by(self._is_between_jobs())

    def _is_between_jobs(self) -> bool:
        """As during a long merge. A program that holds its run open would die with the login node anyway."""
        ledger = self.ledger
        return bool(ledger.jobs) and not (ledger.agents or ledger.plan.held_open or self.engine.placement.lanes())

    def act(self) -> None:
        if self.has_plans and self.context.holds_lease():
            self._successor.act()
            self._submitter.act()
            self._queue.act()

    def agent_left(self, agent: Agent) -> None:
        super().agent_left(agent)
        assert agent.gone is not None
        if not agent.gone["dead"] and agent.node:
            self._submitter.lost_nodes[agent.node] = time.monotonic()
            self._queue.is_urgent = True
        if "id" in self.ledger.jobs[agent.job]:
            self._submitter.a_job_ended()

    def excuses_silence(self, agent: Agent) -> bool:
        row = self._queue.rows.get(agent.job)
        if row and row.state in ("SUSPENDED", "STOPPED"):
            self.context.post.lines[agent.id].heard_at = time.monotonic() - 4 * self.beat
            return True
        return False

    def wind_down(self, now: float) -> bool:
        queue, clock = self._queue, time.monotonic()
        if not self.ledger.jobs:
            return True
        if queue.is_missing:
            self.may_have_left_something = True
            self.engine.note(
                "This host has no squeue, so the run's jobs were not checked. `outlast cancel` on a login node does."
            )
            return True
        if self._submitter.is_busy or self._successor.is_busy:
            self._winding_since = None
            return False
        self._winding_since = self._winding_since or clock
        waited, left = clock - self._winding_since, queue.leftovers()
        if (queue.empty_since or 0) >= self._winding_since:
            return True
        if waited > COMPLETING_SECONDS and left and not queue.error and all(row.state == "COMPLETING" for row in left):
            self.engine.note(
                f"Job {some_of([row.id for row in left])} is cancelled, but Slurm still waits for its node."
            )
            return True
        if waited > CANCEL_SECONDS:
            self.may_have_left_something = True
            self.engine.note(
                f"Slurm did not confirm that this run's jobs are gone ({queue.error or 'they are still listed'}). "
                "Each ends by itself when it starts; `outlast cancel` checks again."
            )
            return True
        # Dismissed agents end their own jobs, so one look a moment later is often all that it takes.
        queue.look_within = max(0.15, waited / 2) if waited > 0.15 else None
        return False

    def leave(self) -> None:
        if self._guest:
            self._guest.leave()

    def waiting_for(self) -> list[str]:
        trouble = self._submitter.trouble if self.engine.placement.lanes() else None
        return self._queue.waiting_for() + ([trouble] if trouble else [])


def memory_key(site: Site) -> str:
    return f"slurm-{site.survey.get('cluster', '')}"
