"""Refusals, quotas and odd answers: provoked on the real cluster where that can be done, else by wrappers."""

import re

import pytest
from subjects.slurm import sweep
from testbed import until

WITH_ACCOUNTING = pytest.mark.parametrize("cluster", [{"accounting": True}], indirect=True, ids=["accounting"])


def test_refusals_are_said_once_before_anything_runs(site):
    site.define(
        typo={"stages": {"b": {"options": ["--partition=mian"]}}},
        long={"time": "2h"},
        greedy={"options": ["--mem=1T"]},
        stale={"options": ["--exclude=n9"]},
    )
    site.recipe("stages: {a: {run: mark done}, b: {needs: [a], run: mark done}}")
    for name, words in {
        "typo": "Invalid partition name specified",
        "long": "the partition allows 1h",
        "greedy": "Requested node configuration is not available",
        "stale": "Invalid node name",
    }.items():
        assert site.run("--on", name, code=2).text.count(words) == 1
    for resources in ("gpus: 3", "mem: 5G", "nodes: 5", "time: 2h", "gpus: 1, gpu_type: h100", "host: n7"):
        site.recipe(f"stages:\n  a:\n    run: mark done\n    resources: {{{resources}}}")
        assert site.run("--on", "slurm", code=2).stderr.startswith("r.yaml:4: a.resources: ")
    assert site.marks("done") == [] and site.cluster.queue() == []


def test_nodes_that_are_only_out_of_service_are_waited_for(site):
    site.cluster.slurm("scontrol", "update", "NodeName=n4", "State=DRAIN", "Reason=test")
    site.recipe("stages: {a: {run: mark done, resources: {gpus: 1, gpu_type: v100}}}")
    assert "some of its nodes are down or drained" in site.run("--on", "slurm", "--detach").stderr
    site.cluster.slurm("scontrol", "update", "NodeName=n4", "State=RESUME")
    site.outlast("wait")
    site.assert_each_done_once(1)
    site.assert_clean()


def test_a_job_that_is_accepted_but_can_never_start_is_a_refusal(site):
    site.spy("sbatch", 'set -- "$@" --nodes=5')
    site.recipe(sweep(2))
    assert "will never start it" in site.run("--on", "slurm", code=2).stderr
    assert site.cluster.queue() == []


@WITH_ACCOUNTING
def test_a_bad_account_or_qos_is_refused_and_a_quota_only_slows_us_down(site):
    site.define(account={"options": ["--account=nope"]}, qos={"options": ["--qos=nope"]}, arrays={"mode": "jobs"})
    site.recipe(sweep(8))
    assert "Invalid account" in site.run("--on", "account", code=2).stderr
    assert "Invalid qos" in site.run("--on", "qos", code=2).stderr
    site.cluster.slurm("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=2")
    site.cluster.slurm("sbatch", "--hold", "--output=/dev/null", "--wrap=true")
    site.run("--on", "arrays")
    site.assert_each_done_once(8)
    assert len(site.cluster.queue()) == 1


@WITH_ACCOUNTING
def test_sacct_tells_how_a_job_ended_that_left_the_queue_at_once(site):
    site.spy("squeue", 'exec $real "${@/--states=all/--states=PD,R}"')  # as with a short MinJobAge
    site.recipe(sweep(1, "[ $OUTLAST_ATTEMPT != 1 ] || await never"))
    site.run("--on", "slurm", "--detach")
    site.cluster.crash(site.await_marks("start")[0][1])
    site.outlast("wait")
    assert "NODE_FAIL" in site.outlast("why", "t").stdout


@pytest.mark.parametrize(
    "misbehaviour",
    [
        '((calls > 1)) || { $real "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" '
        ">&2; exit 1; }",
        '((calls > 1)) || { echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1; }',
        '((calls > 1)) || { script=$(cat); $real "$@" <<<"$script" >/dev/null; $real "$@" <<<"$script"; exit; }',
        '((calls > 2)) || { echo "sbatch: error: Batch job submission failed: System submissions disabled" >&2; exit '
        "1; }",
        '((calls > 2)) || { echo "sbatch: error: Rate limit exceeded" >&2; exit 1; }',
        'echo "Your project has used"; echo 4711; $real "$@"; echo "hours. Have a nice day"; exit',
        "((calls > 1)) || { echo 4711; exit; }",
    ],
    ids=["timed-out-but-submitted", "timed-out", "submitted-twice", "closed", "rate-limit", "chatter", "never-seen"],
)
def test_whatever_sbatch_says_each_task_runs_once(site, misbehaviour):
    site.spy("sbatch", misbehaviour)
    site.recipe(sweep(3))
    site.run("--on", "slurm")
    assert len(site.marks("start")) == 3
    site.assert_each_done_once(3)
    site.assert_clean()


def test_an_array_limit_that_was_not_announced_is_found(site):
    site.spy("scontrol", "exit 1")
    site.define(arrays={"mode": "jobs"})
    site.recipe(sweep(120, "await never"))
    site.run("--on", "arrays", "--detach")
    until(lambda: len(site.cluster.queue()) == 120, "all of the elements", every=0.5)
    site.outlast("cancel")
    site.assert_clean()


def test_a_fresh_heartbeat_outranks_an_empty_queue(site):
    squeue = site.spy("squeue", f"ls {site.path} | grep -qx go || exit 0")
    site.recipe(sweep(2, "await go"))
    site.run("--on", "slurm", "--detach")
    site.await_marks("start", 2)
    until(lambda: len(squeue()) >= 2, "two empty answers")
    site.touch("go")
    site.outlast("wait")
    assert len(site.marks("start")) == 2
    site.assert_clean()


def test_allocations_that_keep_ending_before_they_start_are_given_up_on(site):
    site.spy("sbatch", """printf '#!/bin/sh\\necho "python: not found"; exit 127' | $real "$@"; exit""")
    site.recipe(sweep(16))
    assert "python: not found" in site.run("--on", "slurm", code=2).stderr
    assert site.cluster.queue() == []


def test_a_suspended_job_is_neither_lost_nor_hung(site):
    site.define(quick={"lost_after": "10s"})
    squeue = site.spy("squeue")
    site.recipe(sweep(1, "until ls | grep -qx go; do echo alive; sleep 0.3; done", stall="6s"))
    site.run("--on", "quick", "--detach")
    site.await_marks("start")
    site.cluster.slurm("scontrol", "suspend", *site.cluster.queue("%i"))
    before = len(squeue())
    until(lambda: len(squeue()) >= before + 3, "the silence to outlast `lost_after`")
    site.cluster.slurm("scontrol", "resume", *site.cluster.queue("%i"))
    site.touch("go")
    site.outlast("wait")
    assert site.causes() == {"t[i=1]": [None]}


def test_a_late_stage_waits_for_a_file_that_is_not_visible_yet(site):
    site.recipe("""
        stages:
          fetch: {run: await looked; echo x > ids.txt}
          use: {needs: [fetch], matrix: {id: {lines: ids.txt}}, run: mark done}
    """)
    looking = "while ! test -e ids.txt; do touch looked; sleep 0.1; done & outlast run r.yaml --on slurm"
    assert site.cluster.login(looking, env=site.env, cwd=site.path).wait(120) == 0
    assert list(site.counts("done")) == ["use[id=x]"]


def test_every_slurm_and_ssh_call_is_logged_with_its_answer_and_no_secret(site):
    site.env["TOKEN"] = "s3cret-value"
    site.define(lab={"hosts": "n1", "pass_env": ["MARKS", "PATH", "TOKEN"]}, typo={"options": ["--partition=mian"]})
    spies = {name: site.spy(name) for name in ("sinfo", "squeue", "scancel")}
    spies["sbatch"] = site.spy(
        "sbatch", '[ $calls = 1 ] && { echo "sbatch: error: Resource temporarily unavailable" >&2; exit 1; }'
    )
    site.recipe(sweep(2))
    site.run("--on", "quick")
    site.assert_clean()
    site.run("--on", "lab", "--redo", "stage=t")
    log = site.read(".outlast/r/calls.log")
    for name, calls in spies.items():
        begun = [line for line in log.splitlines() if f" runs {name} " in line and "--test-only" not in line]
        assert len(begun) == len(calls()), log
    assert re.search(r"sbatch#\d+ exited 1 after [\d.]+ s; stderr: sbatch: error: Resource temporarily", log)
    assert re.search(r"ssh#\d+ runs ssh .* n1 ", log) and "s3cret-value" not in log

    site.env["OUTLAST_DEBUG"] = "1"  # for calls that are made before there is a run
    assert re.search(r"runs sbatch .*--partition=mian", site.outlast("plan", "r.yaml", "--on", "typo", code=2).stderr)
