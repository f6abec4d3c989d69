"""A run folder that no node can see."""

import contextlib
import os

import pytest
from harness import also_with_cgroups
from subjects.slurm import sweep
from testbed import NODES, command_line, descendants, until

from outlast.base.process import procs

CAUSE = "most likely cannot see the run folder"


@pytest.fixture
def unseen(site, tmp_path):
    with contextlib.ExitStack() as covers:
        for node in NODES:
            covers.enter_context(site.cluster.covering(node, tmp_path))
        yield tmp_path


@also_with_cgroups()  # whose release of Slurm makes the missing folders on the node, and so starts the agent
def test_it_is_named_at_the_first_job_and_the_run_is_refused(site, unseen):
    site.recipe(sweep(4))
    said = site.run("--on", "quick", "--dir", unseen / "r", code=2).stderr
    first = next(line for line in said.splitlines() if "avoided" in line or "times in a row" in line)
    assert CAUSE in first and "put the run folder on one with --dir" in said, said
    site.assert_clean()


def test_doctor_names_it_as_it_waits_and_submits_no_more_once_it_is_killed(site, unseen):
    with open(site.path / "said", "w") as said:
        doctor = site.start("doctor", "--on", "quick", "--dir", unseen, stderr=said)
    until(lambda: CAUSE in site.read("said"), "the cause to be named")
    coordinators = [each for each in descendants(os.getpid()) if "outlast.coordinator" in command_line(each)]
    doctor.kill()
    # Before the cluster is taken down, or it would wait two minutes for Slurm to answer.
    until(lambda: not any(map(procs.is_running, coordinators)), "its coordinator to end")
    (site.path / ".outlast").symlink_to(unseen)  # so that its processes are looked for
    site.assert_clean()
