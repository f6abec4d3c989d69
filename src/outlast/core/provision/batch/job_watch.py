"""What the scheduler's queue says of our agents: which of them have lost their jobs, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from ....base.text import plural
from ....protocol.backend import WAITING_PHASES, JobEnd, JobEndKind, JobPhase, JobStatus, QueueSeen, QueueUnavailable
from ....protocol.causes import Cause, Reason
from ....protocol.facts import JobSubmitted
from ....protocol.messages import Departure
from ...state.records import AgentState
from ..provisioner import Parts
from . import tuning
from .cluster import ClusterTopology


class JobWatch:
    """Gives up on agents whose jobs have ended. A fresh heartbeat outranks whatever the queue says."""

    def __init__(self, parts: Parts, cluster: ClusterTopology) -> None:
        self._out, self._fleet, self._state = parts.out, parts.fleet, parts.out.state
        self._scheduler = cluster.scheduler
        self._start_seconds = tuning.PROLOG_SECONDS if cluster.has_prolog else tuning.START_SECONDS
        self._jobs: dict[str, JobStatus] = {}
        self._missing: dict[str, int] = {}  # polls in a row that an agent's job was not in
        self._running_since: dict[str, float] = {}
        self._error: QueueUnavailable | None = None
        self._all_silent_since: float | None = None

    def unavailable(self, error: QueueUnavailable) -> None:
        self._error = error

    def seen(self, listing: QueueSeen) -> None:
        self._error, self._jobs = None, listing.jobs
        agents = [agent for agent in self._state.agents.values() if agent.job in listing.asked_about]
        tasks_of: dict[str, set[int]] = {}
        for agent in agents:
            if agent.job in listing.ends:
                tasks_of.setdefault(agent.job, set()).update(agent.tasks)
        for agent in agents:
            self._learn_id(agent.job)
            if self._has_lost_its_job(agent):
                end = listing.ends.get(agent.job, JobEnd(JobEndKind.OTHER, ""))
                self._place_the_unstarted(agent, end)
                self._fleet.lose(agent, self._departure(agent, end, len(tasks_of.get(agent.job, ()))))
            elif status := listing.jobs.get(agent.job):
                self._judge(agent, status)
        for agent in list(self._state.unconfirmed.values()):
            if agent.job not in listing.being_requeued:
                self._look_for_proof(agent, listing.jobs.get(agent.job))

    def started_again(self, agent: AgentState) -> None:
        """A job is requeued only once its earlier start is over."""
        if self._state.jobs[agent.job].requeues:
            for earlier in [each for each in self._state.unconfirmed.values() if each.job == agent.job]:
                self._fleet.confirm_dead(earlier)

    def _look_for_proof(self, agent: AgentState, status: JobStatus | None) -> None:
        """That an agent which has been given up is dead."""
        missing = self._missing.pop(agent.id, 0) + 1
        is_requeued = status is not None and status.phase in WAITING_PHASES and self._state.jobs[agent.job].requeues
        if is_requeued or (status.phase is JobPhase.ENDED if status else missing >= tuning.POLLS_TO_BE_MISSING):
            self._fleet.confirm_dead(agent)
        elif status is None:  # a controller that has just restarted may list nothing
            self._missing[agent.id] = missing

    def forget(self, agent: AgentState) -> None:
        self._missing.pop(agent.id, None)
        self._running_since.pop(agent.id, None)

    def is_suspended(self, agent: AgentState) -> bool:
        return agent.job in self._jobs and self._jobs[agent.job].phase is JobPhase.SUSPENDED

    def is_in_doubt(self, in_flight: Collection[str]) -> bool:
        """Whether the queue may soon have something to tell."""
        state, agents = self._state, self._state.agents.values()
        silences = [self._fleet.silence(agent) for agent in agents]
        is_any_quiet = any(silence and silence > tuning.DOUBTFUL_BEATS * state.plan.site.beat for silence in silences)
        is_any_unplaced = any(not state.jobs[agent.job].id and agent.job not in in_flight for agent in agents)
        is_any_missing = not self._missing.keys().isdisjoint(state.agents)
        return is_any_quiet or is_any_unplaced or is_any_missing or bool(state.unconfirmed)

    def waiting_for(self, pool: str | None = None) -> list[str]:
        """For `status`: what one pool's jobs wait for, or all."""
        if self._all_silent_since:
            return ["any node to report. Their jobs are running, so the filesystem may be down; tasks carry on"]
        if self._error and not self._error.is_for_good:
            return [f"{self._scheduler} to answer ({self._error.words}); running tasks carry on"]
        agents = self._state.agents.values()
        reasons: Counter[str] = Counter()
        for job in {agent.job for agent in agents if agent.heard_at is None and pool in (None, agent.pool)}:
            status = self._jobs.get(job)
            if status and status.phase is JobPhase.RUNNING:
                reasons[": it has its nodes, and is being launched"] += 1
            else:
                reasons[f": {status.explanation}" if status and status.phase is JobPhase.PENDING else ""] += 1
        return [f"{plural(count, 'job')} to start{reason}" for reason, count in sorted(reasons.items())]

    def excuse_common_silence(self) -> None:
        """Several nodes at once, whose jobs run on, have more likely lost the filesystem than their lives."""
        started = [agent for agent in self._state.agents.values() if agent.up_at is not None]
        if len({agent.node for agent in started}) <= 1 or not all(map(self._fleet.is_quiet, started)):
            self._all_silent_since = None
            return
        self._all_silent_since = self._all_silent_since or self._out.now.steady
        if self._out.now.steady - self._all_silent_since < self._state.plan.site.outage:
            for agent in started:
                self._fleet.excuse(agent)

    def _place_the_unstarted(self, agent: AgentState, end: JobEnd) -> None:
        """A job's script runs on its first node. One whose node has died is the scheduler's own business."""
        status = self._jobs.get(agent.job)
        if status and status.nodes and agent.id == agent.job and end.kind is JobEndKind.FAILED:
            agent.landed_on = agent.landed_on or status.nodes[0]

    def _learn_id(self, key: str) -> None:
        job, status = self._state.jobs[key], self._jobs.get(key)
        if status and job.id != status.id:
            self._out.record(JobSubmitted(key, status.id, status.cluster))

    def _is_fresh(self, agent: AgentState) -> bool:
        silence = self._fleet.silence(agent)
        return silence is not None and silence < tuning.FRESH_BEATS * self._state.plan.site.beat

    def _has_lost_its_job(self, agent: AgentState) -> bool:
        status, missing = self._jobs.get(agent.job), self._missing.pop(agent.id, 0)
        if self._is_fresh(agent):
            return False
        if status:
            return status.phase is JobPhase.ENDED
        self._missing[agent.id] = missing + 1
        return missing + 1 >= tuning.POLLS_TO_BE_MISSING

    def _judge(self, agent: AgentState, status: JobStatus) -> None:
        """For an agent whose job is still in the queue."""
        if self._is_fresh(agent):
            return
        if agent.heard_at is None:
            self._judge_unstarted(agent, status)
        elif status.phase in WAITING_PHASES:
            self._fleet.lose(agent, Departure(Cause.PREEMPTED, f"{self._scheduler} requeued its job"), is_dead=False)
        elif status.phase is JobPhase.RUNNING and agent.node and status.nodes and agent.node not in status.nodes:
            self._fleet.lose(agent, Departure(Cause.NODE_LOST, f"{self._scheduler} took {agent.node} out of its job"))

    def _judge_unstarted(self, agent: AgentState, status: JobStatus) -> None:
        now = self._out.now.steady
        if status.phase is JobPhase.LAUNCH_FAILED:
            why = f"{self._scheduler} held job {status.id}: {status.reason}"
            self._fleet.lose(agent, Departure(Cause.NOT_STARTED, why))
        elif status.phase is JobPhase.RUNNING:
            waited = now - self._running_since.setdefault(agent.id, now)
            if waited > self._start_seconds + self._state.plan.site.lost_after:
                why = f"job {status.id} ran on {','.join(status.nodes)}, but its agent never reported"
                agents = self._state.jobs[agent.job].order.agents
                agent.landed_on = dict(zip(agents, status.nodes, strict=False)).get(agent.id, "")
                self._fleet.lose(agent, Departure(Cause.NOT_STARTED, why))

    def _departure(self, agent: AgentState, end: JobEnd, tasks: int) -> Departure:
        """For an agent whose job ended without its last word."""
        job, departure = self._state.jobs[agent.job], self._meaning_of(end, tasks)
        if job.id is None and agent.heard_at is None:
            why = f"{self._scheduler} gave no clear answer to a submission, and no such job appeared in the queue"
            return Departure(Cause.NOT_STARTED, why)
        if agent.up_at is None and departure.cause is not Cause.PREEMPTED:
            how = f"ended as {end.state}" if end.state else "was not in the queue"
            if end.kind is JobEndKind.FAILED and end.wrote_nothing and agent.heard_at is None:
                how += " and wrote nothing, so its node most likely cannot see the run folder"
                return Departure(Cause.NOT_STARTED, f"job {job.id} {how}", Reason.FOLDER_UNSEEN)
            return Departure(Cause.NOT_STARTED, f"job {job.id} {how}")
        if agent.leaving and departure.cause is Cause.NODE_LOST:
            return agent.leaving
        if end.kind is JobEndKind.TIME_LIMIT and any(self._state.spec(task).body.has_own_job for task in agent.tasks):
            return Departure(Cause.TIMEOUT, "its job reached its time limit")
        return departure

    def _meaning_of(self, end: JobEnd, tasks: int) -> Departure:
        if end.kind is JobEndKind.OUT_OF_MEMORY:
            cause = Cause.OOM if tasks == 1 else Cause.NODE_LOST  # with several there is no telling which one it was
            return Departure(cause, f"{self._scheduler} killed its job for using too much memory")
        if end.kind is JobEndKind.PREEMPTED:
            return Departure(Cause.PREEMPTED, f"{self._scheduler} preempted its job")
        if end.kind is JobEndKind.TIME_LIMIT:
            return Departure(Cause.PREEMPTED, "its allocation ended", Reason.ALLOCATION_ENDED)
        why = f"{self._scheduler} says that its job is {end.state}" if end.state else "its job left the queue"
        return Departure(Cause.NODE_LOST, why)
