"""Watching our jobs in Slurm's queue, seldom, and cancelling those that are no longer wanted.

Only jobs just seen under this run's name are ever cancelled, since an id alone may be stale or another's.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ...base.background import Background
from ...base.text import plural
from ...core.state import Agent
from ..base import Backend, RunEnded
from . import client, commands, replies
from .replies import ENDED_STATES, JobRow

WHILE_WELL = 30.0
WHILE_IN_DOUBT = 4.0
FIRST_LOOK = 5.0  # so that a job that can never start is reported soon
EXIT_SECONDS = 10.0  # for a dismissed agent to end its job by itself
START_SECONDS = 100.0  # for a running job's agent to speak


class Look(NamedTuple):
    reply: client.Reply
    rows: dict[str, JobRow]
    asked_about: set[str]
    began: float
    accounts: dict[str, str]


class Queue:
    def __init__(self, backend: Backend, is_spared: Callable[[str], bool]) -> None:
        self._backend = backend
        self._is_spared = is_spared
        self._ledger, self._engine, self._post = backend.ledger, backend.engine, backend.context.post
        self._prefix = commands.job_prefix(backend.context.folder.id)
        self._looking: Background[Look] | None = None
        self._cancelling: Background[client.Reply] | None = None
        self._doomed: list[str] = []
        self._accounts: dict[str, str] = {}
        self._missing: Counter[str] = Counter()
        self._running_since: dict[str, float] = {}
        self._looked_at = time.monotonic() - (WHILE_WELL if self._ledger.agents else 0)
        self._has_looked = False
        self._failures = 0
        self.in_flight: set[str] = set()  # jobs whose sbatch has not returned
        self.is_urgent = False
        self.look_within: float | None = None  # of the last look, while Slurm answers
        self.rows: dict[str, JobRow] = {}
        self.rows_as_of = 0.0
        self.error: str | None = None
        self.is_missing = False
        self.empty_since: float | None = None  # when the look began that found nothing of ours

    @property
    def has_plans(self) -> bool:
        return bool(self._doomed) or self._is_due()

    @property
    def cluster(self) -> str | None:
        return next((job["cluster"] for job in reversed(self._ledger.jobs.values()) if "id" in job), None)

    def act(self) -> None:
        wake = self._backend.context.wake
        if self._doomed and (self._cancelling is None or self._cancelling.is_done):
            argv, self._doomed = commands.scancel(self._doomed, self.cluster), []
            self._cancelling = Background(lambda: client.call(argv), wake)
        if self._is_due():
            self.is_urgent = False
            about = {agent.job for agent in self._ledger.agents.values()} - self.in_flight
            argv = commands.squeue(self.cluster, os.getuid())
            missed = {agent.job for agent in self._ledger.agents.values() if self._missing[agent.id]}
            ids = [self._ledger.jobs[job]["id"] for job in missed if "id" in self._ledger.jobs[job]]
            accounting = commands.sacct(ids, self.cluster) if ids else None
            self._looking = Background(lambda: self._look(argv, about, accounting), wake)

    def watch(self, now: float) -> None:
        if not (self._looking and self._looking.is_done):
            return
        look, self._looking = self._looking.result(), None
        self._looked_at, self._has_looked = time.monotonic(), True
        self.is_missing = look.reply.code == client.NOT_FOUND
        self.error = look.reply.words if look.reply.code else None
        self._failures = self._failures + 1 if self.error else 0
        if self.error:  # which proves nothing about any job
            return
        self.rows, self.rows_as_of, self._accounts = look.rows, look.began, look.accounts
        self._doom(now)
        self.empty_since = None if self.leftovers() else look.began
        for agent in list(self._ledger.agents.values()):
            if agent.job in look.asked_about:
                self._judge(agent, look.rows.get(agent.job), now)
        for agent in [line.agent for line in self._post.lines.values() if line.agent.gone]:
            if agent.job not in look.rows or look.rows[agent.job].state in ENDED_STATES:
                self._post.read(agent, now)
                self._engine.agent_dead(agent)
        self._doom(now)

    def leftovers(self) -> list[JobRow]:
        return [row for row in self.rows.values() if row.state not in ENDED_STATES and not self._is_spared(row.key)]

    def waiting_for(self) -> list[str]:
        if self.error and not self.is_missing:
            return [f"Slurm to answer ({self.error}); running tasks carry on"]
        jobs = {agent.job for agent in self._ledger.agents.values() if self._post.silence(agent) is None}
        rows = [self.rows.get(job) for job in jobs]
        reasons = Counter(replies.in_plain_words(row.reason) if row and row.state == "PENDING" else "" for row in rows)
        return [
            f"{plural(count, 'job')} to start" + (f": {reason}" if reason else "") for reason, count in reasons.items()
        ]

    def _look(self, argv: list[str], about: set[str], accounting: list[str] | None) -> Look:
        """sacct is asked only how a job that left the queue unseen had ended, and need not answer."""
        began, reply = time.monotonic(), client.call(argv)
        accounts = replies.parse_accounts(client.call(accounting, deadline=5).out, self._prefix) if accounting else {}
        return Look(reply, replies.parse_queue(reply.out, self._prefix), about, began, accounts)

    def _is_due(self) -> bool:
        if self._looking or self.is_missing:
            return False
        waited = time.monotonic() - self._looked_at
        if self.look_within and not self._failures and (waited > self.look_within or not self._has_looked):
            return True
        if self.is_urgent or (self.look_within and self._failures):
            return waited > min(2**self._failures, 10) or not self._has_looked
        if waited < WHILE_IN_DOUBT:
            return False
        agents = self._ledger.agents.values()
        silences = [self._post.silence(agent) for agent in agents]
        if not self._has_looked and waited > FIRST_LOOK and silences and all(each is None for each in silences):
            return True
        is_in_doubt = (
            any(each is not None and each > 3 * self._backend.beat for each in silences)
            or any(self._missing[agent.id] for agent in agents)
            or any("id" not in self._ledger.jobs[agent.job] and agent.job not in self.in_flight for agent in agents)
            or self._backend.false_starts > 0
            or any(line.agent.gone and not line.agent.gone["dead"] for line in self._post.lines.values())
        )
        return waited > (min(WHILE_IN_DOUBT * (1 + self._failures), WHILE_WELL) if is_in_doubt else WHILE_WELL)

    def _doom(self, now: float) -> None:
        wanted = {agent.job for agent in self._ledger.agents.values()}
        self._doomed, patience = [], 0.5 if self._ledger.ending else EXIT_SECONDS
        for row in self.leftovers():
            agents = [self._ledger.departed.get(name) for name in self._ledger.jobs.get(row.key, {}).get("agents", ())]
            is_exiting = row.state == "RUNNING" and any(
                agent and agent.gone and agent.gone["dead"] and now - agent.gone["at"] < patience for agent in agents
            )
            if row.key not in wanted and row.state != "COMPLETING" and not is_exiting:
                self._doomed.append(row.id)

    def _judge(self, agent: Agent, row: JobRow | None, now: float) -> None:
        job = self._ledger.jobs[agent.job]
        if row and job.get("id") != row.id:
            self._engine.record({"t": "submitted", "job": agent.job, "id": row.id, "cluster": job.get("cluster")})
        self._post.read(agent, now)
        silence = self._post.silence(agent)
        if agent.gone or (silence is not None and silence < 2 * self._backend.beat):
            del self._missing[agent.id]  # a fresh heartbeat outranks whatever the queue says
            return
        self._missing[agent.id] = 0 if row else self._missing[agent.id] + 1
        if row is None:
            if self._missing[agent.id] >= 2:
                state = self._accounts.get(job.get("id", ""), "")
                self._ended(agent, state if state in ENDED_STATES else "", now)
        elif row.state in ENDED_STATES:
            self._ended(agent, row.state, now)
        elif row.state in ("PENDING", "REQUEUED", "REQUEUE_HOLD") and silence is not None:
            self._engine.agent_gone(agent, "preempted", "Slurm requeued its job", now, dead=False)
        elif row.state == "PENDING" and "launch failed" in row.reason.replace("_", " "):
            self._engine.agent_gone(agent, "not_started", f"Slurm held job {row.id}: {row.reason}", now)
        elif row.state == "PENDING" and replies.NEVER_STARTS.match(row.reason) and not self._ledger.ending:
            raise RunEnded(
                "refused",
                f"Slurm accepted a job for {job['stage']}, but will never start it: its reason is {row.reason}. "
                + replies.remedy_for(row.reason),
            )
        elif row.state == "RUNNING" and silence is None:
            if now - self._running_since.setdefault(agent.id, now) > START_SECONDS + self._backend.site.lost_after:
                self._engine.agent_gone(agent, "not_started", f"job {row.id} ran on {row.nodes} without a word", now)
        elif row.state == "RUNNING" and agent.node not in (replies.nodes_in(row.nodes) or [agent.node]) + [""]:
            self._engine.agent_gone(agent, "node_lost", f"Slurm took {agent.node} out of its job", now)

    def _ended(self, agent: Agent, state: str, now: float) -> None:
        job = self._ledger.jobs[agent.job]
        cause, why = replies.cause_of_end(state, self._backend.console_of(agent), len(agent.tasks))
        if "id" not in job and self._post.silence(agent) is None:
            cause, why = "not_started", "sbatch gave no clear answer, and no such job appeared in the queue"
        elif agent.up_at is None and cause != "preempted":
            cause, why = (
                "not_started",
                f"job {job.get('id')} " + (f"ended as {state}" if state else "was not in the queue"),
            )
        elif agent.leaving and cause == "node_lost":
            cause, why = agent.leaving["cause"], agent.leaving["why"]
        self._engine.agent_gone(agent, cause, why, now)
