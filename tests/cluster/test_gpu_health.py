"""Sick GPUs. nvidia-smi and DCGM are stand-ins here."""

import gpu_tools
import pytest
from subjects.gpu_health import on_gpus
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


def test_a_gpu_on_which_every_task_fails_is_found_by_comparison(site):
    site.recipe(sweep(100, "sleep 0.5; [ $OUTLAST_NODE:$CUDA_VISIBLE_DEVICES != n2:0 ]", resources={"gpus": 1}))
    site.run("--on", "slurm")
    assert (site.status()["quarantined"], site.status()["quarantined_gpus"]) == ([], ["n2:0"])
