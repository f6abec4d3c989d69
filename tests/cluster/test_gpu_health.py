"""Sick GPUs. nvidia-smi and DCGM are stand-ins here."""

import gpu_tools
from harness import on_cluster
from subjects.slurm import sweep
from testbed import until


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
    assert "GPU 0 is quarantined" in site.outlast("nodes").stdout
    site.assert_clean()


def test_a_gpu_on_which_every_task_fails_is_found_by_comparison(site):
    site.recipe(sweep(100, "sleep 0.5; [ $OUTLAST_NODE:$CUDA_VISIBLE_DEVICES != n2:0 ]", resources={"gpus": 1}))
    site.run("--on", "slurm")
    assert (site.status()["quarantined"], site.status()["quarantined_gpus"]) == ([], ["n2:0"])


@on_cluster(partitions={"main": {"Nodes": "n1"}})
def test_jobs_of_one_gpu_get_past_a_sick_one_that_slurm_hands_out_first(site):
    gpu_tools.install(site)
    site.touch("gpu.ecc.n1")
    site.define(quick={"mode": "jobs"})
    site.recipe(sweep(3, 'mark "on$CUDA_VISIBLE_DEVICES"', resources={"gpus": 1}, max_parallel=1))
    site.run("--on", "quick", timeout=90)
    assert len(site.marks("on1")) == 3 and site.status()["quarantined_gpus"] == ["n1:0"]
    assert len(list(site.path.glob(".outlast/*/agents/*"))) <= 6  # and not one after another on the sick GPU
    site.assert_clean()
