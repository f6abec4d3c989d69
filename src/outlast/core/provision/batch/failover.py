"""Seeing to it that some job is always there to take over from this coordinator.

Any agent's guardian can, so a standby job is needed in two cases only: while the run has no job at all, and when the
coordinator itself lives in one of the run's jobs, because the login node's has died.
"""

from __future__ import annotations

from ....protocol.backend import DropStandby, KeepStandby, job_of
from ...decisions import HandOver
from ..provisioner import Parts
from . import sizing, tuning
from .cluster import ClusterTopology


class Failover:
    """Has a standby job kept where one is needed. Inside a job that has no other use, it moves out."""

    def __init__(self, parts: Parts, cluster: ClusterTopology, host: str | None) -> None:
        self._out, self._queues, self._state = parts.out, parts.queues, parts.out.state
        self._cluster, self._placement = cluster, parts.placement
        self._own_job = job_of(host) if host else None
        self._anchor = self._own_job  # the job that the standby follows
        self._settled_behind: str | None = None
        self._alone_since: float | None = None
        self._is_like_a_task = False  # since the site refused a smaller one
        self._wanted: KeepStandby | DropStandby = DropStandby()

    def settled(self, after: str) -> None:
        self._settled_behind = after

    def refused(self, words: str) -> None:
        if isinstance(self._wanted, DropStandby):
            return
        self._is_like_a_task = True
        larger = self._standby()
        if larger.request.capacity != self._wanted.request.capacity:
            self._want(larger)
        else:
            self._out.note(
                f"{self._cluster.scheduler} refused the standby job ({words}). "
                "If the coordinator and all of the run's jobs die together, run it again."
            )

    def watch(self, may_leave: bool) -> None:
        if self._state.ending:
            self._want(DropStandby())
        elif self._own_job:
            self._watch_from_a_job(may_leave)
        elif self._time_alone(self._is_between_jobs()) > tuning.SHORT_GAP:
            self._keep_standby()
        else:
            self._want(DropStandby())

    def _watch_from_a_job(self, may_leave: bool) -> None:
        state = self._state
        is_alone = not any(agent.job == self._own_job for agent in state.agents.values())
        alone_for, successor = self._time_alone(is_alone), None
        if is_alone and may_leave:
            others = [agent for agent in state.agents.values() if state.jobs[agent.job].id]
            busy = [agent for agent in others if agent.tasks]
            if others and alone_for > (tuning.LEAST_STAY if busy else tuning.LEAST_STAY_WHILE_IDLE):
                successor = (busy or others)[0].job
        if successor is None:
            self._anchor = self._own_job
        elif self._anchor == self._own_job:
            self._anchor = successor
        self._keep_standby()
        # With no other job to move to, it moves into the standby, which is the smallest that the site takes.
        is_in_a_large_job = self._own_job in state.jobs and not state.agents and not self._is_any_job_due()
        moves_to_standby = may_leave and is_in_a_large_job and alone_for > tuning.SHORT_GAP and self._only_waits()
        if (successor or moves_to_standby) and self._settled_behind == self._anchor:
            self._out.issue(HandOver())

    def _only_waits(self) -> bool:
        """For the user. Work on files, such as a merge, would have to start again."""
        return bool(self._queues.held_count) and not self._state.plan.held_open

    def _is_between_jobs(self) -> bool:
        """As during a long merge. A program that holds its run open would die with the login node anyway."""
        state = self._state
        if state.agents or state.plan.held_open or self._is_any_job_due():
            return False
        return bool(state.jobs) or any(queue.stage.is_early for queue in self._queues.active())

    def _is_any_job_due(self) -> bool:
        """Not while an outage holds the work, its time has not come, or every node is paused."""
        placement = self._placement
        return any(
            queue.room
            and (queue.fresh_count or any(map(placement.needs_a_job, queue.retries)))
            and not placement.supply.is_exhausted(queue.stage.spec, queue.size, counts_paused=True)
            for queue in self._queues.active()
        )

    def _time_alone(self, is_alone: bool) -> float:
        now = self._out.now.steady
        if not is_alone:
            self._alone_since = None
            return 0
        if self._alone_since is None:
            self._alone_since = now
        return now - self._alone_since

    def _keep_standby(self) -> None:
        if isinstance(self._wanted, DropStandby) or self._wanted.after != self._anchor:
            self._want(self._standby())

    def _standby(self) -> KeepStandby:
        request = sizing.standby_request(self._cluster, self._state.plan.stages[0], self._is_like_a_task)
        return KeepStandby(request._replace(label=self._state.plan.name), self._anchor)

    def _want(self, command: KeepStandby | DropStandby) -> None:
        if command != self._wanted:
            self._wanted, self._settled_behind = command, None
            self._out.tell_backend(command)
