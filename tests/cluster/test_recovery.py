"""Causes, blame, health checks, hangs, memory and checkpoints."""

import pytest
from subjects.recovery import HOG, checkpointing
from subjects.slurm import sweep
from testbed import until


@pytest.mark.parametrize("on", ["slurm", "arrays", "lab"])
def test_a_black_hole_node_and_a_poison_task(site, on):
    site.define(arrays={"mode": "jobs"})
    poison = "[ $i != 7 ] || { echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'; exit 1; }"
    site.recipe(sweep(40, f"[ $OUTLAST_NODE != n2 ]; sleep 2; {poison}"))
    site.run("--on", on, code=1)
    site.assert_each_done_once(39)
    assert "t[i=7]" not in site.counts("done") and site.status()["quarantined"] == ["n2"]
    assert sum(where == "n2" for _, where, _ in site.marks("start")) <= 12
    victim = next(task for task, where, _ in site.marks("start") if where == "n2" and task != "t[i=7]")
    assert "n2 was found to be at fault" in site.outlast("why", victim).stdout
    assert site.json("stats", code=0)["time"]["cpu"]["lost_seconds"]["node_fault"] > 0
    assert "n2 is quarantined" in site.outlast("why").stdout and "n2" in site.outlast("report", "--html", "-").stdout
    site.assert_clean()


def test_a_node_set_aside_is_excluded_remembered_and_can_be_forgiven(site):
    sbatch = site.spy("sbatch")
    site.define(quick={"health": "test $(hostname) != n1 || { echo 'scratch is read-only'; false; }"})
    site.recipe(sweep(8, "sleep 1"))
    site.run("--on", "quick")
    assert "n1" not in {where for _, where, _ in site.marks("start")}
    assert "scratch is read-only" in site.outlast("nodes").stdout
    assert "n1 is left out" in site.run("--on", "slurm", "--dir", "second").stderr
    assert "--exclude=n1" in sbatch()[-1]
    site.outlast("nodes", "--forgive", "n1", "--avoid", "n[2-4]")
    site.run("--on", "slurm", "--dir", "third")
    assert {where for _, where, _ in site.marks("start")[-8:]} == {"n1"}
    site.outlast("nodes", "--avoid", "n1")
    assert "No node is left" in site.run("--on", "slurm", "--dir", "fourth", code=2).stderr
    site.assert_clean()


def test_a_check_that_every_node_fails_is_said_and_not_remembered(site):
    site.define(quick={"health": "sleep 600", "health_timeout": "1s"})
    site.recipe(sweep(2))
    assert site.run("--on", "quick", code=2).stderr.count("did not end within 1s") >= 4
    site.run("--on", "slurm")
    site.assert_clean()


def test_a_stage_that_fails_alike_everywhere_is_paused(site):
    site.recipe(sweep(300, 'echo "No module named torch (task $i)"; false'))
    assert site.run("--on", "slurm", code=1).text.count("t is paused") == 1
    assert len(site.counts("start")) < 80 and site.status()["quarantined"] == []
    site.assert_clean()


def test_one_greedy_task_does_not_take_a_pools_node_down(site):
    site.recipe(sweep(4, f"if [ $i = 1 ]; then {HOG.format(450, 60)}; else await go; fi", resources={"mem": "300M"}))
    site.run("--on", "slurm", "--detach")
    until(lambda: site.status()["counts"]["failed"], "the greedy one to be killed", every=0.5)
    site.touch("go")
    site.outlast("wait", code=1)
    assert list(site.causes().values()) == [["oom"], [None], [None], [None]]


def test_slurms_own_memory_kill_is_recognised(site):
    site.define(arrays={"mode": "jobs", "lost_after": "60s"})
    # With its agent stopped, Slurm is the one to notice.
    site.recipe(
        sweep(
            1,
            f"[ $OUTLAST_MEM_MB != 100 ] || {{ kill -STOP $PPID; {HOG.format(400, 60)}; }}",
            resources={"mem": "100M", "max_mem": "1G"},
        )
    )
    site.run("--on", "arrays")
    assert site.causes() == {"t[i=1]": ["oom", None]}
    site.assert_clean()


def test_a_trainer_saves_when_it_is_preempted(site):
    site.define(quick={"options": ["--partition=scavenge"]})
    checkpointing(site, 1)
    site.run("--on", "quick", "--detach")
    site.await_marks("start")
    site.cluster.slurm("srun", "--nodes=4", "--exclusive", "true")
    site.outlast("wait")
    assert site.causes() == {"t": ["preempted", None]} and site.read("out") == "saved\ntraining complete\n"
    site.assert_clean()


@pytest.mark.parametrize("keys", [{}, {"launch": "head", "resources": {"nodes": 2}}], ids=["one-node", "head"])
def test_a_trainer_saves_before_its_allocation_ends(site, keys):
    site.define(quick={"time": "25s"})
    checkpointing(site, 1, **keys)
    site.run("--on", "quick")
    assert site.causes() == {"t": ["preempted", None]} and site.read("out") == "saved\ntraining complete\n"
    site.assert_clean()
