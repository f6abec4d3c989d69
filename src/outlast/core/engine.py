"""The core's one door: an event goes in, and facts and commands come out."""

from __future__ import annotations

from ..base.compact.spans import to_spans
from ..base.errors import OutlastError, assert_never
from ..base.text import plural
from ..protocol import facts, requests
from ..protocol.backend import ShutDownDone
from ..protocol.causes import EndKind, HealthCheck
from ..protocol.messages import SiteChanged
from ..protocol.plan import Plan
from ..protocol.steering import RequestAnswered
from . import events, validation
from .decisions import Decisions, Moment, Recorder, RunMustEnd, SendMessage
from .events import Event
from .execution.attempts import Attempts
from .execution.fleet import Fleet
from .execution.warnings import Warnings
from .faults.circuit_breaker import CircuitBreakers
from .faults.comparison import Comparison
from .faults.health_checks import HealthChecks
from .faults.node_health import NodeHealth
from .faults.retry import confirm_failures
from .graph.dependencies import Dependencies
from .graph.index import TaskIndex
from .provision.batch.cluster import ClusterTopology
from .provision.batch.provisioner import BatchProvisioner
from .provision.hosts import HostProvisioner, OwnJobProvisioner
from .provision.provisioner import Parts, Provisioner
from .provision.remote_hosts import RemoteProvisioner
from .reconcile.dropping import Dropping
from .reconcile.editing import Editing
from .reconcile.proposal import Proposal, Trigger
from .reconcile.reconciler import Reconciler
from .scheduling import budget
from .scheduling.placement import Placement
from .scheduling.ready import ReadyQueues
from .scheduling.start_times import StartTimes
from .scheduling.steering import Ordering
from .scheduling.topology import OwnJobTopology, RemoteTopology, Topology
from .search.trials import MetricChecks, Trials
from .shutdown import Shutdown, end_for_stranded
from .state.records import StageState
from .state.run import RunState
from .views.alarms import Alarms


class Engine:
    """Makes every decision of a run. Only `handle` changes anything; the caller journals its facts before it acts.

    `host` is the agent or standby job that this coordinator runs in, if it does.
    """

    def __init__(self, state: RunState, topology: Topology, host: str | None = None) -> None:
        self.state = state
        self.topology = topology
        self.index = TaskIndex(state)
        self.dependencies = Dependencies(state)
        self.queues = ReadyQueues(state, self.dependencies, topology)
        self._out = out = Recorder(state, self.dependencies)
        self._placement = Placement(out, self.queues, topology)
        self._health = NodeHealth(out, topology)
        self._health_checks = HealthChecks(out, topology, self._health)
        self._comparison = Comparison(out, self._placement.supply, self._health)
        self._breakers = CircuitBreakers(out, self.queues, self._placement.supply, self._comparison, self._settle)
        self._attempts = Attempts(out, topology, self.queues, self._placement, self._comparison, self._breakers)
        self._reconciler, self._warnings = Reconciler(out, self.index, self._attempts), Warnings(out)
        self._trials = Trials(out, self._attempts)
        self._metric_checks = MetricChecks(out, self.dependencies, self._trials, self._attempts)
        self._fleet = Fleet(out, topology, self._attempts, self._placement, self._health_checks, self._health)
        self.alarms = Alarms(out, self.queues, self._placement, self._fleet)
        parts = Parts(out, self._fleet, self.queues, self._placement)
        self._provisioner = _provisioner_for(topology, parts, host)
        self._editing, self._dropping = Editing(out, self._reconciler), Dropping(out, self.topology)
        self._ordering = Ordering(out, self.dependencies, self.queues)
        self._start_times = StartTimes(out, self._placement)
        self._shutdown = Shutdown(out, self._attempts, self._fleet, self._provisioner)

    def handle(self, event: Event, now: Moment) -> Decisions:
        self._out.now = now
        self._start_times.review()
        try:
            self._dispatch(event)
        except RunMustEnd as end:
            self._shutdown.begin(end.kind, end.message, end.unusable_nodes)
        while self._attempts.accepted:
            self._warnings.after_successes(fact := self._attempts.accepted.popleft())
            self._reconciler.after_successes(fact)
        self._tell_provisioner()
        self._settle()
        return self._out.take()

    def validate(self) -> None:
        """Raise AssertionError if the state, or what is derived from it, contradicts itself. It reads every task."""
        validation.validate(self.state, self.queues)

    @property
    def has_work(self) -> bool:
        """Whether any attempt is running or still can, or the verdict on a node may yet reopen one."""
        return self._can_run_something() or bool(self._comparison.suspects) or self._health_checks.awaits_verdict

    @property
    def doubts_the_folder(self) -> bool:
        """Whether some agent may be unable to write to it."""
        return any(
            self._fleet.is_quiet(agent) or (agent.unhealthy is not None and agent.unhealthy.check is HealthCheck.DISK)
            for agent in self.state.agents.values()
        )

    @property
    def is_over(self) -> bool:
        """Whether the run has ended, and its backend has finished clearing up."""
        return self._shutdown.is_over

    @property
    def may_have_left_something(self) -> bool:
        return self._shutdown.may_have_left_something

    def waiting_for(self) -> list[str]:
        outages = [wait for stage in self.state.stages.values() for wait in self._breakers.waiting_for(stage)]
        held = self.queues.held_count
        holds = [f"`outlast release`, which lets {plural(held, 'held task')} start"] if held else []
        holds += ["the running tasks to end, since the `budget` is spent"] if self.state.is_over_budget else []
        of_nodes = self._fleet.hung_filesystems() + self._fleet.awaited_proofs()
        return holds + self._start_times.waiting_for() + outages + self._provisioner.waiting_for() + of_nodes

    def stage_waits(self) -> dict[str, list[str]]:
        """What the ready tasks of each stage wait for, beyond room."""
        waits: dict[str, list[str]] = {}
        for queue in self.queues.active():
            own = waits.setdefault(queue.stage.spec.name, self._breakers.waiting_for(queue.stage))
            more = self._start_times.waiting_for(queue.stage) + self._provisioner.waits_of(queue)
            own += [wait for wait in more if wait not in own]
        return waits

    def _dispatch(self, event: Event) -> None:  # noqa: C901, PLR0912, PLR0915 (a table, one case to an event)
        match event:
            case events.Heard():
                self._fleet.hear(self.state.agent(event.agent), event.messages, event.offset)
            case events.MailChecked():
                self._watch(event.since)
            case events.Tick():
                self._tick()
            case events.Provision():
                self._provision()
            case events.Observed(ShutDownDone() as answer):
                self._shutdown.finish(answer)
            case events.Observed(observation):
                self._provisioner.observe(observation)
            case events.Begin():
                self._begin(event.plan)
            case events.TakeCharge():
                self._take_charge()
            case events.Finish():
                self._finish()
            case events.End():
                self._shutdown.begin(event.kind, event.message, hurry=event.hurry)
            case events.Reconcile():
                self._reconcile(event.proposal)
            case events.Record():
                self._out.record(event.fact)
                for note in event.notes:
                    self._out.note(note)
            case events.ReviseStage():
                self._reconciler.revise(event.spec)
                self.queues.revise(self.state.stages[event.spec.name])
            case events.AddTasks():
                self._reconciler.add(event.stage, event.tasks, event.like, event.changed)
            case events.CancelTasks():
                self._attempts.cancel(event.tasks, event.prunes)
            case events.SearchAnswered():
                self._trials.take(event.answer)
            case events.SearchFailed():
                self._trials.halt(self.state.stages[event.stage], event.why)
            case events.OutputLost():
                self._lose_output(event.task, event.is_repeated)
            case events.EditPlan():
                self._edit(event)
            case requests.HoldRequest():
                change = self._ordering.hold if event.is_held else self._ordering.release
                self._answer(event.id, change(event.only))
            case requests.PrioritizeRequest():
                self._answer(event.id, self._ordering.prioritize(event.only))
            case events.AvoidNode():
                self._health.avoid(event.node, event.why, event.is_recalled)
            case requests.ForgiveRequest():
                self._fleet.confirm_dead_on(event.node)
                self._health.forgive(event.node)
                self._placement.wake(self.state.agents.values())
            case _:
                assert_never(event)

    def _settle(self) -> None:
        changes = self.dependencies.settle()
        self.queues.update(changes)
        if self._metric_checks.review_needs(changes):
            self._settle()

    def _tell_provisioner(self) -> None:
        while self._fleet.arrivals:
            self._provisioner.agent_arrived(self._fleet.arrivals.popleft())
        while self._fleet.departures:
            self._provisioner.agent_left(*self._fleet.departures.popleft())

    def _begin(self, plan: Plan) -> None:
        state, old, new = self.state, self.state.plan.site, plan.site
        if not old.is_same_place(new):
            for agent in list(state.unconfirmed.values()):
                if agent.node not in new.hosts:  # no proof of its death can come any more
                    self._fleet.confirm_dead(agent)
        self._trials.take_back_unsampled()
        self._out.record(facts.Planned(plan, self._out.now.wall))
        self.queues.clear()
        self._attempts.void_unlisted()

    def _take_charge(self) -> None:
        self._fleet.take_charge()
        self._provisioner.take_charge()
        if ending := self.state.ending:
            self._shutdown.begin(ending.kind, ending.message)

    def _reconcile(self, proposal: Proposal) -> None:
        try:
            self._reconciler.reconcile(proposal)
        except OutlastError as error:
            if proposal.trigger is not Trigger.LISTING:
                raise RunMustEnd(EndKind.REFUSED, str(error)) from None
            for name in proposal.found:
                self._out.record(facts.StageFailed(name, str(error), bad_input=True))
        else:
            self._keep_priorities([self.state.stages[name] for name in proposal.found])

    def _keep_priorities(self, listed: list[StageState]) -> None:
        if self.state.priority_filters:
            self._settle()
            for stage in listed:
                self._ordering.after_listing(stage)

    def _edit(self, event: events.EditPlan) -> None:
        state, old = self.state, self.state.plan.site
        self._trials.take_back_unsampled()
        self._settle()
        try:
            edited = self._editing.edit(event.proposal)
        except OutlastError as error:
            self._out.record(RequestAnswered(event.request, list(error.problems), is_refused=True))
            return
        site = state.plan.site
        self.topology.revise(site)
        self._provisioner.after_edit()
        if (site.setup, site.cpus) != (old.setup, old.cpus):
            for agent in state.agents.values():
                self._out.issue(SendMessage(agent, SiteChanged(site.setup, site.cpus)))
        for stage in state.stages.values():
            self.queues.revise(stage)
        for stage in edited.fixed:
            self._breakers.reset(stage)
        self._keep_priorities(list(state.stages.values()))
        lines = edited.lines + self._dropping.after_edit()
        holds = ["Held tasks stay held until `outlast release`."] if state.holds and lines else []
        self._answer(event.request, lines + holds)

    def _answer(self, request: str, lines: list[str]) -> None:
        self._fleet.recall()
        self._out.record(RequestAnswered(request, lines))

    def _lose_output(self, task: int, is_repeated: bool) -> None:
        state, spans = self.state, to_spans([task])
        lost = f"{state.ids[task]} succeeded on {state.finisher(task).node}, but its output never appeared here"
        self._out.record(facts.TasksReset(spans, afresh=False))
        if is_repeated:
            self._out.record(facts.TasksWithdrawn(spans))
            why = f"{lost}, twice. Check that the filesystem is sound, and run again."
            self._out.record(facts.StageFailed(state.stage_of[task].spec.name, why, bad_input=False))
        else:
            self._out.note(f"{lost}. It runs again.")

    def _watch(self, mail_checked_at: float) -> None:
        if not self.state.ending:
            self._fleet.give_up_on_the_silent(mail_checked_at, self._provisioner.is_suspended)
        self._provisioner.watch()

    def _tick(self) -> None:
        if self.state.ending:
            self._shutdown.dismiss_agents()
            self._tell_provisioner()
            self._shutdown.release_site()
            return
        self._health_checks.review()
        self._dropping.review()
        self._metric_checks.review_searches()
        self._review_budget()
        self._settle()
        if self._provisioner.may_start():
            self._breakers.review()
            self._comparison.review()
            self._settle()
            self._placement.place(self._breakers.allows_only_retries)
        if not self._can_run_something():
            self._comparison.at_the_end()
            self._health_checks.at_the_end()
            self._settle()
        if self.state.provisional_failures:
            confirm_failures(self._out, self.topology)

    def _review_budget(self) -> None:
        state = self.state
        if state.is_over_budget != budget.is_exhausted(state, state.plan.budget, self._out.now.wall):
            state.is_over_budget = not state.is_over_budget
            self._trials.take_back_unsampled()
            self._fleet.recall()

    def _provision(self) -> None:
        if not self.state.ending and not self._provisioner.gives_up():
            self._provisioner.review()

    def _can_run_something(self) -> bool:
        if self.state.assigned or (self.queues.held_count and not self.state.is_over_budget):
            return True
        return not all(map(self._placement.is_stranded, self.queues.in_order()))

    def _finish(self) -> None:
        if self.state.is_open_ended:
            raise RunMustEnd(EndKind.STOPPED, "The program that was adding tasks ended early. Run it again to resume.")
        if self.state.is_over_budget and (self.queues.held_count or any(map(len, self.queues.every()))):
            used = " and ".join(budget.describe(self.state, self._out.now.wall))
            raise RunMustEnd(EndKind.STOPPED, f"The `budget` is spent: {used}. Raise it and run again to carry on.")
        if stranded := self.queues.active():
            raise end_for_stranded(self.state, self.topology, stranded)
        self._warnings.at_the_end()
        raise RunMustEnd(EndKind.DONE, "")


def _provisioner_for(topology: Topology, parts: Parts, host: str | None) -> Provisioner:
    if isinstance(topology, ClusterTopology):
        return BatchProvisioner(parts, topology, host)
    if isinstance(topology, RemoteTopology):
        return RemoteProvisioner(parts, topology)
    if isinstance(topology, OwnJobTopology):
        return OwnJobProvisioner(parts, topology)
    return HostProvisioner(parts, topology)
