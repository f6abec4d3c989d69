"""Starting a batch script's job again, so that the script finds what it has saved under the job's id."""

from __future__ import annotations

from ....protocol import backend
from ....protocol.causes import Cause, Reason
from ....protocol.facts import JobRequeued
from ....protocol.messages import Departure
from ...decisions import OpenChannel
from ...state.records import WAITING, AgentState
from ..provisioner import Parts
from .cluster import ClusterTopology
from .exclusions import Exclusions

_TAKEN_AWAY = (Cause.PREEMPTED, Cause.NODE_LOST, Cause.NODE_FAULT)


class Requeues:
    """The scheduler may requeue a job by itself. But only the retry policy says whether the task runs again."""

    def __init__(self, parts: Parts, cluster: ClusterTopology, exclusions: Exclusions) -> None:
        self._out, self._state = parts.out, parts.out.state
        self._cluster, self._exclusions = cluster, exclusions
        self.just_asked: set[str] = set()  # jobs. A listing that is already on its way shows their last start

    def take_charge(self) -> None:
        """The last coordinator may have died before it had asked."""
        for agent in self._state.agents.values():
            if agent.up_at is None and agent.reserved_for is not None:
                self._ask(agent.job, agent.reserved_for)

    def after_departure(self, agent: AgentState, departure: Departure) -> bool:
        """Whether its job is requeued, and so is not over."""
        state, job, task = self._state, self._state.jobs[agent.job], agent.reserved_for
        if task is None or not self._waits_for(task, agent):
            return False
        if not (job.id and (departure.reason is Reason.REQUEUED or departure.cause in _TAKEN_AWAY)):
            self._out.note(
                f"{state.ids[task]} could not keep job {job.id} ({departure.why}), and gets a new one. "
                "It will not find what it has saved under $SLURM_JOB_ID."
            )
            return False
        retry_state = state.retry_states[task]
        shunned = retry_state.avoid if retry_state.needs_other_node else ()
        excluded = self._exclusions.for_new_job(state.spec(task), state.size(task), 1, shunned)
        name = backend.requeued_agent(agent.job, len(job.requeues) + 1)
        restarts = agent.hello.restarts if agent.hello else job.requeues[-1].restarts + 1
        self._out.record(JobRequeued(agent.job, name, task, restarts, self._out.now.wall, list(excluded)))
        self._out.issue(OpenChannel(state.agents[name]))
        self._ask(agent.job, task)
        return True

    def _waits_for(self, task: int, agent: AgentState) -> bool:
        state, retry_state = self._state, self._state.retry_states.get(task)
        is_to_run = state.status[task] == WAITING and state.may_run(task) and not state.ending
        return is_to_run and retry_state is not None and retry_state.keeps_job_of == agent.id

    def _ask(self, job: str, task: int) -> None:
        self.just_asked.add(job)
        fact, options = self._state.jobs[job].requeues[-1], self._cluster.options(self._state.spec(task))
        self._out.tell_backend(backend.RequeueJob(job, fact.restarts, tuple(fact.excluded), options))
