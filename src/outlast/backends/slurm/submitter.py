"""Submitting jobs, one sbatch at a time. The intent is in the journal first, and its token is in the job's name."""

from __future__ import annotations

import random
import shutil
import sys
import time

from ...base.background import Background
from ...base.records import Json
from ..base import Backend, RunEnded
from . import client, commands, replies
from .cluster import Cluster
from .commands import Request
from .queue import Queue
from .supply import Order

SHUN_LOST_NODE = 300.0  # until Slurm has noticed for itself


class Submitter:
    def __init__(self, backend: Backend, cluster: Cluster, queue: Queue) -> None:
        self._backend, self._cluster, self._queue = backend, cluster, queue
        self._engine, self._ledger, self._context = backend.engine, backend.ledger, backend.context
        self._planned: tuple[str, Request, str] | None = None
        self._running: Background[client.Reply] | None = None
        self._failures = 0
        self._not_before = 0.0
        self._batch = 1 << 30  # the most jobs to ask for at once; a quota lowers it
        self._excludes_work = True
        self.lost_nodes: dict[str, float] = {}
        self.at_quota = False
        self.trouble: str | None = None
        self.cannot_submit: str | None = None

    @property
    def is_busy(self) -> bool:
        return self._planned is not None

    @property
    def has_plans(self) -> bool:
        return self.is_busy and self._running is None

    @property
    def is_ready(self) -> bool:
        return not (self.is_busy or self.cannot_submit) and time.monotonic() >= self._not_before

    def a_job_ended(self) -> None:
        if self.at_quota:
            self._not_before = min(self._not_before, time.monotonic() + 1.5)

    def plan(self, order: Order, now: float) -> None:
        request = order.request._replace(jobs=min(order.request.jobs, self._batch), exclude=self._exclusions(order))
        token, stage = self._backend.new_token(), order.lane.stage.spec.name
        more: Json = {"once": request.once, "life": request.seconds, "preemptible": request.preemptible}
        more |= {"stage": stage, "share": order.share, "size": order.lane.size.to_json()}
        for job in _jobs(token, request):
            agents = [job, *(f"{job}+{rank}" for rank in range(1, request.nodes))]
            self._engine.order(job, agents, request.capacity, now, request.pool, **more)
            self._queue.in_flight.add(job)
            for name in agents:
                self._context.post.open(self._ledger.agents[name])
        self._planned = token, request, stage

    def _exclusions(self, order: Order) -> tuple[str, ...]:
        eligible = self._cluster.eligible(order.lane.stage.spec, order.lane.size)
        lost = [node for node, since in self.lost_nodes.items() if time.monotonic() - since < SHUN_LOST_NODE]
        excluded = {node for node in self._ledger.tally.barred if node in eligible}
        for more in (order.request.exclude, lost):
            if (
                len(eligible) - len(wider := excluded | {node for node in more if node in eligible})
                >= order.request.nodes
            ):
                excluded = wider
        return tuple(sorted(excluded)) if self._excludes_work else ()

    def act(self) -> None:
        if self._planned and self._running is None:
            token, request, _ = self._planned
            folder = self._context.folder.agent(token)
            name = commands.job_prefix(self._context.folder.id) + token
            argv = commands.sbatch(request, name, commands.output_pattern(folder, request.is_array))
            script = commands.agent_script(request, sys.executable, folder)
            self._running = Background(lambda: client.call(argv, script, self._backend.site.folder), self._context.wake)

    def watch(self, now: float) -> None:
        if not (self._planned and self._running and self._running.is_done):
            return
        (token, request, stage), reply = self._planned, self._running.result()
        self._planned = self._running = None
        self._queue.in_flight.clear()
        self._queue.empty_since = None
        kind = replies.kind_of_error(reply.err) if reply.code else None
        if kind is None:
            self._failures, self.at_quota, self.trouble = 0, False, None
            self._batch = min(self._batch * 2, 1 << 30)
            if found := replies.submitted_id(reply.out):
                for index, job in enumerate(_jobs(token, request)):
                    job_id = f"{found[0]}_{index}" if request.is_array else found[0]
                    self._engine.record({"t": "submitted", "job": job, "id": job_id, "cluster": found[1]})
            return
        self._failures += 1
        self._not_before = time.monotonic() + min(2 ** (self._failures - 1), 60) * random.uniform(0.7, 1.3)
        self.trouble = f"Slurm to take a job ({reply.words})"
        if kind != replies.MAYBE_SUBMITTED:  # in that case the queue will tell
            self._withdraw(token, request, now)
            self._mend(kind, reply, request, stage)

    def _withdraw(self, token: str, request: Request, now: float) -> None:
        for job in _jobs(token, request):
            for name in self._ledger.jobs[job]["agents"]:
                if agent := self._ledger.agents.get(name):
                    self._context.post.lines.pop(name, None)
                    self._engine.agent_gone(agent, "cancelled", "Slurm did not take its job", now)
                    shutil.rmtree(self._context.folder.agent(name), ignore_errors=True)

    def _mend(self, kind: str, reply: client.Reply, request: Request, stage: str) -> None:
        if kind == replies.QUOTA:
            self.at_quota = request.jobs == 1
            self._batch = max(1, request.jobs // 2)
            self.trouble = "room under your limit on submitted jobs, which counts your other jobs too"
            if request.jobs > 1:
                self._failures, self._not_before = 0, 0
        elif kind == replies.ARRAY_TOO_BIG and request.is_array:
            self._cluster.max_array = request.jobs // 2
            self._failures, self._not_before = 0, 0
        elif kind in (replies.PASSING, replies.CLOSED):
            pass
        elif request.exclude:  # one stale name spoils the list; a job that lands on a bad node is given back
            self._excludes_work = False
        elif self._context.host is not None:
            self.cannot_submit = reply.words
        elif not self._ledger.ending:
            raise RunEnded("refused", refusal(stage, reply))


def refusal(stage: str, reply: client.Reply) -> str:
    return f"Slurm refused the job for {stage}: {reply.words}\n{replies.remedy_for(reply.words)}"


def _jobs(token: str, request: Request) -> list[str]:
    return [f"{token}-{index}" for index in range(request.jobs)] if request.is_array else [token]
