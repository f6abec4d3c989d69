"""Agents as the jobs of a batch scheduler: a pool of one-node jobs, or an array element for each task."""

from __future__ import annotations

from ....protocol import backend
from ....protocol.backend import JobPhase, JobRef, JobStatus, Observation
from ....protocol.causes import Cause
from ....protocol.facts import JobOrdered
from ....protocol.messages import Departure
from ...scheduling.ready import ReadyQueue
from ...scheduling.topology import too_big
from ...state.records import AgentState
from ..provisioner import Parts, Provisioner
from .autoscale import Autoscaler, Order
from .cluster import ClusterTopology
from .early_looks import EarlyLooks
from .exclusions import Exclusions
from .failover import Failover
from .grants import Grants
from .job_watch import JobWatch
from .ladder import Ladder
from .refusals import Refusals
from .renewal import Renewal
from .submissions import Submissions

# After a false start the next job waits for this share of the time that they have gone on, up to that many seconds.
SHARE_OF_FALSE_STARTS, LONGEST_PAUSE = 0.25, 60.0
PACE_EVERY = 0.5  # between decisions on how often to poll the queue


class BatchProvisioner(Provisioner):
    """Joins the autoscaler, submissions, the watch on the queue and the succession. It knows no one scheduler."""

    remedy = "`outlast doctor` checks that the nodes can reach the run folder and Python."

    def __init__(self, parts: Parts, cluster: ClusterTopology, host: str | None) -> None:
        super().__init__(parts)
        self._scheduler, self._limits = cluster.scheduler, cluster.limits
        self._ladder = Ladder(parts.out)
        self._autoscaler = Autoscaler(parts, cluster, self._ladder)
        self._refusals = Refusals(parts, cluster)
        self._exclusions = Exclusions(parts, cluster)
        self._submissions = Submissions(parts, cluster, self._refusals, self._exclusions, is_on_a_node=host is not None)
        self._watch = JobWatch(parts, cluster)
        self._early_looks = EarlyLooks(parts.out, self._ladder)
        self._grants = Grants(parts.out)
        self._renewal = Renewal(parts, cluster, self._ladder)
        self._failover = Failover(parts, cluster, host)
        self._interval: float | None = None
        self._next_pacing = 0.0

    def take_charge(self) -> None:
        state = self._state
        jobs = {agent.job: state.jobs[agent.job] for agent in state.agents.values()}
        refs = {key: JobRef(job.id, job.cluster) for key, job in jobs.items()}
        self._out.tell_backend(backend.AdoptJobs(refs, state.clusters))
        self._refusals.take_charge()
        if state.agents or state.lease > state.first_lease:
            self._out.tell_backend(backend.CheckQueue())

    def observe(self, observation: Observation) -> None:
        if isinstance(observation, backend.SubmitAnswered):
            self._answered(observation.answer)
        elif isinstance(observation, backend.QueueSeen):
            self._seen(observation)
        elif isinstance(observation, backend.QueueUnavailable):
            self._watch.unavailable(observation)
        elif isinstance(observation, backend.ExclusionsStand):
            self._exclusions.not_changed(observation.jobs)
            self._early_looks.soon()
        elif isinstance(observation, backend.StandbySettled):
            self._failover.settled(observation.after)
        elif isinstance(observation, backend.StandbyRefused):
            self._failover.refused(observation.words)
        self._next_pacing = 0

    def watch(self) -> None:
        self._failover.watch(may_leave=not self._submissions.is_busy)
        self._early_looks.watch()
        if self._out.now.steady >= self._next_pacing:
            self._next_pacing = self._out.now.steady + PACE_EVERY
            self._watch.excuse_common_silence()
            if self._exclusions.have_changed():
                self._early_looks.soon()
            interval = self._watch.interval(set(self._submissions.jobs_in_flight()), self._false_starts > 0)
            if interval != self._interval:
                self._interval = interval
                self._out.tell_backend(backend.WatchQueue(interval))

    def review(self) -> None:
        submissions = self._submissions
        self._refuse_misfits()
        self._limits.forget_guesses(self._out.now.steady)
        if order := self._autoscaler.review(submissions.is_ready, submissions.at_quota, submissions.has_met_quota):
            self._submit(order)

    def agent_arrived(self, agent: AgentState) -> None:
        order = self._state.jobs[agent.job].order
        self._ladder.arrived(agent)
        self._renewal.arrived(agent)
        self._refusals.started(order)
        self._grants.tell(agent)
        stage = self._state.stages.get(order.stage)
        specs = [stage.spec, *stage.variants.values()] if stage else []
        plans_by_its_end = not agent.once or any(spec.checkpoint or spec.body.has_own_job for spec in specs)
        if order.min_walltime:
            self._early_looks.at_once()
        elif plans_by_its_end and not self._grants.is_known(agent):
            self._early_looks.soon()

    def agent_left(self, agent: AgentState, departure: Departure) -> None:
        super().agent_left(agent, departure)
        state, job = self._state, self._state.jobs[agent.job]
        self._watch.forget(agent)
        self._ladder.spares.pop(agent.job, None)
        if not agent.is_dead and agent.node:
            self._exclusions.lost_node(agent.node)
            self._out.tell_backend(backend.CheckQueue())
        if departure.cause is Cause.NOT_STARTED and agent.landed_on not in state.node_history.out_of_service:
            failing_for = self._out.now.steady - self._false_starts_since
            self._submissions.put_off(min(failing_for * SHARE_OF_FALSE_STARTS, LONGEST_PAUSE))
        if job.id:
            self._submissions.a_job_ended()
        if job.id and agent.heard_at is None and not state.ending:
            self._early_looks.soon()  # only a job that has just been seen is cancelled
        if not any(name in state.agents for name in job.order.agents):
            self._out.tell_backend(backend.EndJob(agent.job, is_exiting=agent.is_dead))

    def is_suspended(self, agent: AgentState) -> bool:
        return self._watch.is_suspended(agent)

    def shut_down(self) -> bool:
        return bool(self._state.jobs) and super().shut_down()

    def waiting_for(self) -> list[str]:
        trouble = self._submissions.trouble
        queues = self._queues.active()
        waits = [*self._watch.waiting_for(), *self._refusals.waiting_for(queues), *super().waiting_for()]
        return waits + ([trouble] if trouble and queues else [])

    def waits_of(self, queue: ReadyQueue) -> list[str]:
        waits = self._watch.waiting_for(queue.pool) + self._refusals.waiting_for([queue])
        if self._submissions.trouble:
            waits.append(self._submissions.trouble)
        if limit := self._autoscaler.limits_met.get(queue.pool):
            waits.append(f"room in the run's jobs, since it has asked for {limit}")
        return waits

    def _submit(self, order: Order) -> None:
        request = order.sized.request._replace(label=self._state.plan.name)
        self._submissions.submit(order._replace(sized=order.sized._replace(request=request)))
        if order.spare:
            self._ladder.spares.update(dict.fromkeys(self._submissions.jobs_in_flight(), order.spare))

    def _answered(self, answer: backend.SubmitAnswer) -> None:
        order = self._state.jobs[self._submissions.jobs_in_flight()[0]].order
        self._submissions.answered(answer)
        if isinstance(answer, backend.Submitted):
            self._early_looks.submitted(order.pool, order.once)

    def _seen(self, look: backend.QueueSeen) -> None:
        self._watch.seen(look)
        self._grants.seen(look)
        for key in dict.fromkeys(agent.job for agent in self._state.agents.values() if agent.heard_at is None):
            if key in look.jobs and not self._state.ending:
                self._judge_waiting(self._state.jobs[key].order, look.jobs[key])
        self._ladder.seen(look)
        if not self._state.ending:
            self._renewal.seen(look, self._submissions.at_quota, self._autoscaler.limits_met)
            self._exclusions.seen(look)
        self._early_looks.seen(look)

    def _judge_waiting(self, order: JobOrdered, status: JobStatus) -> None:
        """Withdraw a job that can never start. One that perhaps cannot is withdrawn only to ask for less."""
        if status.phase is not JobPhase.NEVER_STARTS and not status.is_over_a_limit:
            return
        if not self._refusals.ask_for_less(order, status.obstacle, status.reason):
            if status.is_over_a_limit:
                return
            message = (
                f"{self._scheduler} accepted a job for {order.stage}, but will never start it: its reason is "
                f"{status.reason}. {status.explanation}"
            )
            self._refusals.never_runs(order, message, f"{self._scheduler} to start more of its jobs ({status.reason})")
        for name in order.agents:
            if agent := self._state.agents.get(name):
                self._fleet.dismiss(agent, f"{self._scheduler} would not start its job")

    def _refuse_misfits(self) -> None:
        """The site's options can make a job smaller than the task that it was asked for."""
        for agent in list(self._state.agents.values()):
            order, hello = self._state.jobs[agent.job].order, agent.hello
            stage = self._state.stages.get(order.stage)
            if stage and order.size and hello and not agent.used and not hello.capacity.holds(order.size):
                where = f"{self._scheduler} gave its job {hello.capacity.describe()}"
                message = too_big(stage.spec, order.size, where, "Check the site's `options`")
                self._refusals.too_small(order, message, f"a job that holds a task of {order.stage}; {where}")
                self._fleet.dismiss(agent, "its job is too small")
