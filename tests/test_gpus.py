"""Sick GPUs. nvidia-smi and DCGM are stand-ins here."""

import json

import gpu_tools
import pytest
from harness import ROOT
from test_slurm import sweep
from testbed import until

from outlast.agent.node import gpus


def on_gpus(project, devices, state, script='mark "on$CUDA_VISIBLE_DEVICES"', **site):
    gpu_tools.install(project)
    project.touch(f"gpu.{state}.all")
    project.env["CUDA_VISIBLE_DEVICES"] = devices
    sites = {"local": {"backend": "local", "health_timeout": "3s", **site}}
    project.recipe(json.dumps(json.loads(sweep(4, script, resources={"gpus": 1})) | {"sites": sites}))


def test_a_gpu_that_goes_bad_ends_its_own_attempt_and_its_neighbour_works_on(site):
    gpu_tools.install(site)
    script = 'mark "on$CUDA_VISIBLE_DEVICES"; [ $OUTLAST_ATTEMPT = 1 ] || mark again; await go'
    site.recipe(sweep(12, script, resources={"gpus": 1}))
    site.run("--on", "slurm", "--detach")
    site.await_marks("on0", 4), site.await_marks("on1", 4)
    site.touch("gpu.ecc.n2")
    until(lambda: ["node_fault"] in site.causes().values(), "the attempt to be ended", every=0.5)
    site.touch("go")
    site.outlast("wait")
    (victim,) = (task for task, node, _ in site.marks("on0") if node == "n2")
    assert {task: causes for task, causes in site.causes().items() if causes != [None]} == {
        victim: ["node_fault", None]
    }
    assert (site.status()["quarantined"], site.status()["quarantined_gpus"]) == ([], ["n2:0"])
    assert "ecc.errors.uncorrected.volatile.total is 1" in site.outlast("why", victim).stdout
    assert "GPU 0 is set aside" in site.outlast("nodes").stdout
    site.assert_clean()


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ("lost", "fallen off the bus"),
        ("hung", "did not answer within 3s"),
        ("exit6", "the GPU was not found"),
        ("exit255", "exited 255"),
        ("unlisted", "does not list it"),
        ("xid", "XID 79"),
    ],
)
def test_a_sick_gpu_gets_no_work_and_the_other_does(project, state, words):
    on_gpus(project, "0,1", state)
    assert words in project.run().stderr and len(project.marks("on1")) == 4


@pytest.mark.parametrize(
    ("devices", "state", "words"),
    [("0", "lost", "off the bus"), ("0,1", "exit18", "library differ"), ("MIG-0def", "ecc", "ecc")],
)
def test_with_no_sound_gpu_the_run_says_why(project, devices, state, words):
    on_gpus(project, devices, state)
    assert words in project.run(code=2).stderr and project.marks("start") == []
    project.assert_nothing_left()


@pytest.mark.parametrize(
    ("devices", "state", "site"),
    [
        ("1", "xid", {}),
        ("1", "lost", {}),
        ("MIG-1def", "ecc", {}),
        ("0", "link", {}),
        ("0", "ecc", {"gpu_checks": False}),
    ],
)
def test_what_is_not_a_fault_of_our_gpu_stops_nothing(project, devices, state, site):
    on_gpus(project, devices, state, **site)
    project.run()
    assert (project.status()["quarantined"], project.status()["quarantined_gpus"]) == ([], [])


def test_the_sites_own_dcgm_watches_are_kept(project):
    on_gpus(project, "0", "none")
    project.tool("dcgmi", '#!/bin/sh\necho "$*" >> $MARKS/../calls; echo "| Overall Health | Healthy |"\n')
    project.run()
    assert set(project.read("calls").splitlines()) == {"health -c"}


def test_a_gpu_on_which_every_task_fails_is_found_by_comparison(site):
    site.recipe(sweep(100, "sleep 0.5; [ $OUTLAST_NODE:$CUDA_VISIBLE_DEVICES != n2:0 ]", resources={"gpus": 1}))
    site.run("--on", "slurm")
    assert (site.status()["quarantined"], site.status()["quarantined_gpus"]) == ([], ["n2:0"])


def test_captured_nvidia_smi_output_is_read():
    paths = sorted((ROOT.parent / "shared/gpu/nvidia-smi").glob("*.csv"))
    if not paths:
        pytest.skip("the captured files are not beside this checkout")
    for path in paths:
        idle, loaded = gpus.parse_readings(path.read_text())
        assert idle.fault is None and loaded.fault is None and loaded.memory_mb >= idle.memory_mb
        assert (loaded.utilisation is None) == ("mig" in path.name)
