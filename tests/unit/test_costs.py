"""Costs grow no faster than the job, and next to nothing is done while nothing happens. None of this is timed."""

import itertools

import pytest
from bare_core import Run
from fake_site import FakeSite, stage
from harness import lines_run
from hypothesis import given
from hypothesis import strategies as st

from outlast.base.errors import OutlastError
from outlast.base.taskid import format_id
from outlast.core import events
from outlast.core.scheduling.ready import ReadyQueue
from outlast.core.state.records import StageState
from outlast.core.views import leaders
from outlast.protocol.plan import Need, Stage
from outlast.recipe.expand import matrix_ids
from outlast.recipe.expand.table import read_table
from outlast.recipe.expand.tasks import expand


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
        patch.setattr("outlast.recipe.expand.matrix_ids._MOST_SPELT_OUT", 4)
        if kept:
            assert list(expand(Stage("t", matrix=[axes], exclude=excludes)).ids) == [
                format_id("t", each) for each in kept
            ]


def test_a_table_is_counted_before_it_is_parsed_but_not_its_blank_rows_or_line_breaks(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("a,b\n" + '1,"x' + "\ny" * 300 + '"\n' + ",\n\n" * 300)
    assert len(read_table(str(path), [], most_rows=1)) == 1
    path.write_text("a,b\n" + "same,row\n" * 300)
    with pytest.raises(OutlastError, match=r"t\.csv has over 1 rows"):
        read_table(str(path), [], most_rows=1)


def test_the_leaders_of_a_large_run_are_found_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(leaders, "RESULTS_A_LOOK", 10)
    run = Run(Stage("t", matrix=[{"i": ranged(45)}]), cpus=8, is_checked=False)
    run.drain()
    run.state.metrics.update({task: {"loss": abs(task % 20 - 13)} for task in range(45)} | {44: {"loss": -1}})
    board = leaders.Leaderboard(run.state)
    looks = [board.look() for _ in range(7)]
    assert [row.id for row in looks[-1].tasks] == ["t[i=45]", "t[i=14]", "t[i=34]"] and looks[4] == looks[-1]
