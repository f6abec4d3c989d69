"""The real coordinator, journal, leases and batch driver, over an in-memory scheduler and a fake clock.

No process or thread is started. Stand-in agents speak the real protocol through the real mailboxes, and their
guardians take over by the real lease. An hour takes about a second.
"""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from memory_scheduler import FakeClock, InlineWorkers, MemoryGateway, MemoryScheduler

from outlast.backends.batch.scheduler import RunStandby
from outlast.backends.gateway import Context
from outlast.base.io import records
from outlast.base.taskid import params_of
from outlast.client.steering import new_id
from outlast.coordinator.loop import DeposedError
from outlast.coordinator.main import LONGEST_LEASE, take_over
from outlast.coordinator.storage import Storage
from outlast.core.views.summary import summarise
from outlast.protocol import messages, requests
from outlast.protocol.backend import JobEndKind, JobPhase, agents_of, requeued_agent
from outlast.protocol.causes import Cause, HealthCheck
from outlast.protocol.outcomes import Diagnosis, Findings, Outcome, Success
from outlast.protocol.plan import Need, Plan, Site, Stage
from outlast.protocol.resources import Capacity, Resources
from outlast.rundir.folder import RunFolder
from outlast.rundir.lease import Lease, LeaseState, Watcher
from outlast.store import inbox
from outlast.store.history import History

NODES = ("n1", "n2", "n3", "n4")
TASKS_CHECKED_A_STEP = 150  # a larger run is validated less often
END_MARGIN = 12


def stage(name="t", tasks=1, seconds=10, **keys):
    """Its `run` is how long each task takes. Keys of `Resources` go there."""
    size = Resources(**{key: keys.pop(key) for key in Resources._fields if key in keys})
    return Stage(name, run=str(seconds), matrix=[{"i": [str(i) for i in range(tasks)]}], resources=size, **keys)


def one_task_each(shape, count, **keys):
    """The same work as a matrix of that many."""
    if shape == "sizes":
        return [stage(f"s{i}", mem=100 + i, **keys) for i in range(count)]
    if shape == "after_one":
        first = stage("first", **keys | {"seconds": 1})
        return [first, *(stage(f"s{i}", needs=[Need("first")], **keys) for i in range(count))]
    return [stage(f"s{i}", **keys) for i in range(count)]


@dataclass
class Running:
    order: messages.TaskOrder
    size: Resources
    started: float
    ends: float


class FakeAgent:
    def __init__(self, site, job, name, node):
        self.site, self.job, self.node, self.folder = site, job, node, site.folder.agent(name)
        self.capacity = self.free = Capacity(job.size.cpus, job.size.mem, job.size.gpus)
        self.stages, self.queue, self.running = {}, [], {}
        self.lease, self.inbox, self.ends = 0, None, job.started + (job.request.least_seconds or job.request.seconds)
        self.has_greeted = self.has_left = self.is_unfit = False

    def say(self, message):
        with open(self.folder.outbox, "ab") as outbox:
            outbox.write(records.encode(message.to_json()))

    def step(self):
        if self.job.restarts and not Path(self.folder.inbox(self.folder.latest_inbox())).exists():
            return  # the scheduler has started its job again before a coordinator has asked for that
        if (lease := self.folder.latest_inbox()) > self.lease:
            self.lease, self.inbox = lease, records.Tail(self.folder.inbox(lease))
        for data in self.inbox.read_all():
            self._obey(messages.decode_to_agent(data))
        if self.site.clock.now > self.ends - END_MARGIN:
            for task, running in list(self.running.items()):
                self._end(task, Cause.PREEMPTED, had_it_all=running.started - self.job.started < END_MARGIN)
            self.leave(Cause.PREEMPTED, "its allocation ended")
        if not self.has_left:
            self._check_health()
            self._work()
            so_far = ((task, each.order.attempt, self._findings(each)) for task, each in self.running.items())
            self.say(messages.Heartbeat(self.node, metrics=[messages.LiveMetrics(*each) for each in so_far if each[2]]))

    def _findings(self, running):
        """One `loss` for each second so far."""
        if self.site.loss_of is None:
            return None
        params = params_of(running.order.id) | (running.order.extras.params if running.order.extras else {})
        steps = range(1, int(min(self.site.clock.now, running.ends) - running.started) + 1)
        points = [[step, self.site.loss_of(params, step)] for step in steps]
        losses = [loss for _, loss in points]
        curve = {"low": min(losses, default=0), "high": max(losses, default=0), "points": points}
        return Findings({"step": len(points), "loss": losses[-1]}, curves={"loss": curve}) if points else None

    def leave(self, cause, why):
        if not self.has_left:
            for task in list(self.running):
                self._end(task, cause)
            self.has_left = True
            self.say(messages.Bye(messages.Departure(cause, why)))

    def _obey(self, message):
        if isinstance(message, messages.Setup):
            self._introduce(message)
        elif isinstance(message, messages.DefineStage):
            self.stages[message.spec.name] = message.spec
        elif isinstance(message, messages.StartTasks):
            self.queue += [(order, message.size, float(self.stages[message.stage].run)) for order in message.tasks]
        elif isinstance(message, messages.StopTask) and message.task in self.running:
            self._end(message.task, Cause.CANCELLED)
        elif isinstance(message, messages.StopTask) and any(each[0].task == message.task for each in self.queue):
            self.queue = [each for each in self.queue if each[0].task != message.task]
            self.say(messages.GaveBack([message.task]))
        elif isinstance(message, messages.Recall):
            self._give_back()
        elif isinstance(message, messages.TimeLeft):
            self.ends = self.site.clock.now + message.seconds
        elif isinstance(message, messages.CheckHealth):
            self._check_health(must_answer=True)
        elif isinstance(message, messages.Quit):
            self.leave(Cause.CANCELLED, "it was dismissed")

    def _introduce(self, setup):
        self.queue.clear()
        self.say(messages.InStep(setup.lease, list(self.running)))
        if not self.has_greeted:
            self.has_greeted, clock = True, self.site.clock.time()
            self._check_health()
            greeting = self.node, self.capacity, clock, setup.walltime, True, self.node, setup.rank, None
            self.say(messages.Hello(*greeting, messages.VERSION, restarts=self.job.restarts))

    def _check_health(self, must_answer=False):
        was_unfit, self.is_unfit = self.is_unfit, self.site.fails_health(self.node)
        if self.is_unfit:
            self.say(messages.Unhealthy(self.node, "its check failed", HealthCheck.SITE, rechecks=True))
            self._give_back()
        elif was_unfit or must_answer:
            self.say(messages.Healthy())

    def _give_back(self):
        if self.queue:
            self.say(messages.GaveBack([order.task for order, _, _ in self.queue]))
            self.queue.clear()

    def _work(self):
        now = self.site.clock.now
        for task, running in list(self.running.items()):
            if now >= running.ends:
                self._end(task, self.site.cause_of(running.order.id, running.order.attempt, self.node))
        while self.queue and self.free.holds(self.queue[0][1]):
            order, size, seconds = self.queue.pop(0)
            self.free, self.running[order.task] = self.free.less(size), Running(order, size, now, now + seconds)
            self.site.starts.append((order.id, self.node, now))
            self.site.values[order.id].append(order.extras.params if order.extras else {})
            self.site.jobs_of[order.id].append(self.job.id)
            self.say(messages.Progress([], [messages.TaskStart(order.task, self.site.clock.time())]))

    def _end(self, task, cause, had_it_all=False):
        running = self.running.pop(task)
        self.free = self.free.less(running.size, -1)
        order, wall = running.order, self.site.clock.now - running.started
        found = self._findings(running)
        success = (
            None if cause else Success(task, order.attempt, self.site.clock.time() - wall, wall, 0, None, 0, 0, found)
        )
        if success:
            self.site.completed.add((order.id, order.attempt))
        if success and running.size.nodes == 1:
            self.say(messages.Progress([success], []))
            return
        diagnosis = Diagnosis(cause and Cause(cause), str(cause), whole_allocation=had_it_all)
        outcome = Outcome(diagnosis, int(bool(cause)), 0, wall, findings=found or Findings(), success=success)
        self.say(messages.AttemptEnded(task, order.attempt, outcome))


@dataclass(eq=False)
class Seat:
    """A coordinator, and where it runs: in a job, or with none on the login node."""

    coordinator: object
    lease: Lease
    job: object
    is_frozen: bool = False


class FakeSite:
    def __init__(self, path, nodes=NODES):
        self.clock, self.folder = FakeClock(), RunFolder.create(str(path))
        self.scheduler = MemoryScheduler(self.clock, nodes, self._job_started, self._job_ended)
        self.agents, self.seats, self.standbys, self.frozen = [], [], [], set()
        self.starts, self.completed, self.jobs_of = [], set(), defaultdict(list)
        self.cause_of = lambda task_id, attempt, node: None
        self.loss_of, self.values, self.budget = None, defaultdict(list), {}  # `values` are those of each start
        self.fails_health = lambda node: False
        self.breaks_at_start = lambda job: False
        self._watcher = Watcher(self.folder.leases, self.clock)
        self._sessions = 0

    # Running

    def start(self, *stages, **site_keys):
        self._sessions += 1
        plan = Plan(
            "r", list(stages), Site("fake", "memory", **site_keys), f"session{self._sessions}", budget=self.budget
        )
        self.seat_coordinator(plan=plan)
        return self

    def run(self, *stages, **site_keys):
        return self.start(*stages, **site_keys).finish()

    def until(self, condition, within=4000):
        for _ in range(within):
            if found := condition():
                return found
            self.step()
        raise AssertionError(f"not within {within} s. {self.summary()}")

    def wait(self, seconds):
        for _ in range(seconds):
            self.step()

    def finish(self, within=4000):
        """Until the run has ended and nothing is left. No success may be false, or accepted twice."""
        self.until(lambda: self._watcher.look() is LeaseState.ENDED and not self.scheduler.live, within)
        history = History(self.folder)
        for task, name in enumerate(history.state.ids):
            successes = [(name, attempt.number) for attempt in history.attempts(task) if attempt.succeeded]
            assert len(successes) <= 1 and self.completed.issuperset(successes)
        return self.summary()

    def step(self):
        """One second."""
        self.clock.now += 1
        self.scheduler.step()
        for agent in self.agents:
            if self._is_awake(agent.job, agent.node) and not agent.has_left:
                agent.step()
        for seat in list(self.seats):
            if not seat.is_frozen and (seat.job is None or self._is_awake(seat.job, seat.job.nodes[0])):
                self._step_coordinator(seat)
        self._be_the_guardians()

    # Steering. Each returns the answer.

    def edit(self, *stages, only=None, redo=(), **site_keys):
        plan = Plan(
            "r", list(stages), Site("fake", "memory", **site_keys), "edit", only or {}, list(redo), budget=self.budget
        )
        return self._ask(requests.EditRequest, plan)

    def hold(self, only=None, is_held=True):
        return self._ask(requests.HoldRequest, only or {}, is_held)

    def prioritize(self, only):
        return self._ask(requests.PrioritizeRequest, only)

    def _ask(self, kind, *what):
        request = kind(self.state.plan.session, new_id(), *what)
        inbox.send(self.folder, request)
        return self.until(lambda: next((each for each in self.state.answers if each.id == request.id), None))

    # What there is to see

    @property
    def state(self):
        return self.seats[-1].coordinator.engine.state if self.seats else History(self.folder).state

    @property
    def running(self):
        return [(running.order.id, agent.node) for agent in self.agents for running in agent.running.values()]

    def summary(self):
        return summarise(self.state, is_live=bool(self.seats))

    def waiting_for(self):
        return self.seats[-1].coordinator.engine.waiting_for()

    def causes(self):
        """How many attempts ended in each way."""
        history = History(self.folder)
        return Counter(each.cause for task in range(len(history.state.ids)) for each in history.attempts(task))

    # Faults

    def for_a_while(self, seconds):
        """Returns a function that says whether so long has yet to pass."""
        ends = self.clock.now + seconds
        return lambda *_: self.clock.now < ends

    def crash(self, node):
        self.scheduler.down.add(node)
        for job in self.scheduler.live:
            if node in job.nodes:
                self.scheduler.end(job, "NODE_FAIL")

    def preempt(self, job):
        self.scheduler.end(job, "PREEMPTED", JobEndKind.PREEMPTED)

    def kill_coordinator(self):
        self.seats.clear()

    # Coordinators

    def seat_coordinator(self, host=None, job=None, plan=None):
        self._watcher.look()
        owner = {"host": host or "login", "space": "fake", "pid": self._watcher.number, "born": 0}
        lease = Lease.acquire(self.folder.leases, self._watcher.number, LONGEST_LEASE, owner, self.clock)
        context = Context(self.folder, lease.number, host, self.clock, InlineWorkers())
        coordinator = take_over(
            context, lease, Storage(context, lease), plan, lambda site: MemoryGateway(site, self.scheduler)
        )
        self.seats.append(Seat(coordinator, lease, job))

    def _step_coordinator(self, seat):
        coordinator = seat.coordinator
        seat.lease.beat()
        try:
            coordinator.step()
        except DeposedError:
            self.seats.remove(seat)
            return
        if self.clock.now // 1 % (1 + len(coordinator.engine.state.ids) // TASKS_CHECKED_A_STEP) == 0:
            coordinator.engine.validate()
        if coordinator.is_done:
            self.seats.remove(seat)
            seat.lease.give_up(LeaseState.VACANT if coordinator.has_handed_over else LeaseState.ENDED)
            coordinator.leave()

    def _be_the_guardians(self):
        """Take over a vacant lease, and end each job that has nothing left in it."""
        state = self._watcher.look()
        successors = [(agent.folder.name, agent.job) for agent in self.agents if self._is_awake(agent.job, agent.node)]
        successors += [(job.key, job) for job in self.standbys if self._is_awake(job, job.nodes[0])]
        if state is LeaseState.VACANT and successors:
            self.seat_coordinator(*successors[0])
        elif state is LeaseState.ENDED or self._watcher.quiet_for == 0:
            busy = {agent.job for agent in self.agents if not agent.has_left and state is not LeaseState.ENDED}
            for job in {job for _, job in successors} - busy - {seat.job for seat in self.seats}:
                self.scheduler.end(job, "COMPLETED")

    def _is_awake(self, job, node):
        return job.phase is JobPhase.RUNNING and node not in self.frozen

    def _job_started(self, job):
        if isinstance(job.program, RunStandby):
            self.standbys.append(job)
        elif self.breaks_at_start(job):
            with open(self.folder.agent(job.key).console, "w") as console:
                console.write("python: not found\n")
            self.scheduler.end(job, "FAILED", JobEndKind.FAILED)
        else:
            names = agents_of(job.key, len(job.nodes)) if not job.restarts else [self._name_after_a_requeue(job)]
            self.agents += [FakeAgent(self, job, name, node) for name, node in zip(names, job.nodes, strict=True)]

    def _name_after_a_requeue(self, job):
        """As a guardian chooses it."""
        names = [job.key, *(requeued_agent(job.key, number) for number in range(1, job.restarts + 1))]
        for own, following in itertools.pairwise(map(self.folder.agent, names)):
            if not (Path(own.outbox).exists() or Path(following.path).exists()):
                return own.name
        return names[-1]

    def _job_ended(self, job):
        self.agents = [agent for agent in self.agents if agent.job is not job]
        self.standbys = [each for each in self.standbys if each is not job]
        self.seats = [seat for seat in self.seats if seat.job is not job]
