"""The core under random orders of events, and under simulated weeks of faults."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import simulate
from outlast.core.engine import Engine, Start
from outlast.core.ledger import Ledger
from outlast.core.selection import Choice
from outlast.core.state import FAILED, RUNNING, SET_ASIDE, SKIPPED, SUCCEEDED, WAITING
from outlast.core.topology import Topology
from outlast.protocol.plan import Need, Plan, Stage
from outlast.protocol.resources import Capacity, Resources
from outlast.recipe.expand import expand
from outlast.store.history import work_out_skips

NODES = ["n1", "n2", "n3"]
CAUSES = ["error", "oom", "timeout", "hang", "transient", "node_fault", "preempted", "not_started"]


def numbers(count):
    return [{"x": [str(number) for number in range(count)]}]


class Run:
    """The core, with stand-in agents that do as they are told."""

    def __init__(self, *stages, cpus=2, nodes=NODES):
        self.engine, self.journal, self.now = Engine(Ledger(), Topology(nodes)), [], 0.0
        self.stages, self.cpus, self.nodes = list(stages), cpus, nodes
        self.held, self.accepted = [], Counter()
        self.begin()
        for node in nodes:
            self.boot(node)

    @property
    def ledger(self):
        return self.engine.ledger

    def begin(self, redo=()):
        self.engine.begin(Plan("r", self.stages, redo=list(redo), keep_going=True), self.now)
        for stage in self.ledger.stages.values():
            self.engine.list_stage(stage, expand(stage.spec), Choice(stage.spec, whole=True))

    def agent(self, name):
        return self.ledger.agents.get(name) or self.ledger.departed[name]

    def boot(self, node):
        name = f"a{len(self.ledger.jobs)}"
        self.engine.order(name, [name], Capacity(self.cpus, 1000, 0), self.now)
        self.engine.agent_up(self.agent(name), {"node": node, "capacity": [self.cpus, 1000, 0]}, self.now)
        self.engine.agent_in_step(self.agent(name), [], self.now)

    def step(self, delivers=True):
        self.now += 40
        self.engine.schedule(self.now)
        for command in self.engine.commands if delivers else ():
            for agent, task in (
                ((a, t) for a in command.agents for t in command.tasks) if isinstance(command, Start) else ()
            ):
                self.held.append((agent.id, task, self.ledger.attempts[task]))
                self.engine.started(agent, [(task, self.now)])
        for fact in self.engine.facts:
            self.accepted.update(row[0] for row in (fact["rows"] if fact["t"] == "succeeded" else ()))
        self.journal += json.loads(json.dumps(self.engine.facts))
        self.engine.facts, self.engine.commands = [], []

    def finish(self, entry, cause):
        name, task, attempt = entry
        self.held.remove(entry)
        if cause is None:
            self.engine.succeeded(self.agent(name), [[task, attempt, self.now, 5, 1, None, 0, 0]], self.now)
        else:
            result = {"cause": cause, "why": "", "exit": 1, "started": self.now, "wall": 5}
            self.engine.ended(self.agent(name), task, attempt, result, self.now)

    def replayed(self):
        ledger = Ledger()
        for fact in self.journal:
            ledger.apply(fact)
        return ledger

    def take_over(self):
        self.step(delivers=False)
        self.engine = Engine(self.replayed(), Topology(self.nodes))
        for agent in list(self.ledger.agents.values()):
            self.engine.agent_in_step(agent, [task for name, task, _ in self.held if name == agent.id], self.now)

    def drain(self, cause_of=lambda node, task, attempt: None):
        for _ in range(2000):
            self.step()
            if not self.engine.has_work(self.now):
                return self.step()
            for entry in list(self.held):
                self.finish(entry, cause_of(self.agent(entry[0]).node, *entry[1:]))
        raise AssertionError("the run never ends")

    def check(self):
        ledger = self.ledger
        assert set(ledger.assigned) == {task for task, state in enumerate(ledger.state) if state == RUNNING}
        for stage in ledger.stages.values():
            assert stage.counts == [sum(ledger.state[task] == state for task in stage.members) for state in range(5)]
            assert stage.counts[RUNNING] <= (stage.spec.max_parallel or 99)
        for agent in ledger.agents.values():
            assert (
                agent.free.cpus
                == agent.capacity.cpus - sum(ledger.assigned[task].size.cpus for task in agent.tasks)
                >= 0
            )
        for task, assignment in ledger.assigned.items():
            assert len({agent.node for agent in assignment.agents}) == assignment.size.nodes
            needed = [
                above
                for need in ledger.stage_of[task].spec.needs
                for above in ledger.stages[need.stage].members
                if not need.same or ledger.params(above) == ledger.params(task)
            ]
            assert assignment.stop or all(ledger.state[above] == SUCCEEDED for above in needed)
        again = self.replayed()
        work_out_skips(again)
        assert (again.state, again.attempts, again.membership) == (ledger.state, ledger.attempts, ledger.membership)


ACTIONS = st.tuples(
    st.sampled_from(["succeed"] * 5 + ["fail"] * 5 + ["lose", "give_back", "take_over", "cancel", "again", "redo"]),
    st.integers(0, 99),
    st.sampled_from(CAUSES),
)


@settings(max_examples=200)
@given(st.lists(ACTIONS, max_size=70))
def test_invariants_hold_under_any_order_of_events(actions):
    run = Run(
        Stage("a", matrix=numbers(6), retries=1, infra_retries=2, resources=Resources(mem=100, max_mem=400)),
        Stage("b", matrix=numbers(6), needs=[Need("a", ("x",))], max_parallel=2),
        Stage("wide", matrix=numbers(2), resources=Resources(cpus=2, nodes=2), retries=1),
        Stage("last", needs=[Need("b"), Need("wide")]),
    )
    for action, pick, cause in actions:
        run.step()
        run.check()
        entry = run.held[pick % len(run.held)] if run.held else None
        if action in ("succeed", "fail") and entry:  # a lost agent's reports still come, late
            run.finish(entry, cause if action == "fail" else None)
        elif action == "give_back" and entry:
            run.held.remove(entry)
            run.engine.returned(run.agent(entry[0]), [entry[1]], run.now)
        elif action == "lose":
            agent = list(run.ledger.agents.values())[pick % 3]
            run.engine.agent_gone(agent, "node_lost", "", run.now, dead=bool(pick % 2))
            run.boot(agent.node)
        elif action == "take_over":
            run.take_over()
        elif action == "cancel":
            run.engine.cancel([pick % len(run.ledger.ids)])
        elif action in ("again", "redo"):
            run.begin([{"x": [str(pick % 6)]}] if action == "redo" else [])
    run.drain()
    run.begin()
    run.drain()
    run.check()
    assert set(run.ledger.state) == {SUCCEEDED}
    assert all(1 <= run.accepted[task] <= 1 + run.ledger.generation.get(task, 0) for task in range(len(run.ledger.ids)))


@pytest.mark.parametrize(
    ("cause", "keys", "attempts"),
    [
        ("error", {"retries": 2}, 3),
        ("bad_output", {}, 1),
        ("node_lost", {"retries": 5, "infra_retries": 3}, 4),
        ("hang", {}, 3),  # alike on three nodes
        ("node_fault", {}, 3),
        ("oom", {"resources": Resources(mem=100, max_mem=500), "retries": 1}, 5),  # 100, 200, 400, 500, 500
        ("timeout", {"resources": Resources(time=10, max_time=20)}, 2),
    ],
)
def test_budgets(cause, keys, attempts):
    run = Run(Stage("t", **keys))
    run.drain(lambda *_: cause)
    assert (run.ledger.attempts[0], run.ledger.state[0]) == (attempts, FAILED) and not run.ledger.tally.barred


def set_aside(run):
    return [node.name for node in run.ledger.tally.barred.values() if node.state == SET_ASIDE]


def test_a_black_holes_victims_get_their_attempts_back_and_what_needs_them_runs():
    run = Run(Stage("t", matrix=numbers(40)), Stage("after", needs=[Need("t")]), cpus=4)
    run.drain(lambda node, *_: "error" if node == "n2" else None)
    assert set(run.ledger.state) == {SUCCEEDED} and set_aside(run) == ["n2"]


def test_a_node_that_fails_one_task_in_five_is_found_even_without_retries():
    run = Run(Stage("t", matrix=numbers(600)))
    run.drain(lambda node, task, _: "error" if node == "n2" and task % 5 == 0 else None)
    assert set(run.ledger.state) == {SUCCEEDED} and set_aside(run) == ["n2"]


@pytest.mark.parametrize(
    "cause_of",
    [
        lambda node, task, attempt: "error" if attempt == 1 else None,
        lambda node, task, attempt: "error" if 10 <= task < 30 else None,
        lambda node, task, attempt: "node_fault" if task % 10 == 0 else None,
        lambda node, task, attempt: "error",
    ],
    ids=["every-first-try", "a-run-of-honest-failures", "poison-with-ecc-text", "everything"],
)
def test_tasks_own_failures_set_no_node_aside(cause_of):
    run = Run(Stage("t", matrix=numbers(60), retries=1), cpus=4)
    run.drain(cause_of)
    assert set_aside(run) == [] and not {WAITING, SKIPPED} & set(run.ledger.state)


def test_tasks_that_fail_everywhere_get_exactly_their_retries():
    run = Run(Stage("t", matrix=numbers(12), retries=2), cpus=4)
    run.drain(lambda *_: "error")
    assert list(run.ledger.attempts) == [3] * 12


def test_two_black_holes_do_not_vouch_for_each_other():
    run = Run(Stage("t", matrix=numbers(80), retries=1), cpus=4, nodes=[*NODES, "n4"])
    run.drain(lambda node, *_: "error" if node in ("n1", "n2") else None)
    assert set(run.ledger.state) == {SUCCEEDED} and sorted(set_aside(run)) == ["n1", "n2"]


def test_the_only_node_is_never_paused():
    run = Run(Stage("t", matrix=numbers(10)), nodes=["n1"])
    run.drain(lambda *_: "error")
    assert list(run.ledger.attempts) == [1] * 10 and not run.ledger.tally.barred


@pytest.mark.parametrize("has_started_again", [False, True])
def test_a_late_success_counts_only_until_a_newer_attempt_starts(has_started_again):
    run = Run(Stage("t"))
    run.step()
    (entry,) = run.held
    run.engine.agent_gone(run.agent(entry[0]), "node_lost", "", run.now, dead=False)
    if has_started_again:
        run.step()
    run.finish(entry, None)
    assert run.ledger.state[0] == (RUNNING if has_started_again else SUCCEEDED)


def test_a_small_simulated_cluster_meets_the_targets():
    ours, best, naive = (
        simulate.simulate(policy, nodes=96, days=30, seed=1, fault_scale=4)
        for policy in (simulate.Outlast, simulate.KnowsTheTruth, simulate.RetryAnywhere)
    )
    assert ours["tasks_lost"] == ours["accepted_twice"] == ours["set_aside_wrongly"] == 0 < naive["tasks_lost"]
    assert ours["bad_nodes"] > 20 and ours["bad_nodes_missed"] <= 0.05 * ours["bad_nodes"]
    assert ours["useful_pct"] > best["useful_pct"] - 2
