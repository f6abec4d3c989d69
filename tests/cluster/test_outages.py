"""Outages and one node's faults, with real processes. Their policy has more cases on the fake scheduler."""

import json
import time

import pytest
from harness import on_cluster
from subjects.recovery import TRAINER
from subjects.slurm import sweep
from testbed import until

NO_NAMES = "if ls | grep -qx outage; then echo 'curl: (6) Could not resolve host: example.org'; exit 6; fi"


def outage(project, seconds):
    project.touch("outage")
    time.sleep(seconds)
    (project.path / "outage").unlink()


@pytest.mark.parametrize(("on", "seconds"), [("slurm", 30), ("lab", 3)])
def test_name_resolution_fails_everywhere(site, on, seconds):
    site.recipe(sweep(200, f"{NO_NAMES}; sleep 0.5"))
    command = site.start("run", "r.yaml", "--on", on)
    site.await_marks("done", 30)
    outage(site, seconds)
    _, said = command.communicate(timeout=150)
    assert command.returncode == 0 and site.status()["quarantined"] == [], said
    site.assert_each_done_once(200)
    assert "works again after an outage" in said
    stories = (site.outlast("why", task).stdout for task, count in site.counts("start").items() if count > 1)
    assert any("on every node" in story for story in stories)
    site.assert_clean()


def test_every_health_check_fails_for_a_while(site):
    site.define(quick={"health": "! ls | grep -qx outage", "stages": {"t": {"mode": "jobs"}}})
    site.recipe(sweep(32, "sleep 2"))
    command = site.start("run", "r.yaml", "--on", "quick")
    site.await_marks("done")
    outage(site, 5)
    assert command.wait(150) == 0 and site.status()["quarantined"] == [] and len(site.marks("start")) == 32
    site.assert_clean()


def test_an_unfamiliar_sbatch_error_stops_no_task(site):
    site.spy("sbatch", "if [ -e $MARKS/../outage ]; then echo 'sbatch: error: lua: nil value' >&2; exit 1; fi")
    site.recipe("""
        stages:
          long: {run: mark start; await go}
          first: {run: await outage}
          second: {needs: [first], run: mark done, resources: {gpus: 1}}
    """)
    command = site.start("run", "r.yaml", "--on", "slurm")
    site.await_marks("start")
    site.touch("outage")
    until(lambda: "lua: nil value" in site.outlast("status", code=None).stdout, "the refusal to show", every=0.5)
    (site.path / "outage").unlink()
    site.await_marks("done")
    site.touch("go")
    assert command.wait(60) == 0 and list(site.causes().values()) == [[None]] * 3


@pytest.mark.parametrize("lacks", ["the mount", "room in TMPDIR"])
def test_a_node_on_which_no_agent_starts_is_named_and_avoided(site, lacks):
    site.recipe(sweep(3, "sleep 1"))
    with site.cluster.covering("n1", site.cluster.home if lacks == "the mount" else site.env["TMPDIR"], "64k") as on_n1:
        on_n1("cp", "/dev/zero", f"{site.env['TMPDIR']}/full") if lacks != "the mount" else None
        said = site.run("--on", "slurm").stderr
    assert "n1 is avoided" in said and (lacks == "the mount" or "No space left" in said)
    site.assert_each_done_once(3)
    site.assert_clean()


def test_one_hosts_full_disk_is_its_own_problem(site):
    cache = site.cluster.root / "cache-n2"
    cache.mkdir()
    site.recipe(sweep(48, "await go; echo some output; sleep 0.3"))
    with site.cluster.covering("n2", cache, "20m") as on_n2:
        command = site.start("run", "r.yaml", "--on", "lab")
        site.await_marks("start", 16)
        on_n2("cp", "/dev/zero", f"{cache}/full")
        site.touch("go")
        _, said = command.communicate(timeout=150)
        assert command.returncode == 0 and f"{cache}" in said and "n2" in said, said
    others = {task for task, node, _ in site.marks("start") if node == "n2"}
    assert all(causes == [None] for task, causes in site.causes().items() if task not in others)


@pytest.mark.parametrize("saves", ["nothing", "the same"])
def test_resumes_that_get_nowhere_are_bounded(site, saves):
    site.define(quick={"time": "18s"})
    save = 'echo 1 > "$OUTLAST_TASK_DIR/state"' if saves == "the same" else ":"
    site.recipe(sweep(1, f"{save}; sleep 600", checkpoint={"grace": "1s", "max_resumes": 1}))
    site.run("--on", "quick", code=1)
    assert len(site.marks("start")) == (2 if saves == "nothing" else 3)
    assert "nothing new is in its $OUTLAST_TASK_DIR" in site.outlast("why", "t").stdout
    site.assert_clean()


def test_a_head_task_that_finishes_after_its_warning_has_succeeded(site):
    site.write("train.py", TRAINER.replace('print("saved"', 'print("training complete"'))
    checkpoint, size = {"grace": "4s", "done": "training complete"}, {"nodes": 2, "time": "8s"}
    site.recipe(sweep(1, "python train.py 1", launch="head", checkpoint=checkpoint, resources=size))
    site.run("--on", "slurm")
    assert site.causes() == {"t[i=1]": [None]}


@on_cluster(conf={"SchedulerParameters": "batch_sched_delay=0,sched_interval=1,sched_min_interval=0"})
def test_slurm_changes_a_waiting_jobs_exclusions(site):
    site.define(quick={"mode": "jobs", "health": "test $(hostname) != n1"})
    site.cluster.occupy("--nodelist=n[2-4]", "--nodes=3", "--exclusive")
    site.recipe(sweep(3, resources={"cpus": 4}))
    site.run("--on", "quick", "--detach")
    until(lambda: site.cluster.own_jobs("%T %x").count("PENDING n1") >= 2, "the waiting jobs to keep off n1", every=0.5)
    site.cluster.slurm("scancel", "--name=other")
    site.outlast("wait")
    site.assert_clean()


def test_doctor_checks_every_nodes_health_and_each_hosts_project_folder(site):
    site.define(quick={"health": "test $(hostname) != n3 || { echo 'no scratch'; false; }"})
    checks = site.json("doctor", "--on", "quick", code=1)["checks"]
    (problem,) = (check for check in checks if check["result"] == "problem")
    assert problem["name"] == "n3: health" and "no scratch" in problem["detail"]
    with site.cluster.covering("n2", site.cluster.home):
        checks = site.json("doctor", "--on", "lab", code=0)["checks"]
    assert [check["name"] for check in checks if "project folder" in check["name"]] == ["n2: project folder"]
    assert json.loads(site.outlast("nodes", "--on", "quick", "--json").stdout) == {"nodes": []}
    site.assert_clean()
