"""What to make of a job that the scheduler will not run: ask for less, or ask again later.

A refusal holds up only the tasks that the job was for. It ends the run when it has lasted, and nothing else is left.
"""

from __future__ import annotations

import math

from ....base.backoff import exponential
from ....base.text import duration
from ....protocol.backend import Obstacle, Rejected
from ....protocol.causes import EndKind
from ....protocol.facts import JobOrdered
from ...scheduling.ready import ReadyQueue, Refusal
from ..provisioner import Parts
from . import tuning
from .cluster import ClusterTopology
from .limits import JobKind, Shape
from .walltime import shortest_for

_CANNOT_SUBMIT = (
    "The login node's coordinator died, and nodes cannot submit jobs here ({words}). "
    "The jobs that were running have done what they could. Run again to resume."
)


class Refusals:
    """Teaches `Limits` by each job's fate, and tells the user once of each limit that it finds."""

    def __init__(self, parts: Parts, cluster: ClusterTopology) -> None:
        self._out, self._state, self._queues, self._cluster = parts.out, parts.out.state, parts.queues, cluster
        self._is_under_way = False  # some job has started
        self._told: set[tuple[str, Obstacle]] = set()

    def take_charge(self) -> None:
        """Learn from the jobs of earlier coordinators of this run."""
        state = self._state
        for job in state.jobs.values():
            if job.id and job.order.at >= state.began:
                self.accepted(job.order)
                if state.agent(job.order.agents[0]).up_at is not None:
                    self.started(job.order)

    def accepted(self, order: JobOrdered) -> None:
        if kind := self._kind(order):
            self._cluster.limits.accepted(kind, _shape(order))
        for queue in self._queues_of(order):
            if queue.refusal and queue.refusal.is_at_submission:
                queue.refusal = None

    def started(self, order: JobOrdered) -> None:
        self._is_under_way = True
        if kind := self._kind(order):
            self._cluster.limits.started(kind, _shape(order))
        for queue in self._queues_of(order):
            if queue.refusal and not queue.refusal.is_at_submission and order.at > queue.refusal.at:
                queue.refusal = None

    def rejected(self, order: JobOrdered, answer: Rejected, is_from_a_node: bool) -> None:
        """Unknown words, for a kind of job that has been taken before, are never final."""
        kind, patience = self._kind(order), tuning.KNOWN_REFUSAL_LASTS if self._is_under_way else 0
        if answer.obstacle is Obstacle.UNKNOWN:
            patience = tuning.UNKNOWN_REFUSAL_LASTS if self._is_under_way else tuning.KNOWN_REFUSAL_LASTS
            if kind and self._cluster.limits.has_accepted(kind) and not is_from_a_node:
                patience = math.inf
        waiting = f"{self._cluster.scheduler} to take a job for {order.stage} ({answer.words})"
        message, end = self._cluster.refusal(order.stage, answer), EndKind.REFUSED
        if is_from_a_node:
            message, end = _CANNOT_SUBMIT.format(words=answer.words), EndKind.STOPPED
        self._refuse(order, message, waiting, patience, is_at_submission=True, end=end)

    def never_runs(self, order: JobOrdered, message: str, waiting: str) -> None:
        """For a job that was taken, and is of no use."""
        self._refuse(
            order, message, waiting, tuning.KNOWN_REFUSAL_LASTS if self._is_under_way else 0, is_at_submission=False
        )

    def too_small(self, order: JobOrdered, message: str, waiting: str) -> None:
        self._refuse(order, message, waiting, 0, is_at_submission=False)

    def waiting_for(self, queues: list[ReadyQueue]) -> list[str]:
        return list({queue.refusal.waiting: None for queue in queues if queue.refusal})

    def _refuse(
        self,
        order: JobOrdered,
        message: str,
        waiting: str,
        patience: float,
        is_at_submission: bool,
        end: EndKind = EndKind.REFUSED,
    ) -> None:
        now = self._out.now
        for queue in self._queues_of(order):
            refusal = queue.refusal = queue.refusal or Refusal(now.steady)
            if now.steady < refusal.not_before:  # another element of the same array
                continue
            refusal.message, refusal.waiting, refusal.is_at_submission = message, waiting, is_at_submission
            refusal.end = end
            is_final = refusal.is_final = now.steady - refusal.since >= patience
            pause = (
                tuning.LONGEST_PAUSE
                if is_final
                else exponential(tuning.FIRST_PAUSE, refusal.tries, tuning.LONGEST_PAUSE)
            )
            refusal.not_before, refusal.at, refusal.tries = now.steady + pause, now.wall, refusal.tries + 1

    def _queues_of(self, order: JobOrdered) -> list[ReadyQueue]:
        queues = (queue for queue in self._queues.every() if queue.stage.spec.name == order.stage)
        return [queue for queue in queues if queue.size == order.size]

    def ask_for_less(self, order: JobOrdered, obstacle: Obstacle | None, words: str) -> bool:
        """Make the next job for its tasks smaller or shorter. False if that cannot be done, or would not help."""
        kind, cluster = self._kind(order), self._cluster
        if kind is None:
            return True  # it was asked for by an earlier recipe
        if order.min_walltime:  # it was only a backfill job, and differs from the others in just that
            cluster.limits.takes_least_time = False
            return True
        if obstacle is None or self._state.stages[order.stage].spec.body.has_own_job:
            return False
        shortest = shortest_for(cluster, self._state.stages[order.stage].spec, kind.size, order.once)
        less = cluster.limits.refused(kind, _shape(order), obstacle, shortest, self._out.now.steady)
        if less in (Obstacle.SIZE, Obstacle.TIME) and (order.stage, less) not in self._told:
            self._told.add((order.stage, less))
            what = f"of {duration(order.walltime or 0)}" if less is Obstacle.TIME else "so large"
            how = "shorter" if less is Obstacle.TIME else "smaller"
            self._out.note(f"{cluster.scheduler} runs no job {what} for {order.stage} ({words}); trying {how} ones.")
        return less is not None

    def _kind(self, order: JobOrdered) -> JobKind | None:
        stage = self._state.stages.get(order.stage)
        return self._cluster.kind(stage.spec, order.size) if stage and order.size else None


def _shape(order: JobOrdered) -> Shape:
    return Shape(order.slots, order.walltime or 0)
