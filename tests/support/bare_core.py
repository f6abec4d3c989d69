"""The engine by itself, with stand-in agents whose every move, and every delivery, is the test's to choose."""

import json
from collections import Counter
from dataclasses import dataclass, field

from outlast.core import decisions, events
from outlast.core.engine import Engine
from outlast.core.graph.dependencies import Dependencies
from outlast.core.graph.selection import Choice, is_held
from outlast.core.reconcile.proposal import Proposal, Trigger
from outlast.core.scheduling.topology import Topology
from outlast.core.state.apply import apply
from outlast.core.state.records import RUNNING, SUCCEEDED
from outlast.core.state.run import RunState
from outlast.protocol import backend, facts, messages
from outlast.protocol.causes import Cause, NodeState, StopKind
from outlast.protocol.outcomes import Diagnosis, Outcome, Success
from outlast.protocol.plan import Plan, Site
from outlast.protocol.resources import Capacity, Resources
from outlast.recipe.expand.tasks import expand
from outlast.rundir.folder import FORMAT

NODES = ["n1", "n2", "n3"]
STEP_SECONDS = 40


def numbers(count):
    return [{"x": [str(number) for number in range(count)]}]


def proposal_for(plan, trigger):
    choices = {spec.name: Choice(spec, whole=True) for spec in plan.stages}
    return Proposal(plan, trigger, choices, {spec.name: expand(spec) for spec in plan.stages})


@dataclass(eq=False)
class Rank:
    """An attempt, as one agent holds it."""

    agent: "StandIn"
    task: int
    attempt: int
    size: Resources
    is_holder: bool  # it only holds its node, for a `head` task
    stop: StopKind | None = None


@dataclass(eq=False)
class StandIn:
    name: str
    node: str
    cpus: int
    queue: list = field(default_factory=list)
    running: dict = field(default_factory=dict)
    outbox: list = field(default_factory=list)
    is_cut_off: bool = False  # it works on, but nothing reaches it and no heartbeat comes

    def start_what_fits(self, now):
        started = []
        while self.queue and sum(rank.size.cpus for rank in [*self.running.values(), self.queue[0]]) <= self.cpus:
            started.append(rank := self.queue.pop(0))
            self.running[rank.task] = rank
            self.outbox.append(messages.Progress([], [messages.TaskStart(rank.task, now)]))
        return started

    def give_back(self, tasks):
        if queued := [rank.task for rank in self.queue if rank.task in tasks]:
            self.queue = [rank for rank in self.queue if rank.task not in tasks]
            self.outbox.append(messages.GaveBack(queued))

    def stop(self, task, how):
        if task in self.running:
            self.running[task].stop = how
        self.give_back([task])


class Run:
    """Checks `Engine.validate` after every event, and each decision against what the stand-ins really did."""

    def __init__(self, *stages, cpus=2, nodes=NODES, wall=5.0, is_checked=True):
        self.stages, self.cpus, self.nodes, self.wall, self.is_checked = list(stages), cpus, nodes, wall, is_checked
        self.engine, self.journal, self.now = Engine(RunState(), Topology(nodes)), [], 1000.0
        self.agents, self.is_deaf = {}, False
        self.finished, self.accepted = set(), Counter()  # (task, attempt) that really ran to its end; tasks
        self.seen = set()  # the kinds of situation that have come up
        self.handle(events.TakeCharge())
        self.begin()

    @property
    def state(self):
        return self.engine.state

    @property
    def running(self):
        return [rank for agent in self.agents.values() for rank in agent.running.values()]

    @property
    def quarantined(self):
        return sorted(node.name for node in self.state.node_history.in_state(NodeState.QUARANTINED))

    def handle(self, event):
        answer = self.engine.handle(event, decisions.Moment(self.now, self.now))
        self.journal += [json.dumps(fact.to_json()) for fact in answer.facts]
        if self.is_checked:
            self.engine.validate()
        for fact in answer.facts:
            self._check(fact)
        for command in answer.backend:
            if isinstance(command, backend.StartAgent):
                self._boot(command.agent, command.host)
        for command in answer.commands if not self.is_deaf else ():
            self._deliver(command)
        return answer

    def begin(self, **flags):
        self.handle(events.Begin(Plan("r", self.stages, Site(), keep_going=True, **{"stale": "rerun"} | flags)))
        self.handle(events.Reconcile(proposal_for(self.state.plan, Trigger.START)))

    def edit(self, stages, redo=()):
        plan = Plan("r", stages, Site(), redo=list(redo), stale="rerun")
        return self.handle(events.EditPlan("edit", proposal_for(plan, Trigger.EDIT)))

    def step(self, slow=()):
        """Time passes, and mail is read, except that the `slow` agents' is only a heartbeat."""
        self.now += STEP_SECONDS
        self.handle(events.Provision())
        for agent in list(self.agents.values()):
            if agent in slow and not agent.is_cut_off:
                self.handle(events.Heard(agent.name, [], 0))
            elif not agent.is_cut_off:
                self.read(agent)
        self.handle(events.MailChecked(self.now))
        self.handle(events.Tick())
        for agent in self.agents.values():
            for rank in agent.start_what_fits(self.now):
                self._check_start(rank)
            if agent.queue:
                self.seen.add("work sent ahead")

    def read(self, agent):
        mail, agent.outbox = agent.outbox, []
        stored = [messages.decode_from_agent(json.loads(json.dumps(message.to_json()))) for message in mail]
        self.handle(events.Heard(agent.name, stored, 0))

    def finish(self, rank, cause=None, resume=False, printed_done=False):
        del rank.agent.running[rank.task]
        success = Success(rank.task, rank.attempt, self.now, self.wall, 1, None, 0, 0)
        if cause is None and not rank.is_holder:
            self.finished.add((rank.task, rank.attempt))
        if cause is None and rank.size.nodes == 1:
            rank.agent.outbox.append(messages.Progress([success], []))
            return
        code = None if rank.is_holder else 0 if cause is None or resume else 1
        outcome = Outcome(Diagnosis(cause and Cause(cause), resume=resume), code, self.now, self.wall)
        if cause is None or code == 0:
            outcome.success, outcome.printed_done = success, printed_done
        rank.agent.outbox.append(messages.AttemptEnded(rank.task, rank.attempt, outcome))

    def obey(self, rank):
        """End as the real agent would, on the stop that it was sent."""
        if rank.stop is StopKind.PEER_DONE or (rank.stop is StopKind.PEER_WARNED and rank.is_holder):
            self.finish(rank)
        elif rank.stop is StopKind.PEER_WARNED:
            self.finish(rank, "timeout", resume=True)
        else:
            self.finish(rank, "cancelled")

    def kill(self, agent):
        """Its last mail is read, as a coordinator does before it passes an observation on."""
        self.read(agent)
        self.agents.pop(agent.name, None)
        self.handle(events.Observed(backend.AgentEnded(agent.name)))

    def replayed(self):
        state = RunState()
        for line in self.journal:
            apply(state, facts.decode_fact(json.loads(line)))
        return state

    def take_over(self):
        """At the worst moment: the last decisions reach the journal, but not their agents."""
        self.is_deaf = True
        self.handle(events.Tick())
        self.is_deaf = False
        header = facts.LeaseOpened(FORMAT, self.state.lease + 1, facts.Position(), self.now)
        self.journal.append(json.dumps(header.to_json()))
        self.engine = Engine(self.replayed(), Topology(self.nodes))
        self.handle(events.TakeCharge())

    def drain(self, cause_of=lambda node, task, attempt: None, steps=2000):
        for _ in range(steps):
            self.step()
            if not self.engine.has_work:
                return
            for rank in self.running:
                if rank.stop:
                    self.obey(rank)
                elif not rank.is_holder:
                    self.finish(rank, cause_of(rank.agent.node, rank.task, rank.attempt))
        raise AssertionError("the run never ends")

    def assert_replays_alike(self):
        again, state = self.replayed(), self.state
        Dependencies(again).settle()
        assert (again.attempts, again.membership, again.made_from) == (
            state.attempts,
            state.membership,
            state.made_from,
        )
        assert [again.status[task] for stage in again.stages.values() for task in stage.members] == [
            state.status[task] for stage in state.stages.values() for task in stage.members
        ]

    def _boot(self, name, node):
        self.agents[name] = agent = StandIn(name, node, self.cpus)
        agent.outbox.append(
            messages.Hello(node, Capacity(self.cpus, 1000, 0), self.now, None, True, node, 0, None, messages.VERSION)
        )

    def _deliver(self, command):
        if isinstance(command, decisions.SendTasks):
            for place, member in enumerate(command.agents):
                if agent := self._reach(member):
                    agent.queue += [self._rank(agent, task, place) for task in command.tasks]
        elif agent := self._reach(command.agent):
            message = getattr(command, "message", None)
            if isinstance(message, messages.StopTask):
                agent.stop(message.task, message.how)
            elif isinstance(message, messages.Recall):
                agent.give_back([rank.task for rank in agent.queue if rank.size.nodes == 1])
            elif isinstance(command, decisions.OpenChannel):
                agent.queue.clear()
                agent.outbox.append(messages.InStep(self.state.lease, list(agent.running)))
            elif isinstance(message, messages.Quit):
                del self.agents[agent.name]

    def _reach(self, member):
        agent = self.agents.get(member.id)
        return agent if agent and not agent.is_cut_off else None

    def _rank(self, agent, task, place):
        is_holder = place > 0 and self.state.stage_of[task].spec.launch == "head"
        return Rank(agent, task, self.state.attempts[task], self.state.assigned[task].size, is_holder)

    def _check_start(self, rank):
        if self.state.stage_of[rank.task].spec.no_overlap:
            assert {other.attempt for other in self.running if other.task == rank.task} == {rank.attempt}

    def _check(self, fact):
        state = self.state
        if isinstance(fact, facts.AttemptsSucceeded):
            for success in fact.successes:
                assert (success.task, success.attempt) in self.finished, "a false success"
                self.accepted[success.task] += 1
            self.seen.add("late success" if fact.late else f"success of {state.stage_of[success.task].spec.launch}")
        elif isinstance(fact, facts.TasksAssigned):
            self._check_assignment(fact.tasks[0])
        elif isinstance(fact, facts.AttemptStopping):
            self.seen.add(fact.how)
        elif isinstance(fact, facts.AttemptFailed) and (fact.fenced_by or fact.decision.resumes):
            self.seen.add("fence" if fact.fenced_by else "resume")

    def _check_assignment(self, task):
        state, stage = self.state, self.state.stage_of[task]
        assert not is_held(state, task)
        assert stage.counts[RUNNING] <= (stage.spec.max_parallel or stage.counts[RUNNING])
        for need in stage.spec.needs if self.is_checked else ():
            for above in state.stages[need.stage].members:
                is_needed = not need.same or state.params(above) == state.params(task)
                assert not is_needed or state.status[above] == SUCCEEDED
