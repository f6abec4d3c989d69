"""Metrics and `stats` count each row, second and attempt once."""

import json

import pytest

TRAINER = """
    import os, pathlib, sys, time, outlast
    saved = pathlib.Path(sys.argv[1], "step")
    first = int(saved.read_text()) + 1 if saved.exists() and os.environ["resumes"] == "yes" else 1
    for step in range(first, 7):
        outlast.record(epoch=step, step=1, accuracy=0.9 if (step, os.environ["OUTLAST_ATTEMPT"]) == (2, "1") else step / 10)
        saved.write_text(str(step))
        if step == 3 and os.environ["OUTLAST_ATTEMPT"] == "1":
            sys.exit(1)
"""


def test_attempts_that_a_success_resumed_from_its_folder_are_part_of_it(project):
    project.write("train.py", TRAINER)
    project.recipe("""
        stages:
          t: {matrix: {resumes: ["yes", "no"]}, retries: 1, run: 'python train.py "$OUTLAST_TASK_DIR"'}
    """)
    project.run()
    rows = project.json("results", "--max", "accuracy", "--peak")["results"]
    assert [(row["params"]["resumes"], row["peak"]) for row in rows] == [("yes", 0.9), ("no", 0.6)]
    resumed, restarted = ([each["wall_seconds"] for each in task["attempts"]] for task in project.tasks().values())
    stats = project.json("stats")
    assert [row["runtime_seconds"] for row in stats["per_shard"]] == pytest.approx(
        [sum(resumed), restarted[1]], abs=0.001
    )
    assert stats["time"]["cpu"]["useful_seconds"] == pytest.approx(sum(resumed) + restarted[1], abs=0.002)
    assert stats["time"]["cpu"]["lost_seconds"] == {"error": pytest.approx(restarted[0], abs=0.002)}


def test_a_row_that_goes_through_a_chain_counts_once_and_redone_work_is_not_useful(project):
    project.write("in.txt", "".join(f"{number}\n" for number in range(30)))
    project.write("steps.py", "def fewer(rows): return rows[1:]")
    first, second = {"input": "in.txt", "count": 2}, {"from": "a", "merge": "out.txt"}
    stages = {
        name: {"shards": shards, "map": {"call": "steps:fewer"}} for name, shards in (("a", first), ("b", second))
    }
    project.recipe(json.dumps({"stages": stages}))
    project.run()
    project.run("--redo", "stage=b")
    stats, tasks = project.json("stats"), project.tasks().values()
    totals = [stats["aggregate"][f"total_rows_{key}"] for key in ("processed", "all_attempts", "written")]
    assert totals == [30, 30, 26]
    assert project.json("stats", "--only", "stage=b")["aggregate"]["total_rows_processed"] == 28
    walls, time = [[each["wall_seconds"] for each in task["attempts"]] for task in tasks], stats["time"]["cpu"]
    assert time["useful_seconds"] + time["loading_seconds"] == pytest.approx(sum(own[-1] for own in walls), abs=0.01)
    assert time["lost_seconds"] == {"discarded": pytest.approx(sum(sum(own[:-1]) for own in walls), abs=0.01)}


def test_an_array_of_one_number_is_ranked_as_that_number_and_a_list_is_refused(project):
    script = "import numpy, outlast; outlast.record(loss=numpy.array([[$i / 4]]), losses=[$i, 0], text='$i.5', n=1)"
    project.recipe(json.dumps({"stages": {"t": {"matrix": {"i": [3, 1]}, "run": f'python -c "{script}"'}}}))
    project.run()
    assert [row["metrics"]["loss"] for row in project.json("results", "--min", "loss")["results"]] == [0.25, 0.75]
    for metric in ("losses", "text"):
        assert "cannot be ranked" in project.outlast("results", "--min", metric, "--top", 1, code=2).stderr
