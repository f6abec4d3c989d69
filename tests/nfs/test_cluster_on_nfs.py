"""Real Slurm, where the login node and each other node is an NFS client of its own, with the usual caches."""

import json

import pytest
from nfs_guest import SLURM
from subjects.slurm import sweep
from testbed import until

from outlast.rundir import lease

# The guest is emulated, and so about ten times slower.
SLOW = {"SlurmdTimeout": 300, "MessageTimeout": 60}
on_each_version = pytest.mark.parametrize(
    "cluster",
    [{"nfs": version, "slurm": SLURM, "conf": SLOW} for version in ("3", "4.2")],
    indirect=True,
    ids=["nfs3", "nfs4.2"],
)


@pytest.fixture(autouse=True)
def _site(site):
    site.define(quick={"nodes": 2, "lost_after": "90s"})


@on_each_version
def test_a_chain_of_shards_is_merged_whole(site):
    site.write("in.txt", "".join(f"{number}\n" for number in range(1000)))
    copy = 'cp "$OUTLAST_INPUT" "$OUTLAST_OUTPUT"; mark done'
    stages = {
        "first": {"shards": {"input": "in.txt", "count": 4}, "run": copy},
        "second": {"shards": {"from": "first", "merge": "out.txt"}, "run": copy},
        "check": {"needs": ["second"], "outputs": ["same"], "run": "cmp in.txt out.txt; touch same"},
    }
    site.recipe(json.dumps({"stages": stages}))
    site.run("--on", "quick", timeout=300)
    assert site.read("out.txt") == site.read("in.txt")
    assert list(site.causes().values()) == [[None]] * 9
    site.assert_clean()


@on_each_version
def test_a_node_takes_over_from_a_login_node_that_dies(site):
    # Not `await`, since on NFS a listing may be a minute old.
    site.recipe(sweep(12, "until [ -s go ] && read < go; do : < go; sleep 1; done"))
    site.touch("go")
    site.cluster.login("outlast run r.yaml --on quick --detach; sleep infinity", env=site.env, cwd=site.path)
    until(lambda: len(site.marks("start")) == 8, "the first tasks", timeout=300, every=1)
    site.cluster.crash("login")
    site.write("go", "go\n")
    site.outlast("wait", timeout=300)
    site.assert_each_done_once(12)
    assert lease.read(site.folder.leases, 2).owner["host"] != "login"
    assert list(site.causes().values()) == [[None]] * 12
    site.assert_clean()


@on_each_version
def test_an_executor_gets_small_and_large_results_and_leaves_nothing(site):
    site.python("""
        import outlast
        with outlast.Executor(on="quick", reuse=True) as executor:
            assert list(executor.map(abs, range(-300, 0))) == list(range(300, 0, -1))
            large = bytes(2_000_000)
            assert all(each == large for each in executor.map(bytes, [large] * 3))
    """)
    site.assert_clean()
    assert not list(site.path.glob(".outlast/executors/*"))
