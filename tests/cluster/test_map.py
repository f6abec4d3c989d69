"""The `map` key: rows through Python, in workers that load once."""

import json
import os

from harness import oldest_python
from subjects.map import merged, prepare, rows_in


def test_a_node_that_fails_some_rows_rejects_none(site):
    body = """if not os.path.exists("sick"): open("sick", "w").write(os.environ["OUTLAST_NODE"])
if i == 77 or (i % 10 == 5 and open("sick").read() == os.environ["OUTLAST_NODE"]): raise ArithmeticError("nan")"""
    prepare(site, body, shards=1, max_rejects=100)
    site.run("--on", "quick")
    assert merged(site) == [i for i in range(100) if i != 77]
    assert [each["row"] for each in rows_in(site, ".outlast/r/rejects/t.jsonl")] == [{"i": 77}]
    assert site.status()["quarantined"] == []


def test_a_lost_node_repeats_only_what_was_not_saved(site):
    body = """if i % 8 == 0: os.system(f"mark 'batch {i}'")
if i == 16: time.sleep(1.1)
if i == 32 and os.environ["OUTLAST_ATTEMPT"] == "1": os.system("mark stuck; await never")"""
    prepare(site, body, rows=48, shards=1)
    site.run("--on", "quick", "--detach")
    site.cluster.crash(site.await_marks("stuck")[0][1])
    site.outlast("wait")
    assert merged(site) == list(range(48)) and site.causes() == {"t[shard=0]": ["node_lost", None]}
    assert [len(site.marks(f"batch {i}")) for i in (0, 16, 32, 40)] == [1, 1, 2, 1]
    assert site.json("stats")["aggregate"]["total_output_tokens"] == 96
    assert not list(site.path.glob(".outlast/r/tasks/*/*"))
    site.assert_clean()


def test_a_preempted_shard_repeats_only_the_batch_that_it_was_on(site):
    site.define(quick={"options": ["--partition=scavenge"]})
    body = 'if i in (16, 24): os.system(f"mark at{i}")\nif i == 24 and os.environ["OUTLAST_ATTEMPT"] == "1": time.sleep(600)'
    prepare(site, body, shards=1, max_rejects=100)
    site.run("--on", "quick", "--detach")
    site.await_marks("at24")
    site.cluster.slurm("srun", "--nodes=4", "--exclusive", "true")
    site.outlast("wait")
    assert merged(site) == list(range(100)) and site.causes() == {"t[shard=0]": ["preempted", None]}
    assert [len(site.marks(label)) for label in ("at16", "at24")] == [1, 2]
    site.assert_clean()


def test_a_shard_outlasts_allocations_only_while_it_gets_further(site):
    site.define(quick={"time": "20s"})
    body = 'if i == 8 * min(int(os.environ["OUTLAST_ATTEMPT"]), 3): time.sleep(600)'
    prepare(site, body, shards=1)
    site.run("--on", "quick", code=1)
    assert site.causes() == {"t[shard=0]": ["preempted"] * 6}
    site.assert_clean()


def test_over_ssh_a_wrapped_worker_of_the_oldest_python_has_frozen_code_and_sends_its_rejects(site):
    os.symlink(oldest_python(), site.path / "bin/python")
    prepare(
        site,
        "assert i != 3 and os.environ['KEY'] == 'value'",
        max_rejects=1,
        keys={"env": {"KEY": "value"}, "wrap": ["env", "-i", "PATH=$PATH", "MARKS=$MARKS"]},
    )
    site.recipe(json.dumps(json.loads(site.read("r.yaml")) | {"code": ["model.py"]}))
    site.run("--on", "lab")
    assert merged(site) == [i for i in range(100) if i != 3]
    assert [each["number"] for each in rows_in(site, ".outlast/r/rejects/t.jsonl")] == [4]
