"""Agents as the jobs of a batch scheduler: a pool of one-node jobs, or an array element for each task."""

from __future__ import annotations

from ..protocol import backend
from ..protocol.backend import Observation
from ..protocol.causes import EndKind
from ..protocol.messages import Departure
from .autoscale import Autoscaler
from .cluster import ClusterTopology
from .decisions import RunMustEnd
from .entities import AgentState
from .job_watch import JobWatch
from .provisioner import Parts, Provisioner
from .submissions import Submissions
from .succession import Succession
from .topology import too_big

PACE_EVERY = 0.5  # between decisions on how often to look at the queue


class BatchProvisioner(Provisioner):
    """Joins the autoscaler, submissions, the watch on the queue and the succession. It knows no one scheduler."""

    remedy = "`outlast doctor` checks that the nodes can reach the run folder and Python."

    def __init__(self, parts: Parts, cluster: ClusterTopology, host: str | None) -> None:
        super().__init__(parts)
        self._scheduler = cluster.scheduler
        self._autoscaler = Autoscaler(parts, cluster)
        self._submissions = Submissions(parts, cluster, is_on_a_node=host is not None)
        self._watch = JobWatch(parts, cluster.scheduler)
        self._succession = Succession(parts, cluster, host)
        self._interval: float | None = None
        self._next_pacing = 0.0

    def take_charge(self) -> None:
        state = self._state
        ids = {agent.job: state.jobs[agent.job].id for agent in state.agents.values()}
        self._out.tell_backend(backend.AdoptJobs(ids, state.cluster))
        if state.agents or state.lease > state.first_lease:
            self._out.tell_backend(backend.CheckQueue())

    def observe(self, observation: Observation) -> None:
        if isinstance(observation, backend.SubmitAnswered):
            self._submissions.answered(observation.answer)
        elif isinstance(observation, backend.QueueSeen):
            self._watch.seen(observation)
        elif isinstance(observation, backend.QueueUnavailable):
            self._watch.unavailable(observation)
        elif isinstance(observation, backend.StandbySettled):
            self._succession.settled(observation.after)
        self._next_pacing = 0

    def watch(self) -> None:
        self._succession.watch(may_leave=not self._submissions.is_busy)
        if self._out.now.steady >= self._next_pacing:
            self._next_pacing = self._out.now.steady + PACE_EVERY
            interval = self._watch.interval(set(self._submissions.jobs_in_flight()), self._false_starts > 0)
            if interval != self._interval:
                self._interval = interval
                self._out.tell_backend(backend.WatchQueue(interval))

    def review(self) -> None:
        submissions = self._submissions
        self._refuse_misfits()
        if order := self._autoscaler.review(submissions.is_ready, submissions.at_quota):
            submissions.submit(order)
        elif submissions.cannot_submit and not self._state.agents and self._queues.active():
            raise RunMustEnd(
                EndKind.STOPPED,
                f"The login node's coordinator died, and nodes cannot submit jobs here ({submissions.cannot_submit}). "
                "What fitted has been done; run again to resume.",
            )

    def agent_left(self, agent: AgentState, departure: Departure) -> None:
        super().agent_left(agent, departure)
        state, job = self._state, self._state.jobs[agent.job]
        self._watch.forget(agent)
        if not agent.is_dead and agent.node:
            self._submissions.lost_node(agent.node)
            self._out.tell_backend(backend.CheckQueue())
        if job.id:
            self._submissions.a_job_ended()
        if not any(name in state.agents for name in job.order.agents):
            self._out.tell_backend(backend.EndJob(agent.job, is_exiting=agent.is_dead))

    def is_suspended(self, agent: AgentState) -> bool:
        return self._watch.is_suspended(agent)

    def wind_down(self) -> bool:
        return bool(self._state.jobs) and super().wind_down()

    def waiting_for(self) -> list[str]:
        trouble = self._submissions.trouble
        return self._watch.waiting_for() + ([trouble] if trouble and self._queues.active() else [])

    def _refuse_misfits(self) -> None:
        """The site's options can make a job smaller than the task that it was asked for."""
        for agent in self._state.agents.values():
            order = self._state.jobs[agent.job].order
            stage = self._state.stages.get(order.stage)
            if stage and order.size and agent.up_at and not agent.used and not agent.capacity.holds(order.size):
                where = f"{self._scheduler} gave its job {agent.capacity.describe()}"
                raise RunMustEnd(EndKind.REFUSED, too_big(stage.spec, order.size, where, "Check the site's `options`"))
