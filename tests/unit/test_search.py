"""A search's keys, its values, and what an agent tells of a trial."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.agent.attempts.metrics import Reporter
from outlast.base.errors import OutlastError
from outlast.base.metrics import MetricsReader
from outlast.protocol.plan import Site, Stage
from outlast.protocol.search import Dimension, Scale
from outlast.recipe.load import build_stages, read_recipes
from outlast.search import space

RECIPE = """\
stages:
  t:
    run: echo $lr
    search:
      min: loss
      trials: 4
      space:
        lr: {log: [1e-5, 1e-2]}
  after:
    run: "true"
    needs: [{stage: t, best: {max: acc, top: 2, peak: true}}]
"""


def read(tmp_path, text):
    (tmp_path / "r.yaml").write_text(text)
    recipes = read_recipes([str(tmp_path / "r.yaml")])
    stages = build_stages(recipes, Site(), {}, {}, {})
    recipes.problems.raise_any()
    return stages


def test_a_plan_keeps_its_search_and_its_best(tmp_path):
    for stage in read(tmp_path, RECIPE):
        assert Stage.from_json(json.loads(json.dumps(stage.to_json()))) == stage


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("[1e-5, 1e-2]", "[0, 1]", ":8: .*above zero"),
        ("[1e-5, 1e-2]", "[1e-2, 1e-5]", ":8: .*lower end first"),
        ("[1e-5, 1e-2]", "[1, 2, 3]", ":8: .*two numbers"),
        ("[1e-5, 1e-2]", "[1, nan]", ":8: .*not a number"),
        ("[1e-5, 1e-2]", "0.1", ":8: .*takes a list"),
        ("log: [1e-5, 1e-2]", "int: [1, 2.5]", ":8: .*whole numbers"),
        ("log:", "loguniform:", ":8: .*not a known key"),
        ("{log: [1e-5, 1e-2]}", "{log: [1, 2], int: [1, 2]}", ":8: .*exactly one"),
        ("{log: [1e-5, 1e-2]}", "[]", ":8: .*empty"),
        ("lr: {", "trial: {", ":8: .*taken"),
        ("lr: {", "PATH: {", ":8: .*shadow"),
        ("min: loss", "min: loss\n      max: acc", ":5: .*exactly one of `min`"),
        ("trials: 4", "trials: 10001", ":6: .*limit is 10,000"),
        ("trials: 4", "trials: 0", ":6: "),
        ("run: echo $lr", "run: echo\n    matrix: {lr: [1]}", ":4: .*Keep it in one place"),
        ("run: echo $lr", "run: echo\n    resources: {cpus: $lr}", ":4: .*Move it to the `matrix`"),
        ("run: echo $lr", "run: echo\n    shards: {count: 2}", ":5: .*cannot have `shards`"),
        ("stage: t,", "stage: t, same: lr,", ":11: .*is sampled"),
        ("max: acc, ", "", ":11: .*exactly one of `min`"),
        ("stages:", "budget: {gpu: 200}\nstages:", ":1: .*Write 200h"),
    ],
)
def test_a_bad_search_is_refused_by_line(tmp_path, old, new, said):
    with pytest.raises(OutlastError, match="r.yaml" + said):
        read(tmp_path, RECIPE.replace(old, new))


@given(st.lists(st.floats(-1e15, 1e15), min_size=3, max_size=3, unique=True).map(sorted))
def test_a_value_as_text_lies_in_its_range_and_near_what_was_drawn(numbers):
    low, drawn, high = numbers
    dimension = Dimension("x", Scale.UNIFORM, low, high)
    text = space.as_text(dimension, drawn)
    assert dimension.holds(text) and abs(float(text) - drawn) <= (high - low) * 1e-4


def append(path, *entries):
    with path.open("a") as file:
        file.writelines(json.dumps(each) + "\n" for each in entries)


@given(losses=st.lists(st.integers(0, 50), min_size=2, max_size=12), reads=st.sets(st.integers(0, 36)))
def test_the_peak_has_the_other_metrics_of_its_step_however_the_file_is_read(tmp_path_factory, losses, reads):
    path = tmp_path_factory.mktemp("peak") / "metrics"
    reader = MetricsReader(str(path))
    lines = [
        {"step": step, key: value}
        for step, loss in enumerate(losses)
        for key, value in (("lr", -step), ("loss", loss), ("saved", f"at-{step}"))
    ]
    for place, line in enumerate(lines):
        append(path, line)
        if place in reads:
            reader.read()
    reader.read(is_whole=True)
    step = losses.index(min(losses))
    assert reader.curves()["loss"]["at_low"] == {"step": step, "lr": -step, "saved": f"at-{step}"}


def test_an_old_trial_still_tells_each_new_point_at_once_and_few_in_all(tmp_path):
    path, told = tmp_path / "metrics", []
    reporter = Reporter(str(path), watched="loss")
    for step in range(3000):
        append(path, {"step": step, "loss": 1 / (step + 1)})
        reporter.read()
        told.append(reporter.news(100_000 + step / 1000) is not None)
    assert all(told[:64]) and sum(told) < 300


def test_the_time_left_leaves_out_the_start(tmp_path):
    path = tmp_path / "metrics"
    reporter = Reporter(str(path))
    for age, step in ((600, 1000), (620, 1010)):
        append(path, {"step": step, "total_steps": 1110})
        reporter.read()
        reporter.news(age)
    assert reporter.seconds_left(625) == 195
