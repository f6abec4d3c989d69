"""Run folders as each release wrote them. The samples in `samples/` never change."""

import json

from subjects.run_folder_formats import unpack


def test_a_slurm_run_of_format_1_that_lost_everything_midway_opens_whole_and_resumes(site):
    """`attempts.json` is what the release that wrote it said of it."""
    unpack("1-interrupted", site)
    tasks = site.json("status", "--tasks", "--dir", "run")["tasks"]
    assert {task["id"]: task["attempts"] for task in tasks} == json.loads(site.read("attempts.json"))
    assert site.json("status", "--dir", "run")["quarantined"] == ["n2"]
    assert "rank 1 of 2" in site.outlast("logs", "pair", "--dir", "run").stdout
    site.touch("go")
    site.run("--on", "quick", "--dir", "run")
    assert [(task, attempt) for task, _, attempt in site.marks("training")] == [("train", 3)]
    assert next(site.path.glob("run/tasks/train-*/steps")).read_text() == "step\n" * 3
    assert site.json("status", "--dir", "run")["counts"]["succeeded"] == 32
    site.assert_clean()
