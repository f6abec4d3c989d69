"""`each` as a burn-in."""

import json
from xml.etree import ElementTree

import pytest
from harness import with_cgroups


def outputs(site, *words, code=0):
    groups = json.loads(site.outlast("each", "--on", "slurm", "--json", *words, code=code, timeout=100).stdout)[
        "groups"
    ]
    return {host: group["error"] or group["output"].strip() for group in groups for host in group["hosts"]}


@with_cgroups()
@pytest.mark.parametrize(
    "flags", [["--gpus=2", "--nodes=n[2-3]"], ["--option=--gres=gpu:2", "--option=--nodelist=n2,n3"]]
)
def test_the_chosen_nodes_run_it_with_their_gpus(site, flags):
    assert outputs(site, *flags, "--", "echo $CUDA_VISIBLE_DEVICES") == {"n2": "0,1", "n3": "0,1"}


def test_a_drained_node_is_reported_at_once_and_is_an_error_in_junit(site):
    site.cluster.mark_as_changed()
    site.cluster.slurm("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=bad <fan>")
    script = "echo '<&>'; [ $(hostname) != n3 ]"
    shown = outputs(site, "--timeout=1h", "--junit=each.xml", "--", script, code=1)
    assert "bad <fan>" in shown["n2"] and shown["n1"] == shown["n4"] == "<&>"
    cases = ElementTree.parse(site.path / "each.xml").iter("testcase")
    kinds = {case.get("name"): case[0].tag for case in cases}
    assert kinds == {"n1": "system-out", "n2": "error", "n3": "failure", "n4": "system-out"}
    site.assert_clean()


@pytest.mark.parametrize(
    ("flag", "said"), [("--nodes=n9", 'no host "n9"'), ("--gpus=99", "no host has 99 GPUs"), ("--nodes=n[1", "--nodes")]
)
def test_what_no_node_can_do_is_refused(site, flag, said):
    assert said in site.outlast("each", "--on", "slurm", flag, "--", "true", code=2).stderr
