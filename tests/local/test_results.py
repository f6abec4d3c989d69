"""`results`, the history of metrics, and sweeps of one command."""

import html
import json
import re

import pytest
from browser import dom_after
from testbed import until

# The loss dips at step 2 by `dip`, and ends at lr + seed / 3.
TRAIN = """
import json, os, sys
lr, seed = float(os.environ["lr"]), int(os.environ["seed"])
with open(os.environ["OUTLAST_METRICS"], "a") as file:
    for step, loss in enumerate([50, -lr, lr + seed / 3]):
        print(json.dumps({"step": step, "loss": loss}), file=file)
sys.exit((lr, seed) == (1e1, 2))
"""


@pytest.fixture
def swept(project):
    project.write("train.py", TRAIN)
    project.outlast("run", "--script", "python train.py", "--set", "lr=2,1e1,0.5", "--set", "seed=1,2", code=1)
    return project


def rows(project, *flags):
    return project.json("results", *flags, code=0)["results"]


def test_results_sort_by_the_last_value_the_best_one_or_a_mean(swept):
    every = rows(swept, "--min", "loss")
    assert [(row["params"]["lr"], row["params"]["seed"]) for row in every[:3]] == [
        ("0.5", "1"),
        ("0.5", "2"),
        ("2", "1"),
    ]
    assert set(every[-1]) == {"id", "dir", "params", "state", "metrics", "code"}
    assert (every[-1]["state"], every[-1]["metrics"]["loss"]) == ("failed", 10 + 2 / 3)
    assert [row["peak"] for row in rows(swept, "--min", "loss", "--peak", "--top", 3)] == [-10, -10, -2]
    best, _, worst = rows(swept, "--min", "loss", "--mean-over", "seed")
    assert (best["params"], best["count"], "id" in best) == ({"lr": "0.5"}, 2, False)
    assert (best["metrics"]["loss"], best["std"]["loss"]) == pytest.approx((1, 2**0.5 / 6))
    assert (worst["count"], worst["state"]) == (1, "failed")
    assert "0.8333" in swept.outlast("results", "--only", "lr=0.5").stdout.split()
    assert 'Did you mean "loss"' in swept.outlast("results", "--max", "los", code=2).stderr
    assert 'Did you mean "seed"' in swept.outlast("results", "--mean-over", "seeds", code=2).stderr


def test_the_page_sorts_rounds_and_draws_curves_in_chromium(swept, tmp_path):
    swept.outlast("report", "--html", "r.html")
    probe = """
        const names = [...byId("columns").cells].map((cell) => cell.textContent), seen = {};
        for (const name of ["lr", "loss", "loss again"]) {
            const place = names.indexOf(name.split(" ")[0]);
            byId("columns").cells[place].firstChild.click();
            seen[name] = [...byId("tasks").rows].map((row) => row.cells[place].textContent);
        }
        const hasLeader = (canvas) => new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer).includes(0xffb06325);
        seen.plots = [...byId("metrics").querySelectorAll("canvas")].map((canvas) => [canvas.ariaLabel, hasLeader(canvas)]);
        seen.ticks = linearAxis(0.137, 0.912).ticks.map(([, text]) => text);
        document.body.dataset.seen = JSON.stringify(seen);
    """
    seen = json.loads(
        html.unescape(re.search('data-seen="(.*?)"', dom_after(swept.read("r.html"), probe, tmp_path))[1])
    )
    assert seen["lr"] == ["0.5", "0.5", "2", "2", "1e1", "1e1"]
    assert seen["loss"] == seen["loss again"][::-1] == ["0.8333", "1.167", "2.333", "2.667", "10.33", "10.67"]
    assert seen["plots"] == [
        ["The metric of each task over its steps", True],
        ["loss against lr", True],
        ["loss against seed", True],
    ]
    assert {"0.2", "0.4", "0.6", "0.8"} <= set(seen["ticks"])


def test_running_tasks_show_their_metrics_and_lead_the_display(project):
    script = """echo "{\\"val_acc\\": 0.$n}" >> "$OUTLAST_METRICS"; await go"""
    project.outlast("run", "--script", script, "--set", "n=1,7", "-j", 2, "--detach")

    def both():
        found = rows(project, "--max", "val_acc")
        return all(row["metrics"] for row in found) and found

    found = until(both, "live metrics", every=0.5)
    assert [(row["state"], row["metrics"]["val_acc"]) for row in found] == [("running", 0.7), ("running", 0.1)]
    display = project.start("wait")
    assert "n=7" in next(line for line in display.stderr if line.startswith("Highest val_acc"))
    watcher = project.start("results", "--watch", "--json")
    project.touch("go")
    assert watcher.communicate(timeout=100)[0].count('"succeeded"') >= 2 and watcher.returncode == 0


def test_a_mean_counts_only_the_tasks_that_reported(project):
    script = """[ $seed = 1 ] && key=loss || key=other; echo "{\\"$key\\": 1}" >> "$OUTLAST_METRICS" """
    project.outlast("run", "--script", script, "--set", "seed=1,2,3")
    assert [row["count"] for row in rows(project, "--min", "loss", "--mean-over", "seed")] == [1]


def test_means_leave_out_a_stage_without_metrics_but_not_a_setting_that_failed(project):
    project.recipe("""
        stages:
          fetch: {run: "true"}
          train:
            matrix: {lr: [1, 2], seed: [1, 2]}
            run: |
              [ $lr = 1 ]
              echo '{"loss": 1}' >> "$OUTLAST_METRICS"
    """)
    project.run(code=1)
    for sorting in ([], ["--min", "loss"]):
        means = [(row["params"], row["count"], row["state"]) for row in rows(project, *sorting, "--mean-over", "seed")]
        assert means == [({"lr": "1"}, 2, "succeeded"), ({"lr": "2"}, 0, "failed")]
    (unmeasured,) = rows(project, "--only", "lr=2", "--mean-over", "seed")
    assert (unmeasured["count"], unmeasured["state"]) == (0, "failed")


def test_python_gets_flat_rows(project):
    project.recipe("""
        stages:
          t:
            matrix: {state: [a], n: [3]}
            run: |
              echo '{"n": 1, "loss": 0.5}' >> "$OUTLAST_METRICS"
    """)
    said = project.python("import json, outlast; print(json.dumps(outlast.run('r.yaml').results()))").stdout
    row = {"id": "t[n=3,state=a]", "n": "3", "params.state": "a", "state": "succeeded", "metrics.n": 1, "loss": 0.5}
    assert json.loads(said) == [row | {"code": None}]


def test_a_task_that_logs_very_many_points_leaves_few(project):
    lines = """seq 200000 | awk '{ print "{\\"step\\": " $1 ", \\"loss\\": " ($1 == 777 ? -1 : $1) "}" }'"""
    project.outlast("run", "--script", lines + ' >> "$OUTLAST_METRICS"')
    (row,) = rows(project, "--min", "loss", "--peak")
    assert (row["peak"], row["metrics"]) == (-1, {"step": 777, "loss": 200000})
    kept = [path for path in project.path.glob(".outlast/**/*") if path.is_file() and path.name != "reserve"]
    assert sum(path.stat().st_size for path in kept) < 50_000


def test_another_script_is_other_work_and_a_new_value_is_a_new_task(project):
    for script, values in [("mark one", "1"), ("mark one", "1,2"), ("mark two", "1")]:
        project.outlast("run", "--script", script, "--set", f"n={values}")
    assert (sorted(project.counts("one").values()), len(project.marks("two"))) == ([1, 1], 1)
