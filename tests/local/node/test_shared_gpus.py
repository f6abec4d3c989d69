"""Tasks that ask for a part of a GPU."""

import json

import pytest
from subjects.shared_gpus import NOTE
from subjects.slurm import sweep
from testbed import until


def test_parts_fill_one_gpu_before_the_next_and_never_meet_a_whole_task(project):
    project.env["CUDA_VISIBLE_DEVICES"] = "4,5"
    parts = {"matrix": {"i": {"range": [1, 5]}}, "resources": {"gpus": 0.3}, "run": f"{NOTE}; mark start; await go"}
    whole = {"resources": {"gpus": 1}, "run": f"{NOTE}; mark start; await go"}
    project.recipe(json.dumps({"stages": {"whole": whole, "parts": parts}}))
    project.run("-j", 8, "--detach")
    project.await_marks("start", 4)
    until(lambda: project.status()["counts"]["waiting"] == 2, "just two tasks to wait")
    assert (len(project.marks("on 4 with 1")), len(project.marks("on 5 with 0.3"))) == (1, 3)
    project.touch("go")
    project.outlast("wait")


@pytest.mark.parametrize("resources", [{"gpus": 1.5}, {"gpus": 0.001}, {"gpus": 0.5, "nodes": 2}])
def test_a_part_that_cannot_be_given_is_refused(project, resources):
    project.recipe(sweep(1, resources=resources))
    error = project.outlast("plan", "r.yaml", code=2).stderr
    assert "r.yaml:1" in error and "GPU" in error
