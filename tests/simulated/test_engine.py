"""The core's policies, one at a time, and under simulated weeks of faults."""

import dataclasses

import pytest
from bare_core import NODES, Run, numbers
from harness import lines_run

from bench import simulate
from outlast.base.errors import OutlastError
from outlast.core import events
from outlast.core.state.provenance import settings_of
from outlast.core.state.records import FAILED, RUNNING, SKIPPED, SUCCEEDED, WAITING
from outlast.protocol import facts
from outlast.protocol.plan import Need, Stage
from outlast.protocol.resources import Resources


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
    assert (run.state.attempts[0], run.state.status[0]) == (
        attempts,
        FAILED,
    ) and not run.state.node_history.out_of_service


def test_a_black_holes_victims_get_their_attempts_back_and_what_needs_them_runs():
    run = Run(Stage("t", matrix=numbers(40)), Stage("after", needs=[Need("t")]), cpus=4)
    run.drain(lambda node, *_: "error" if node == "n2" else None)
    assert set(run.state.status) == {SUCCEEDED} and run.quarantined == ["n2"]


def test_a_node_that_fails_one_task_in_five_is_found_even_without_retries():
    run = Run(Stage("t", matrix=numbers(600)))
    run.drain(lambda node, task, _: "error" if node == "n2" and task % 5 == 0 else None)
    assert set(run.state.status) == {SUCCEEDED} and run.quarantined == ["n2"]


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
    assert run.quarantined == [] and not {WAITING, SKIPPED} & set(run.state.status)


def test_tasks_that_fail_everywhere_get_exactly_their_retries():
    run = Run(Stage("t", matrix=numbers(12), retries=2), cpus=4)
    run.drain(lambda *_: "error")
    assert list(run.state.attempts) == [3] * 12


def test_two_black_holes_do_not_vouch_for_each_other():
    run = Run(Stage("t", matrix=numbers(80), retries=1), cpus=4, nodes=[*NODES, "n4"])
    run.drain(lambda node, *_: "error" if node in ("n1", "n2") else None)
    assert set(run.state.status) == {SUCCEEDED} and run.quarantined == ["n1", "n2"]


def test_the_only_node_is_never_paused():
    run = Run(Stage("t", matrix=numbers(10)), nodes=["n1"])
    run.drain(lambda *_: "error")
    assert list(run.state.attempts) == [1] * 10 and not run.state.node_history.out_of_service


@pytest.mark.parametrize("has_started_again", [False, True])
def test_a_late_success_counts_only_until_a_newer_attempt_starts(has_started_again):
    run = Run(Stage("t"), nodes=["n1"])
    run.step()
    run.step()
    (rank,) = run.running
    rank.agent.is_cut_off = True
    while run.state.status[0] == RUNNING:
        run.step()
    if has_started_again:
        run.step()
    run.finish(rank)
    run.read(rank.agent)
    assert run.state.status[0] == (RUNNING if has_started_again else SUCCEEDED)


def test_a_head_task_that_finishes_after_its_warning_has_succeeded():
    checkpoint = {"signal": "USR2", "grace": 1.0, "max_resumes": 1, "done": "done"}
    run = Run(Stage("t", launch="head", resources=Resources(nodes=2), checkpoint=checkpoint))
    run.step()
    head, holder = sorted(run.running, key=lambda rank: rank.is_holder)
    run.finish(holder, "preempted", resume=True)
    run.finish(head, printed_done=True)
    run.step()
    assert (run.state.status[0], run.state.attempts[0]) == (SUCCEEDED, 1)


def test_a_revision_reaches_only_later_attempts_and_keeps_what_blame_has_learned():
    old = Stage("t", run="old", matrix=numbers(60))
    run = Run(old, cpus=4)
    while not run.quarantined:
        for rank in run.running:
            run.finish(rank, "error" if rank.agent.node == "n2" else None)
        run.step()
    before = set(run.state.assigned)
    new = dataclasses.replace(old, run="new", resources=Resources(cpus=2))
    run.handle(events.ReviseStage(new))
    assert {run.state.assigned[task].revision for task in before} == {1}
    for rank in run.running:
        run.finish(rank)
    run.step()
    assert {(each.revision, each.size.cpus) for each in run.state.assigned.values()} == {(2, 2)}
    run.drain()
    records = [run.state.provenances[number].settings for number in run.state.made_from]
    assert {records[task] for task in before} == {settings_of(old, run.state.plan)}
    assert records[-1] == settings_of(new, run.state.plan) != records[min(before)]
    assert run.quarantined == ["n2"]
    with pytest.raises(OutlastError, match="cannot change"):
        run.handle(events.ReviseStage(dataclasses.replace(new, needs=[Need("t")])))


EDITS = {
    "add": lambda run, x: [events.AddTasks(name, {f"{name}[x=new{x}]": {}}) for name in "ab"],
    "revise a task": lambda run, x: [events.AddTasks("a", {f"a[x={x}]": {"resources": {"cpus": 2}}})],
    "revise a stage": lambda run, x: [events.ReviseStage(dataclasses.replace(run.stages[0], run=f"echo {x}"))],
    "cancel": lambda run, x: [events.CancelTasks([x])],
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_costs_the_same_in_a_run_of_any_size(edit):
    def cost(size):
        run = Run(
            Stage("a", matrix=numbers(size)),
            Stage("b", matrix=numbers(size), needs=[Need("a", ("x",))]),
            Stage("c", matrix=numbers(size), needs=[Need("b")]),
            is_checked=False,
        )
        run.step()
        for x in (50, 51):  # the first edit makes the index
            lines = lines_run(lambda x=x: [run.handle(event) for event in [*EDITS[edit](run, x), events.Tick()]])
        run.engine.validate()
        return lines

    assert cost(5000) < 1.05 * cost(100)


def test_adding_to_a_stage_outdates_exactly_what_needs_the_new_task():
    run = Run(
        Stage("a", matrix=[{"x": ["1", "2"], "seed": ["1"]}]),
        Stage("b", matrix=[{"x": ["1", "2"]}], needs=[Need("a", ("x",))]),
        Stage("c", needs=[Need("b")]),
    )
    for seed in (2, 3):
        run.drain()
        run.handle(events.AddTasks("a", {f"a[seed={seed},x=1]": {}}))
    run.drain()
    again = {run.state.ids[task]: count for task, count in run.accepted.items() if count > 1}
    assert again == {"b[x=1]": 3, "c": 3}


@pytest.mark.parametrize(
    "damage",
    [
        lambda run: run.state.stages["t"].counts.reverse(),
        lambda run: run.state.assigned.popitem(),
        lambda run: run.engine.queues.remove(9),
        lambda run: run.state.set_status(9, SKIPPED),
        lambda run: next(iter(run.state.agents.values())).tasks.pop(),
    ],
    ids=["counts", "assigned", "queue", "skipped", "agent"],
)
def test_validate_notices_damage(damage):
    run = Run(Stage("t", matrix=numbers(10)))
    run.step()
    damage(run)
    with pytest.raises(AssertionError):
        run.engine.validate()


def test_an_agent_of_another_protocol_gets_no_work():
    run = Run(Stage("t"), nodes=["n1"])
    run.handle(events.Provision())
    (agent,) = run.agents.values()
    agent.outbox[0].protocol = 99
    mail, agent.outbox = agent.outbox, []
    gone = run.handle(events.Heard(agent.name, mail, 0)).facts[0]
    assert isinstance(gone, facts.AgentGone) and "this agent speaks 99" in gone.departure.why


def test_a_small_simulated_cluster_meets_the_targets():
    ours, best, naive = (
        simulate.simulate(policy, nodes=96, days=15, seed=1, fault_scale=8)
        for policy in (simulate.Outlast, simulate.KnowsTheTruth, simulate.RetryAnywhere)
    )
    assert ours["tasks_lost"] == ours["accepted_twice"] == ours["set_aside_wrongly"] == 0 < naive["tasks_lost"]
    assert ours["bad_nodes"] > 20 and ours["bad_nodes_missed"] <= 0.05 * ours["bad_nodes"]
    assert ours["useful_pct"] > best["useful_pct"] - 2


def test_a_thousand_retries_do_not_overflow_the_delay():
    run = Run(Stage("t", infra_retries=1100), nodes=["n1"], is_checked=False)
    run.drain(lambda _node, _task, attempt: "transient" if attempt < 1050 else None, steps=5000)
    assert run.state.attempts[0] == 1050 and run.accepted[0] == 1
