"""A run folder that errs, hangs, is copied or goes away. A fault's length is the test's input, so these do sleep."""

import shutil
import time

import pytest
from flaky_fs import HANG
from harness import Project, on_cluster
from subjects.folder_faults import TALKER
from subjects.slurm import sweep
from testbed import until

from outlast.base.process import procs


@on_cluster(flaky=True)
@pytest.mark.parametrize(("on", "how"), [("quick", "ESTALE"), ("quick", HANG), ("lab", "EIO")])
def test_the_same_on_a_cluster(site, on, how):
    run = site.cluster.flaky.mount / "run"
    site.recipe(sweep(24, f"{TALKER}; [ $((i % 2)) = 0 ] || await later"))
    command = site.start("run", "r.yaml", "--on", on, "--dir", run)
    site.await_marks("start", 16)
    with site.cluster.flaky.failing(how):
        site.touch("go")
        time.sleep(25)
    site.touch("later")
    _, said = command.communicate(timeout=150)
    assert command.returncode == 0 and len(site.marks("start")) == 24, said
    assert site.json("status", "--dir", run)["quarantined"] == []
    site.assert_clean()


@on_cluster(flaky=True)
def test_a_folder_that_stays_away_leaves_no_job_and_the_run_resumes(site):
    site.define(quick={"outage": "6s"})
    site.recipe(sweep(4, "await go"))
    run = site.cluster.flaky.mount / "run"
    command = site.start("run", "r.yaml", "--on", "quick", "--dir", run)
    site.await_marks("start", 4)
    with site.cluster.flaky.failing("EIO"):
        _, said = command.communicate(timeout=100)
        assert command.returncode == 3 and "could not be used for 6s" in said
        until(lambda: not site.cluster.queue(), "an empty queue", every=0.5)
    site.touch("go")
    site.run("--dir", run)
    site.assert_each_done_once(4)


@pytest.mark.parametrize("on", ["local", "slurm"])
def test_a_copied_project_is_another_run(site, on):
    site.recipe(sweep(2, "ls | grep -qx mended; await go; : > ran$i"))
    site.run("--on", on, code=1)
    site.assert_clean()
    copy = Project(site.path.with_name("copy")).use(site.cluster)
    shutil.copytree(site.path / ".outlast", copy.path / ".outlast")
    shutil.copy(site.path / "r.yaml", copy.path)
    try:
        for project in (site, copy):
            project.touch("mended")
        commands = [site.start("run", "r.yaml"), copy.start("retry", "--yes")]
        site.await_marks("start", 4), copy.await_marks("start", 2)
        assert site.folder.id != copy.folder.id
        for project, command in zip((site, copy), commands, strict=True):
            project.touch("go")
            assert command.wait(90) == 0 and len(list(project.path.glob("ran*"))) == 2
            assert list(project.causes().values()) == [["error", None]] * 2
    finally:
        copy.close()
    site.assert_clean()


@pytest.mark.parametrize("what", ["moved", "deleted"])
def test_a_folder_that_goes_gets_a_true_message_and_leaves_no_job(site, what):
    site.recipe(sweep(6, "await go"))
    command = site.start("run", "r.yaml", "--on", "slurm")
    site.await_marks("start", 6)
    run, coordinator = site.path / ".outlast/r", procs.identity(site.coordinator().pid)
    if what == "moved":
        run.rename(site.path / "elsewhere")
    else:
        until(lambda: shutil.rmtree(run, ignore_errors=True) or not run.exists())
    _, said = command.communicate(timeout=60)
    assert command.returncode == 3 and "was moved or deleted" in said
    until(lambda: not site.cluster.queue(), "an empty queue", every=0.5)
    assert not run.exists()
    if what == "moved":
        site.touch("go")
        site.run("--dir", "elsewhere")
        site.assert_each_done_once(6)
    until(lambda: not procs.is_alive(coordinator), "its coordinator to end")
