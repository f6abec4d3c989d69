"""Steering a live run on the real cluster."""

from harness import kill
from subjects.slurm import sweep


def test_now_takes_over_from_a_dead_coordinator_and_leaves_ssh_hosts_at_work(site):
    site.define(lab={"hosts": "n1"})
    site.recipe(sweep(2, "await go"))
    site.run("--on", "lab", "--detach")
    site.await_marks("start", 2)
    kill(site.coordinator())
    assert "will still finish" in site.run("--set", "i=2,3", "--now", "--detach").stderr
    site.touch("go")
    site.outlast("wait")
    site.assert_each_done_once(3)
    assert len(site.marks("start")) == 3
