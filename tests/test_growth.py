"""Costs grow no faster than the job, and next to nothing is done while nothing happens. None of this is timed."""

import itertools
import json
import os
import shutil
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest
from bare_core import Run
from fake_site import FakeSite, stage
from file_calls import calls_a_second
from harness import lines_run, unavailable
from hypothesis import given
from hypothesis import strategies as st
from testbed import until, why_unavailable

from outlast.base.errors import OutlastError
from outlast.base.process import procs
from outlast.base.taskid import format_id
from outlast.coordinator.pacing import QUICKEST, Pacing
from outlast.core import events
from outlast.core.scheduling.ready import ReadyQueue
from outlast.core.state.records import StageState
from outlast.core.views import leaders
from outlast.protocol import requests
from outlast.protocol.plan import Need, Stage
from outlast.protocol.programs import PEER
from outlast.recipe.expand import matrix_ids
from outlast.recipe.expand.table import read_table
from outlast.recipe.expand.tasks import expand
from outlast.store import inbox


def ranged(count):
    return {"range": [1, count, 1, 0]}


@pytest.mark.parametrize(
    "needs_of",
    [lambda n: [Need(f"s{n - 1}")], lambda n: [Need(f"s{n - 1}", ("i",))], lambda n: [Need("s0")], lambda n: []],
    ids=["a chain", "a chain of `same`", "a fan", "side by side"],
)
def test_a_step_costs_the_same_however_many_stages_wait(needs_of):
    def cost(count):
        stages = [Stage(f"s{n}", matrix=[{"i": ["0"]}], needs=needs_of(n) if n else []) for n in range(count)]
        made = []
        listing = lines_run(lambda: made.append(Run(*stages, is_checked=False)))
        run = made[0]

        def finish_a_few():
            for _ in range(4):
                for rank in run.running:
                    run.finish(rank)
                run.read(next(iter(run.agents.values())))
                run.handle(events.Tick())
                for agent in run.agents.values():
                    agent.start_what_fits(run.now)

        for _ in range(3):
            run.step()
        finish_a_few()
        stepping = lines_run(finish_a_few)
        again = lines_run(run.begin)
        run.engine.validate()
        return listing / count, stepping, again / count

    assert cost(300) == pytest.approx(cost(30), rel=0.2)


GROWING = {
    "merge targets": lambda n: {"matrix": [{"i": ranged(n)}], "shards": {"count": 2, "merge": "out/$i.jsonl"}},
    "excludes": lambda n: {"matrix": [{"i": ranged(2 * n)}], "exclude": [{"i": [str(i)]} for i in range(n)]},
    "excludes of shards": lambda n: GROWING["excludes"](n) | {"shards": {"count": 1}},
}


@pytest.mark.parametrize("kind", GROWING)
def test_ten_times_the_input_is_ten_times_the_work_to_expand(kind, tmp_path):
    few, many = (Stage("t", folder=str(tmp_path), **GROWING[kind](count)) for count in (50, 500))
    expand(few)
    assert lines_run(lambda: expand(many)) < 11 * lines_run(lambda: expand(few))


def test_sizing_a_job_for_many_sizes_costs_in_proportion(tmp_path):
    def lines_for(count):
        fake = FakeSite(tmp_path / str(count))
        fake.scheduler.is_full = True
        fake.start(*(stage(f"s{i}", mem=100 + i) for i in range(count))).wait(3)
        return lines_run(
            lambda: fake.seats[0].coordinator.engine.handle(events.Provision(), fake.seats[0].coordinator._pacing.now())
        )

    assert lines_for(400) < 5 * lines_for(100)


def test_sets_of_shards_that_share_their_files_read_them_once(tmp_path, monkeypatch):
    for number in range(5):
        (tmp_path / f"{number}.wav").write_text("sound")
    read = []
    monkeypatch.setattr("outlast.shards.split.files.checksum_of", lambda path, _: read.append(path) or 0)
    stage = Stage("t", folder=str(tmp_path), matrix=[{"i": ranged(10)}], shards={"input": "*.wav", "files": 2})
    assert len(expand(stage).ids) == 30 and len(read) == 5


@given(st.lists(st.booleans(), max_size=100))
def test_retries_are_gone_through_once_whichever_are_taken(taken):
    queue = ReadyQueue(StageState(Stage("t")), None, 0, "", 0)
    queue.retries.update(dict.fromkeys(range(len(taken))))
    seen = []
    for task in queue.retries_in_order():
        seen.append(task)
        if taken[task]:
            del queue.retries[task]
    assert seen == list(range(len(taken)))


VALUES = st.lists(st.sampled_from(["1", "2", "3", "a,b", "{0}", ""]), min_size=1, unique=True)
AXES = st.dictionaries(st.sampled_from("zyx"), VALUES, min_size=1)


@given(AXES, st.lists(AXES, max_size=3))
def test_a_matrix_is_its_product_less_its_excludes(axes, excludes):
    tasks = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    kept = [task for task in tasks if not any(all(task.get(key) in each[key] for key in each) for each in excludes)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix_ids, "_LONGEST_AXIS", 2)
        patch.setattr("outlast.recipe.expand.excludes._MOST_SPELT_OUT", 4)
        if kept:
            assert list(expand(Stage("t", matrix=[axes], exclude=excludes)).ids) == [
                format_id("t", each) for each in kept
            ]


@pytest.mark.parametrize(
    "stages",
    [
        {"t": {"matrix": {"i": {"range": [1, 101_000]}}, "table": "rows.csv"}},
        {"t": {"matrix": {"i": {"range": [1, 101_000]}, "j": {"lines": "rows.csv"}}}},
        {"t": {"matrix": {"i": {"range": [1, 1010]}}, "shards": {"input": "long.jsonl", "rows": 1}}},
        {"t": {"matrix": {"i": {"range": [1, 4_000_000]}}, "shards": {"input": "long.jsonl", "rows": 1000}}},
        {"t": {"matrix": {"i": {"range": [1, 10**15]}}}},
        {name: {"matrix": {"i": {"range": [1, 4_000_000]}}, "resources": {"mem": "${i}M"}} for name in "abc"},
    ],
    ids=["table", "lines", "rows", "sets", "range", "stages"],
)
def test_too_many_tasks_are_refused_before_they_are_made(stages, project):
    project.write("rows.csv", "name\n" + "".join(f"n{row}\n" for row in range(100)))
    project.write("long.jsonl", "1\n" * 10_000)
    project.recipe(json.dumps({"stages": {name: keys | {"run": "true"} for name, keys in stages.items()}}))
    project.tool("small", '#!/bin/bash\nulimit -d 500000\nexec outlast "$@"')
    for command in ("plan", "run"):
        done = subprocess.run(
            ["small", command, "r.yaml"], cwd=project.path, env=project.env, capture_output=True, text=True
        )
        assert done.returncode == 2 and "r.yaml:1" in done.stderr and "10,000,000" in done.stderr, done.stderr


def test_a_table_is_counted_before_it_is_parsed_but_not_its_blank_rows_or_line_breaks(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("a,b\n" + '1,"x' + "\ny" * 300 + '"\n' + ",\n\n" * 300)
    assert len(read_table(str(path), [], most_rows=1)) == 1
    path.write_text("a,b\n" + "same,row\n" * 300)
    with pytest.raises(OutlastError, match=r"t\.csv has over 1 rows"):
        read_table(str(path), [], most_rows=1)


def test_waiting_for_one_more_command_does_not_look_at_those_before(project):
    program = """
        import outlast
        looks, state = [], outlast.Task.state
        outlast.Task.state = property(lambda task: looks.append(task) or state.fget(task))
        with outlast.Pool() as pool:
            for n in range(40):
                pool.add(f"true {n}")
                assert pool.wait()
            print(len(looks))
            pool.add("false"), pool.add("true")
            assert not pool.wait() and not pool.ok
    """
    assert int(project.python(program).stdout) <= 2 * 40


def test_the_leaders_of_a_large_run_are_found_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(leaders, "RESULTS_A_LOOK", 10)
    run = Run(Stage("t", matrix=[{"i": ranged(45)}]), cpus=8, is_checked=False)
    run.drain()
    run.state.metrics.update({task: {"loss": abs(task % 20 - 13)} for task in range(45)} | {44: {"loss": -1}})
    board = leaders.Leaderboard(run.state)
    looks = [board.look() for _ in range(7)]
    assert [row.id for row in looks[-1].tasks] == ["t[i=45]", "t[i=14]", "t[i=34]"] and looks[4] == looks[-1]


@pytest.mark.parametrize(
    ("queued", "mean_wall", "rest"),
    [((0, 400), 0.04, QUICKEST), ((8, 400), 0.04, 0.02), ((80, 400), 0.04, 0.1), ((80, 80), 0.0001, QUICKEST)],
)
def test_the_coordinator_rests_only_while_no_agent_can_run_out_of_tasks(fake, queued, mean_wall, rest):
    fake.start(stage(tasks=8, seconds=3000)).until(lambda: len(fake.running) == 8)
    fake.state.stage_of[0].mean_wall = mean_wall
    for agent, count in zip(fake.state.agents.values(), queued, strict=True):
        agent.free = agent.free._replace(cpus=-count)
    rests = []
    Pacing(fake.state, fake.clock, SimpleNamespace(wait=rests.append)).rest()
    assert rests == [pytest.approx(rest)]


def test_the_coordinator_seldom_looks_at_quiet_agents_and_still_hears_a_cancel(fake, monkeypatch):
    fake.start(stage(tasks=16, seconds=3000))
    fake.until(lambda: len(fake.running) == 16)
    fake.wait(60)
    coordinator, opened, real_open = fake.seats[0].coordinator, Counter(), os.open
    for _ in range(300):
        fake.clock.now += 0.2
        for agent in fake.agents:
            agent.step()
        with monkeypatch.context() as patch:
            patch.setattr(
                os, "open", lambda path, *rest: opened.update([os.path.basename(path)]) or real_open(path, *rest)
            )
            coordinator.step()
    assert 0 < opened.pop("outbox") / len(fake.agents) / 60 < 0.5 and opened.total() / 60 < 0.5
    inbox.send(fake.folder, requests.CancelRequest(None, fake.state.lease))
    fake.until(lambda: not fake.running, within=4)


@pytest.mark.repeat
def test_a_sleeping_run_makes_two_calls_a_second_at_most_and_a_new_run_in_its_place_is_left_alone(project):
    unavailable(why_unavailable())
    project.recipe("stages: {t: {run: 'mark start; await go; mark done'}}")
    project.run("--detach")
    project.await_marks("start")

    def lookups():
        return sum(rate for (kind, _), rate in calls_a_second(project.folder, 10).items() if kind == "lookup")

    until(lambda: lookups() <= 2, timeout=90)
    old = project.folder.id
    shutil.rmtree(project.path / ".outlast")
    project.run("--detach")
    project.await_marks("start", 2)
    until(lambda: not procs.marked(PEER, old))
    project.touch("go")
    project.outlast("wait")
    assert len(project.marks("done")) == 1 and project.causes() == {"t": [None]}
