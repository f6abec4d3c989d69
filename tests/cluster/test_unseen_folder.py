"""A run folder that no node can see."""

import contextlib
import os

import pytest
from harness import also_with_cgroups
from subjects.slurm import sweep
from testbed import NODES, command_line, descendants, until

from outlast.protocol.causes import EndKind
from outlast.rundir.folder import RunFolder
from outlast.store.history import History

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


def await_coordinators():
    """Before the cluster is taken down, or they would wait two minutes for Slurm to answer."""
    until(lambda: not any("outlast.coordinator" in command_line(each) for each in descendants(os.getpid())), every=0.3)


def test_doctor_names_it(site, unseen):
    with open(site.path / "said", "w") as said:
        doctor = site.start("doctor", "--on", "quick", "--dir", unseen, stdout=said, stderr=said)
    assert doctor.wait(200) != 0 and CAUSE in site.read("said")
    await_coordinators()
    site.assert_clean()


def test_a_doctor_that_is_killed_submits_no_more(site, unseen):
    doctor = site.start("doctor", "--on", "quick", "--dir", unseen)
    until(lambda: any(unseen.glob("*/agents/*")), "its first job")
    doctor.kill()
    await_coordinators()
    (marker,) = unseen.glob("*/run.json")
    assert History(RunFolder.open(marker.parent)).state.ending.kind is EndKind.CANCELLED
    site.assert_clean()
