"""Tasks that ask for a part of a GPU."""

import json
from collections import Counter

import pytest
from test_slurm import sweep
from testbed import until

NOTE = 'mark "on $CUDA_VISIBLE_DEVICES with $OUTLAST_GPUS"'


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


def test_ssh_hosts_share_their_gpus(site):
    site.env["CUDA_VISIBLE_DEVICES"] = "0"
    site.define(lab={"hosts": "n[1-2]", "pass_env": ["MARKS", "PATH", "CUDA_VISIBLE_DEVICES"]})
    site.recipe(sweep(5, f"{NOTE}; await go", resources={"gpus": 0.5}))
    site.run("--on", "lab", "--detach")
    assert Counter(node for _, node, _ in site.await_marks("on 0 with 0.5", 4)) == {"n1": 2, "n2": 2}
    until(lambda: site.status()["counts"]["waiting"] == 1, "just one task to wait")
    site.touch("go")
    site.outlast("wait")


@pytest.mark.parametrize("resources", [{"gpus": 1.5}, {"gpus": 0.001}, {"gpus": 0.5, "nodes": 2}])
def test_a_part_that_cannot_be_given_is_refused(project, resources):
    project.recipe(sweep(1, resources=resources))
    error = project.outlast("plan", "r.yaml", code=2).stderr
    assert "r.yaml:1" in error and "GPU" in error
