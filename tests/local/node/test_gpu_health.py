"""Sick GPUs. nvidia-smi and DCGM are stand-ins here."""

import pytest
from subjects.gpu_health import on_gpus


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


def test_the_sites_own_dcgm_watches_are_kept(project):
    on_gpus(project, "0", "none")
    project.tool("dcgmi", '#!/bin/sh\necho "$*" >> $MARKS/../calls; echo "| Overall Health | Healthy |"\n')
    project.run()
    assert set(project.read("calls").splitlines()) == {"health -c"}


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
