"""The policy of `--now`, `hold`, `release` and `prioritize`."""

import dataclasses
from collections import Counter

import pytest
from fake_site import stage

from outlast.core.graph.selection import flags_for
from outlast.protocol.plan import Need, Stage


def starts(fake):
    return Counter(task for task, _, _ in fake.starts)


def nodes_at_work(fake):
    return {node for _, node in fake.running}


def test_added_tasks_run_and_a_raised_limit_is_used(fake):
    fake.start(stage(tasks=4, seconds=300), nodes=1).until(lambda: len(fake.running) == 4)
    answer = fake.edit(stage(tasks=12, seconds=300), nodes=3)
    assert answer.lines == ["The site's `nodes` is now 3; it was 1.", "t: 8 tasks added."]
    fake.until(lambda: len(fake.running) == 12, within=10)
    assert fake.finish().counts.succeeded == 12 and set(starts(fake).values()) == {1}


def test_a_lowered_limit_stops_nothing_and_is_then_kept(fake):
    work = stage(tasks=40, seconds=50)
    fake.start(work, nodes=4).until(lambda: len(fake.running) == 16)
    fake.edit(work, nodes=1)
    fake.kill_coordinator()
    fake.until(lambda: len(fake.completed) == 16)
    while fake.summary().counts.succeeded < 39:
        assert len(nodes_at_work(fake)) <= 1
        fake.step()
    assert fake.finish().counts.succeeded == 40 and set(starts(fake).values()) == {1}


def test_an_edit_that_changes_nothing_says_nothing(fake):
    fake.start(stage(tasks=2, seconds=50)).until(lambda: fake.running)
    assert fake.edit(stage(tasks=2, seconds=50)).lines == []
    assert fake.edit(stage(tasks=2, seconds=50), lost_after=5).lines == [
        "Not changed, since a live run keeps them: the site's `lost_after`."
    ]
    assert fake.state.plan.site.lost_after == 90


def test_tasks_that_wait_at_an_agent_get_the_new_script(fake):
    fake.start(stage(tasks=400, seconds=1), nodes=1).until(lambda: any(agent.queue for agent in fake.agents))
    fake.edit(stage(tasks=400, seconds=500), nodes=1)
    fake.wait(3)
    started = len(fake.starts)
    fake.wait(20)
    assert len(fake.starts) == started and len(fake.running) == 4


def test_failures_get_a_fresh_budget_and_blame_keeps_its_verdict(fake):
    is_mended = False
    fake.cause_of = lambda task, _, node: "error" if node == "n2" or (task == "t[i=0]" and not is_mended) else None
    work = stage(tasks=200, seconds=20)
    fake.start(work).until(lambda: fake.summary().quarantined and fake.summary().counts.failed == 1)
    is_mended, before = True, len(fake.starts)
    assert fake.edit(work).lines == ["t: 1 task that had failed, to be tried again."]
    summary = fake.finish()
    assert (summary.counts.succeeded, summary.quarantined) == (200, ["n2"])
    assert "n2" not in {node for _, node, _ in fake.starts[before:]}


def test_a_mended_bug_is_no_evidence_against_the_node_where_it_showed(fake):
    fake.cause_of = lambda task, attempt, _: "error" if task in ("t[i=0]", "t[i=5]") and attempt == 1 else None
    work = stage(tasks=60, seconds=20)
    fake.start(work).until(lambda: fake.summary().counts.failed == 2)
    fake.edit(work)
    assert not any(node.failures for node in fake.state.node_history.nodes.values())
    assert fake.finish().counts.succeeded == 60


def test_an_attempt_of_the_old_script_that_fails_later_gets_the_new_one(fake):
    fake.cause_of = lambda task, attempt, _: "error" if attempt == 1 else None
    fake.start(stage(seconds=50)).until(lambda: fake.running)
    fake.edit(stage(seconds=5))
    assert fake.finish().counts.succeeded == 1


def test_a_stage_that_was_paused_goes_on_once_mended(fake):
    fake.cause_of = lambda task, *_: "error" if task.startswith("t") else None
    slow = stage("slow", seconds=900)
    fake.start(stage(tasks=100), slow).until(lambda: fake.state.stages["t"].halted)
    fake.cause_of = lambda *_: None
    assert "t: it is tried again." in fake.edit(stage(tasks=100), slow).lines
    assert fake.finish().counts.succeeded == 101


def test_what_needs_a_stage_that_grows_runs_on_and_then_again(fake):
    after = stage("after", seconds=100, needs=[Need("t")])
    fake.start(stage(tasks=2), after).until(lambda: any(task.startswith("after") for task, _ in fake.running))
    assert "after: 1 task to run again after the attempt that is running." in fake.edit(stage(tasks=3), after).lines
    fake.kill_coordinator()
    fake.until(lambda: not fake.summary().is_live and fake.state.ending)
    assert fake.causes() == {None: 5} and [task for task, _, _ in fake.starts[-2:]] == ["t[i=2]", "after[i=0]"]


@pytest.mark.parametrize("seconds", [5, 50], ids=["done", "running"])
def test_a_task_that_gains_a_need_runs_again_after_it(fake, seconds):
    first = stage(seconds=100)
    fake.start(first, stage("b", seconds=seconds)).until(lambda: len(fake.running) == 2)
    fake.wait(20)
    assert "b: 1 task to run again" in fake.edit(first, stage("b", seconds=seconds, needs=[Need("t")])).lines[0]
    fake.until(lambda: len(fake.starts) == 3)
    assert fake.summary().counts.succeeded == 1
    fake.until(lambda: fake.state.ending)
    assert fake.causes() == {None: 3}


def test_dropping_a_failure_is_a_change_and_so_is_putting_a_task_back(fake):
    fake.cause_of = lambda task, *_: "error" if task == "t[i=1]" else None
    fake.start(stage(tasks=2), stage("u", tasks=2, seconds=500)).until(lambda: fake.summary().counts.failed)
    assert fake.edit(stage(tasks=1), stage("u", seconds=500)).lines[0] == "t: 1 task that had ended left the recipe."
    assert fake.edit(stage(tasks=1), stage("u", tasks=2, seconds=500)).lines == ["u: 1 task back in the recipe."]


def test_only_redo_stops_what_is_running(fake):
    work = stage(tasks=2, seconds=100)
    fake.start(work).until(lambda: len(fake.running) == 2)
    assert fake.edit(work, redo=[{"i": ["1"]}]).lines == ["t: 1 task to run again."]
    fake.finish()
    assert starts(fake) == {"t[i=0]": 1, "t[i=1]": 2}


def test_dropped_tasks_finish_but_cannot_fail_the_run_or_hold_it_up(fake):
    fake.cause_of = lambda task, *_: "error" if task == "t[i=3]" else None
    after = stage("after", needs=[Need("t")])
    fake.start(stage(tasks=4, seconds=50), after, stage("old", seconds=80)).until(lambda: fake.running)
    lines = fake.edit(stage(tasks=2, seconds=50), after).lines
    assert "`outlast cancel --only stage=t --only i=2,3" in lines[0] and "--only stage=old" in lines[1]
    summary = fake.finish()
    assert (summary.exit_code, summary.counts.succeeded) == (0, 5)


def test_a_dropped_task_that_lacks_a_new_parameter_keeps_its_script(fake):
    fake.start(stage(tasks=6, seconds=30), nodes=1).until(lambda: fake.running)
    wider = dataclasses.replace(stage(seconds=700), matrix=[{"i": ["0"], "seed": ["1"]}])
    assert "--only 'seed!=1'" in fake.edit(wider, nodes=1).lines[-1]
    fake.until(lambda: len(fake.completed) == 6, within=100)
    assert fake.finish().counts.succeeded == 7


def test_only_adds_to_what_was_chosen(fake):
    fake.start(stage(tasks=2, seconds=50)).until(lambda: fake.running)
    assert fake.edit(stage(tasks=9, seconds=50), only={"i": ["5"]}).lines == ["t: 1 task added."]
    counts = fake.finish().counts
    assert (counts.succeeded, counts.unselected) == (3, 6)


def test_a_refused_edit_changes_nothing(fake):
    fake.start(stage(tasks=2, seconds=50)).until(lambda: fake.running)
    plan = fake.state.plan
    assert fake.edit(stage(tasks=5), Stage("rows", run="1", table="/nowhere.csv")).is_refused
    assert fake.edit(stage(tasks=5), hosts=["other"]).is_refused
    assert fake.state.plan is plan and fake.finish().counts.succeeded == 2


def test_a_hold_gives_the_nodes_back_and_outlives_a_takeover(fake):
    fake.start(stage(tasks=40, seconds=20), nodes=2).until(lambda: len(fake.running) == 8)
    assert fake.hold().lines == ["Holding 32 tasks that had not started. 8 tasks will run on."]
    fake.until(lambda: not fake.agents, within=30)
    fake.wait(10)
    fake.kill_coordinator()
    fake.wait(600)
    assert len(fake.starts) == 8 and fake.summary().held and "release" in fake.waiting_for()[0]
    assert fake.hold({"i": ["30"]}, is_held=False).lines == ["Released 1 task. Still held: 31."]
    fake.wait(100)
    assert len(fake.starts) == 9
    fake.hold(is_held=False)
    assert fake.finish().counts.succeeded == 40


def test_a_narrow_hold_lets_the_rest_run(fake):
    fake.start(stage(tasks=20), nodes=1).until(lambda: fake.running)
    fake.hold({"i": ["10", "11"]})
    fake.until(lambda: len(fake.completed) == 18)
    fake.hold({"i": ["10"]}, is_held=False)
    fake.hold({"i": ["11"]}, is_held=False)
    assert not fake.summary().held and fake.finish().counts.succeeded == 20


@pytest.mark.parametrize("mode", ["pool", "jobs"])
def test_prioritized_tasks_start_next_after_what_they_need(fake, mode):
    first, then = stage(tasks=40, seconds=60), stage("then", tasks=40, needs=[Need("t", ("i",))])
    fake.start(first, then, nodes=1, mode=mode).until(lambda: len(fake.running) == 4)
    assert fake.prioritize({"stage": ["then"], "i": ["33"]}).lines == [
        "1 task will start next, after 1 that they need."
    ]
    fake.kill_coordinator()
    fake.until(lambda: len(fake.starts) >= 8)
    assert "t[i=33]" in [task for task, _, _ in fake.starts[4:8]]


@pytest.mark.parametrize(
    ("these", "others", "flags"),
    [
        ([{"a": "1", "b": "x y"}], [{"a": "1", "b": "z"}], """ --only 'b="x y"'"""),
        ([{"a": "1", "b": "2"}], [{"a": "1", "b": "1"}, {"a": "2", "b": "2"}], " --only a=1 --only b=2"),
        ([{"a": "1", "b": "2"}, {"a": "2", "b": "1"}], [{"a": "1", "b": "1"}, {"a": "2", "b": "2"}], None),
    ],
)
def test_the_flags_that_stop_dropped_tasks_stop_no_other(these, others, flags):
    assert flags_for(Stage("t"), these, others) == (flags and "--only stage=t" + flags)
