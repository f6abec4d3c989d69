"""Agents as the jobs of a batch scheduler: a pool of one-node jobs, or an array element for each task."""

from __future__ import annotations

from ....protocol import backend
from ....protocol.backend import JobPhase, JobRef, JobStatus, Observation, Obstacle
from ....protocol.messages import Departure, TimeLeft
from ...decisions import DiscardChannel, SendMessage
from ...scheduling.ready import ReadyQueue
from ...scheduling.topology import too_big
from ...state.records import AgentState
from ..provisioner import Parts, Provisioner
from . import planner, tuning
from .allocation import Allocation, AllocationState, Spare
from .cluster import ClusterTopology
from .demand import demand_of
from .exclusions import Exclusions
from .failover import Failover
from .job_watch import JobWatch
from .polling import PollSchedule
from .refusals import Refusals
from .requeues import Requeues
from .submissions import Submissions


class BatchProvisioner(Provisioner):
    """Keeps the allocations up to date, and carries out the planner's plans."""

    remedy = "`outlast doctor` checks that the nodes can reach the run folder and Python."

    def __init__(self, parts: Parts, cluster: ClusterTopology, host: str | None) -> None:
        super().__init__(parts)
        self._cluster, self._limits = cluster, cluster.limits
        self._allocations: dict[str, Allocation] = {}  # by our name for the job
        self._refusals = Refusals(parts, cluster)
        self._exclusions = Exclusions(parts, cluster)
        self._submissions = Submissions(parts, cluster, self._refusals, self._exclusions, is_on_a_node=host is not None)
        self._watch, self._polls = JobWatch(parts, cluster), PollSchedule(parts.out)
        self._requeues = Requeues(parts, cluster, self._exclusions)
        self._failover = Failover(parts, cluster, host)
        self._limits_met: dict[str, str] = {}
        self._has_just_polled = False
        self._next_pacing = 0.0

    def _live(self) -> list[Allocation]:
        return [each for each in self._allocations.values() if each.state is not AllocationState.ENDED]

    def take_charge(self) -> None:
        super().take_charge()
        state = self._state
        for key in state.agents_by_job():
            self._track(key, Spare.BACKFILL if state.jobs[key].order.min_walltime else None)
        refs = {key: JobRef(each.job.id, each.job.cluster) for key, each in self._allocations.items()}
        self._out.tell_backend(backend.AdoptJobs(refs, state.clusters))
        self._refusals.take_charge()
        self._requeues.take_charge()
        if state.agents or state.lease > state.first_lease:
            self._out.tell_backend(backend.CheckQueue())

    def observe(self, observation: Observation) -> None:
        match observation:
            case backend.SubmitAnswered(answer):
                self._answered(answer)
            case backend.QueueSeen():
                self._polled(observation.without_requeued(self._requeues.just_asked))
            case backend.QueueUnavailable():
                self._watch.unavailable(observation)
            case backend.ExclusionsStand(jobs):
                for key in filter(self._allocations.__contains__, jobs):
                    self._allocations[key].keeps_its_exclusions = True
                self._polls.soon()
            case backend.RequeueRefused(job, words) if job in self._allocations:
                self._cancel(self._allocations[job], words)
            case backend.StandbySettled(after):
                self._failover.settled(after)
            case backend.StandbyRefused(words):
                self._failover.refused(words)
        self._next_pacing = 0

    def watch(self) -> None:
        self._requeues.just_asked.clear()
        self._failover.watch(may_leave=not self._submissions.is_busy)
        self._polls.watch()
        if self._out.now.steady >= self._next_pacing:
            self._next_pacing = self._out.now.steady + tuning.PACE_EVERY
            self._watch.excuse_common_silence()
            if self._exclusions.have_changed():
                self._polls.soon()
            is_in_doubt = self._false_starts > 0 or self._watch.is_in_doubt(set(self._submissions.jobs_in_flight()))
            self._polls.every(tuning.POLL_WHILE_IN_DOUBT if is_in_doubt else tuning.POLL_WHILE_WELL)

    def review(self) -> None:
        now, allocations, checks = self._out.now, self._live(), self._fleet.health_checks
        self._limits.forget_guesses(now.steady)
        may_trade, self._has_just_polled = self._has_just_polled and now.steady >= self._limits.next_trade_at, False
        observed = {each for each in allocations if any(map(checks.is_under_observation, each.every_agent))}
        situation = planner.Situation(self._placement, now, self._submissions.is_ready, may_trade, observed)
        plan = planner.plan(demand_of(self._state, self._queues, self._cluster), allocations, self._cluster, situation)
        self._limits.slot_caps, self._limits_met = plan.slot_caps, plan.limits_met
        for each in allocations:
            each.idle_since = (each.idle_since or now.wall) if each in plan.idle else None
        for each, why in plan.cancel.items():
            self._cancel(each, why)
        if plan.drain:
            self._limits.traded(plan.drain.order, now.steady)
            for agent in plan.drain.agents:
                agent.is_draining = True
        if plan.submit:
            for key in self._submissions.submit(plan.submit):
                self._track(key, plan.submit.spare)

    def agent_arrived(self, agent: AgentState) -> None:
        allocation = self._allocations[agent.job]
        order, spare = allocation.order, allocation.spare
        allocation.spare, allocation.is_stuck = None, False
        coming = (each for each in self._allocations.values() if not (each.has_started or each.spare))
        has_more_coming = any(each.order.pool == order.pool and each.agents for each in coming)
        self._limits.adjust_slot_cap(order, spare is Spare.WHOLE_NODE, has_more_coming)
        self._refusals.started(order)
        self._watch.started_again(agent)
        self._tell_its_end(allocation)
        self._check_size(allocation, agent)
        stage = self._state.stages.get(order.stage)
        specs = [stage.spec, *stage.variants.values()] if stage else []
        plans_by_its_end = not agent.once or any(spec.checkpoint or spec.body.has_own_job for spec in specs)
        if order.min_walltime:  # the long jobs ahead of it may have started in the same moment
            agent.must_not_gamble = True
            self._polls.at_once()
        elif plans_by_its_end and allocation.ends_at is None:
            self._polls.soon()

    def agent_left(self, agent: AgentState, departure: Departure) -> None:
        super().agent_left(agent, departure)
        state, job = self._state, self._state.jobs[agent.job]
        self._watch.forget(agent)
        if not agent.is_dead and agent.node:
            self._exclusions.lost_node(agent.node)
            self._out.tell_backend(backend.CheckQueue())
        if self._requeues.after_departure(agent, departure):
            self._track(agent.job, None)
            return
        if job.id:
            self._submissions.a_job_ended()
        if job.id and agent.heard_at is None and not state.ending:
            self._polls.soon()  # only a job that has just been seen is cancelled
        if not any(name in state.agents for name in job.order.agents):
            self._allocations.pop(agent.job, None)
            stage = state.stages.get(job.order.stage)
            ran_a_script = agent.used and stage is not None and stage.spec.body.has_own_job
            self._out.tell_backend(backend.EndJob(agent.job, agent.is_dead, may_have_dependents=ran_a_script))

    def is_suspended(self, agent: AgentState) -> bool:
        return self._watch.is_suspended(agent)

    def shut_down(self) -> bool:
        return bool(self._state.jobs) and super().shut_down()

    def waiting_for(self) -> list[str]:
        queues, waits = self._queues.active(), self._watch.waiting_for()
        waits += self._refusals.waiting_for(queues) + super().waiting_for()
        return waits + (self._submissions.waiting_for if queues else [])

    def waits_of(self, queue: ReadyQueue) -> list[str]:
        waits = (
            self._watch.waiting_for(queue.pool) + self._refusals.waiting_for([queue]) + self._submissions.waiting_for
        )
        if limit := self._limits_met.get(queue.pool):
            waits.append(f"room in the run's jobs, since it has asked for {limit}")
        return waits

    def _track(self, key: str, spare: Spare | None) -> None:
        job = self._state.jobs[key]
        allocation = Allocation(job, list(map(self._state.agent, job.order.agents)), tuple(job.order.excluded))
        allocation.spare, self._allocations[key] = None if allocation.has_started else spare, allocation

    def _cancel(self, allocation: Allocation, why: str) -> None:
        """The one way in which a live run gives an allocation up. `agent_left` then tells the scheduler."""
        for agent in allocation.agents:
            self._fleet.dismiss(agent, why)

    def _answered(self, answer: backend.SubmitAnswer) -> None:
        asked = [self._allocations[key] for key in self._submissions.jobs_in_flight() if key in self._allocations]
        self._submissions.answered(answer)
        if isinstance(answer, backend.Submitted) and asked:
            self._polls.submitted(asked[0].order)
        elif not isinstance(answer, backend.Submitted | backend.MaybeSubmitted):
            for each in asked:
                for agent in each.agents:
                    self._out.issue(DiscardChannel(agent))
                self._cancel(each, f"{self._cluster.scheduler} did not take its job")

    def _polled(self, listing: backend.QueueSeen) -> None:
        self._watch.seen(listing)
        allocations, now, self._has_just_polled = self._live(), self._out.now.wall, True
        for each in allocations:
            status = each.status = listing.jobs.get(each.order.job)
            each.ends_at = now + status.seconds_left if status and status.seconds_left else None
            each.is_stuck = each.is_silent and _is_stuck(status, now - each.order.at)
            self._tell_its_end(each)
            if status and each.is_silent and not self._state.ending:
                self._check_it_can_start(each, status)
        self._advise_placement(allocations)
        if not self._state.ending:
            self._exclusions.update(allocations)
        self._polls.polled(allocations)

    def _advise_placement(self, allocations: list[Allocation]) -> None:
        """What the queue says of the chance to get another job bears on what those that run should take."""
        starved = {each.order.pool for each in allocations if each.is_stuck and not each.spare}
        is_behind: dict[str, bool] = {}  # by pool: whether all of its pending jobs are behind other users'
        for each in allocations:
            if each.status and each.is_queued:
                is_behind[each.order.pool] = is_behind.get(each.order.pool, True) and each.status.is_behind_others
        for each in allocations:
            for agent in each.agents:
                agent.is_irreplaceable = is_behind.get(agent.pool, False)
                if agent.up_at is not None and each.order.min_walltime:
                    agent.must_not_gamble = agent.pool not in starved

    def _tell_its_end(self, allocation: Allocation) -> None:
        """A job's own variables can hold the least time that it asked for, and a site may change a limit later."""
        for agent in allocation.agents:
            granted, believed = allocation.ends_at, agent.deadline
            if granted and believed and not believed - tuning.SOONER_BY < granted < believed + tuning.LATER_BY:
                agent.granted_until = granted
                self._out.issue(SendMessage(agent, TimeLeft(granted - self._out.now.wall)))

    def _check_it_can_start(self, allocation: Allocation, status: JobStatus) -> None:
        """One that perhaps cannot is given up only to ask for less."""
        order, scheduler = allocation.order, self._cluster.scheduler
        if allocation.unusable or not (status.phase is JobPhase.NEVER_STARTS or status.is_over_a_limit):
            return
        if not self._refusals.ask_for_less(order, status.obstacle, status.reason):
            if status.is_over_a_limit:
                return
            message = (
                f"{scheduler} accepted a job for {order.stage}, but will never start it: its reason is "
                f"{status.reason}. {status.explanation}"
            )
            self._refusals.never_runs(order, message, f"{scheduler} to start more of its jobs ({status.reason})")
        allocation.unusable = f"{scheduler} would not start its job"

    def _check_size(self, allocation: Allocation, agent: AgentState) -> None:
        """The site's options can make a job smaller than the task that it was asked for."""
        order, stage = allocation.order, self._state.stages.get(allocation.order.stage)
        if stage and order.size and agent.hello and not agent.hello.capacity.holds(order.size):
            where = f"{self._cluster.scheduler} gave its job {agent.hello.capacity.describe()}"
            message = too_big(stage.spec, order.size, where, "Check the site's `options`")
            self._refusals.too_small(order, message, f"a job that holds a task of {order.stage}; {where}")
            allocation.unusable = "its job is too small"


def _is_stuck(status: JobStatus | None, waited: float) -> bool:
    if status is None or status.phase is not JobPhase.PENDING:
        return False
    if status.obstacle is Obstacle.UNKNOWN:
        return waited > tuning.STUCK_UNEXPLAINED_AFTER
    return status.obstacle in (Obstacle.SIZE, Obstacle.TIME, Obstacle.BOTH) and waited >= tuning.STUCK_AFTER
