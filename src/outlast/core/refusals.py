"""What to make of a job that the scheduler will not run: ask for less, wait, or end the run."""

from __future__ import annotations

from ..base.text import duration
from ..protocol.backend import Obstacle
from ..protocol.facts import JobOrdered
from .cluster import ClusterTopology
from .decisions import Recorder
from .durations import shortest_for
from .site_limits import JobKind, Shape


class Refusals:
    """Teaches `SiteLimits` by each job's fate, and tells the user once of each limit that it finds."""

    def __init__(self, out: Recorder, cluster: ClusterTopology) -> None:
        self._out, self._state, self._cluster = out, out.state, cluster
        self._told: set[tuple[str, Obstacle]] = set()

    def take_charge(self) -> None:
        """Learn from the jobs of earlier coordinators of this run."""
        state = self._state
        for job in state.jobs.values():
            if job.id and job.order.at >= state.began:
                self.accepted(job.order)
                if state.agent(job.order.agents[0]).up_at is not None:
                    self.started(job.order)

    def may_pass(self, order: JobOrdered, obstacle: Obstacle | None) -> bool:
        """Words that we do not know, of a kind of job that has been taken before, may be a fault of the moment."""
        kind = self._kind(order)
        return obstacle is Obstacle.UNKNOWN and kind is not None and self._cluster.limits.has_accepted(kind)

    def accepted(self, order: JobOrdered) -> None:
        if kind := self._kind(order):
            self._cluster.limits.accepted(kind, _shape(order))

    def started(self, order: JobOrdered) -> None:
        if kind := self._kind(order):
            self._cluster.limits.started(kind, _shape(order))

    def may_ask_for_less(self, order: JobOrdered, obstacle: Obstacle | None, words: str) -> bool:
        """If so, the next job for its tasks is smaller or shorter."""
        kind, cluster = self._kind(order), self._cluster
        if kind is None:
            return True  # it was asked for by an earlier recipe
        if order.least_life:  # it was only a spare, and differs from the others in just that
            cluster.limits.takes_least_time = False
            return True
        if obstacle is None:
            return False
        shortest = shortest_for(cluster, self._state.stages[order.stage].spec, kind.size, order.once)
        less = cluster.limits.refused(kind, _shape(order), obstacle, shortest, self._out.now.steady)
        if less in (Obstacle.SIZE, Obstacle.TIME) and (order.stage, less) not in self._told:
            self._told.add((order.stage, less))
            what = f"of {duration(order.life or 0)}" if less is Obstacle.TIME else "so large"
            how = "shorter" if less is Obstacle.TIME else "smaller"
            self._out.note(f"{cluster.scheduler} runs no job {what} for {order.stage} ({words}); trying {how} ones.")
        return less is not None

    def is_pool_at_work(self, order: JobOrdered) -> bool:
        """Whether other jobs are running such tasks, which a refusal must not stop."""
        return order.size is not None and any(
            bool(agent.tasks) if agent.once else agent.capacity.holds(order.size)
            for agent in self._state.agents.values()
            if agent.pool == order.pool and agent.up_at is not None
        )

    def _kind(self, order: JobOrdered) -> JobKind | None:
        stage = self._state.stages.get(order.stage)
        return self._cluster.kind(stage.spec, order.size) if stage and order.size else None


def _shape(order: JobOrdered) -> Shape:
    return Shape(order.slots, order.life or 0)
