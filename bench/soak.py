"""Ten minutes of random faults on the real cluster, judged by the files that the tasks write. Run `make soak SEEDS="1 2"`.

These are excused, the first three only where Slurm's own logs or the timing bear them out:

A controller that crashes before it has saved a job's start kills that job when it is back.

While one node is frozen, Slurm's round of pings waits for it. With the test cluster's `SlurmdTimeout` of 15 s, Slurm
may then set sound nodes down too.

Slurm moves a job that a frozen node fails to launch. Once awake, that node cancels the job, wherever it now runs.

An sbatch that fails from a run's very start is taken for a refusal.
"""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import isolation
import testbed
from flaky_fs import FlakyFs
from harness import Project
from testbed import until

from bench.chaos import NO_NAMES, NO_SBATCH, Chaos
from outlast.protocol.causes import Cause
from outlast.store.history import History

# A task that is told to stop exits 0 without having finished: the bait for a false success.
SCRIPT = f"""
trap 'exit 0' TERM
trap 'mark failed' ERR
mark start
! ls .. | grep -qx {NO_NAMES} || {{ echo 'curl: (6) Could not resolve host: example.org'; false; }}
[ "$((i % 7)).$OUTLAST_ATTEMPT" != 0.1 ]
sleep $((i % 9 + 1)) & wait $!
[ -z "${{OUTLAST_OUTPUT-}}" ] || echo "$OUTLAST_SHARD" > "$OUTLAST_OUTPUT"
mark done
"""
ON_DATA = {"inputs": ["data/in.txt"], "outputs": ["data/out.$i"], "run": f"{SCRIPT}touch data/out.$i"}
SBATCH = """#!/bin/bash
if [[ "$*" != *--test-only* ]] && {{ ((RANDOM % 10 == 0)) || ls {home} | grep -qx {flag}; }}; then
    echo "sbatch: error: cli_filter plugin terminated with error $RANDOM" >&2; exit 1
fi
exec {real} "$@"
"""
NOTICED_WITHIN = 45  # seconds after a node's fault has ended, for which an attempt may still start there and be lost
STATE_SAVED_WITHIN = 6  # seconds, by slurmctld
SHARDS = 24


def recipe(seed):
    stages = {
        "sweep": {"matrix": {"i": {"range": [1, 160]}}},
        "follow": {"matrix": {"i": {"range": [1, 40]}}, "needs": [{"stage": "sweep", "same": ["i"]}], **ON_DATA},
        "parts": {"shards": {"count": SHARDS, "merge": "merged.txt"}, "env": {"i": "$shard"}},
        "pairs": {"matrix": {"i": {"range": [1, 4]}}, "resources": {"nodes": 2}},
    }
    site = {
        "backend": "slurm",
        "options": ["--partition=scavenge"],
        "lost_after": "20s",
        "stages": {"parts": {"mode": "jobs"}},
    }
    site |= {"nodes_per_job": 2} if seed % 3 == 0 else {}
    defaults = {"run": SCRIPT, "retries": 1, "infra_retries": 50}
    return json.dumps({"defaults": defaults, "stages": stages, "sites": {"soak": site}})


def resume_drained(cluster):
    """An administrator's part: a controller that crashes can drain nodes."""
    for node in cluster.slurm("sinfo", "--noheader", "--Node", "--states=drain", "--format=%N", check=False).split():
        cluster.slurm("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)


def keep(project, seed):
    with contextlib.suppress(OSError):
        print("  kept in", shutil.copytree(project.path, f".outlast/soak-{seed}-{int(time.time())}"), flush=True)


def new_project(cluster, data, name):
    """Its run folder is on the filesystem that fails, and its `data` on another."""
    project = Project(cluster.home / name).use(cluster)
    (cluster.flaky.disk / name).mkdir()
    (project.path / ".outlast").symlink_to(cluster.flaky.mount / name)
    (data.disk / name).mkdir()
    (data.disk / name / "in.txt").write_text("read before and after each task\n")
    (project.path / "data").symlink_to(data.mount / name)
    project.tool("sbatch", SBATCH.format(home=cluster.home, flag=NO_SBATCH, real=cluster.bin / "sbatch"))
    return project


def one_run(chaos, project, seed, is_time_up):
    """Returns how often a person had to type the command again."""
    cluster = chaos.cluster
    project.recipe(recipe(seed))
    for typed in range(10):
        with chaos.sound_folder:
            script = "outlast run r.yaml --on soak --detach >> said 2>&1 || true; : > typed; sleep infinity"
            cluster.login(script, env=project.env, cwd=project.path)
            until((project.path / "typed").exists, "the run to start", timeout=300)
            (project.path / "typed").unlink()
            with open(project.path / "watched", "a") as watched:
                waiter = project.start("wait", stderr=watched)
            time.sleep(2)
        while waiter.poll() is None:
            time.sleep(2)
            is_time_up()
            resume_drained(cluster)
        said = waiter.stdout.read()
        if waiter.returncode == 2 and was_never_let_in(project, chaos):
            continue
        if waiter.returncode != 3:
            assert waiter.returncode == 0, project.read("said") + project.read("watched")[-2000:] + said
            return typed
        with chaos.sound_folder:
            assert History(project.folder).state.ending is None, f"the run gave up: {said}"
        alive = [job for job in own_jobs(cluster) if job.split()[0] in ("PENDING", "RUNNING")]
        assert not alive, f"the run stopped while its jobs lived: {alive}. {said}"
        print("  stopped:", " ".join(said.split())[:400], flush=True)
    raise AssertionError("it never finished")


def was_never_let_in(project, chaos):
    """An sbatch that fails from a run's very start cannot be told from a site that refuses the run."""
    with chaos.sound_folder:
        state = History(project.folder).state
    has_had_a_job = any(job.id for job in state.jobs.values() if job.order.at >= state.began)
    return "cli_filter" in state.ending.message and not has_had_a_job


def own_jobs(cluster):
    while True:
        with contextlib.suppress(subprocess.CalledProcessError):  # the controller may be down
            return cluster.own_jobs("%T %i")


def judge(project, chaos):
    history, done, starts = History(project.folder), project.marks("done"), project.marks("start")
    for task, name in enumerate(history.state.ids):
        successes = [attempt for attempt in history.attempts(task) if attempt.succeeded]
        assert len(successes) == 1, f"{name} was accepted {len(successes)} times"
        for log in history.logs(successes[0]):
            assert (name, log.node, successes[0].number) in done, f"{name} is a false success"
        assert max(number for each, _, number in starts if each == name) == successes[0].number, f"{name} ran again"
    assert len(history.state.ids) == 204 + SHARDS
    assert project.read("merged.txt").split() == list(map(str, range(SHARDS)))
    ended = list(ended_though_healthy(history, starts, project.marks("failed"), chaos))
    assert not ended, f"healthy attempts were ended: {ended[:8]}"
    logs = [*project.path.glob(".outlast/r/coordinator.log"), *project.path.glob(".outlast/r/agents/*/console.log")]
    assert not [log for log in logs if b"Traceback" in log.read_bytes()]
    unmounted = {blow.node for blow in chaos.blows if blow.name == "lose_mount" and blow.ended > history.state.began}
    assert unmounted.issuperset(project.status()["quarantined"]), project.outlast("nodes").stdout
    return len(history.state.ids)


def ended_though_healthy(history, starts, failures, chaos):
    """The attempts that began, did not fail by themselves and were not accepted, on nodes that were well."""
    state, blows = history.state, chaos.blows
    for name, number in {(name, number) for name, _, number in starts} - {
        (name, number) for name, _, number in failures
    }:
        attempt = next((each for each in history.attempts(state.ids.index(name)) if each.number == number), None)
        if attempt is None:  # its start was never heard of, so only its node's mark tells where it was
            nodes = {node for *own, node, _ in starts if own == [name]}
            if not any(blow.node in nodes and blow.ended > state.began for blow in blows):
                yield name, number, "unheard of"
        elif not attempt.succeeded:
            agents = [rank.agent for rank in attempt.ranks or ()] or [attempt.agent]
            if any(was_forgotten(history, agent, attempt, chaos.controller_crashes) for agent in agents):
                continue
            if any(was_hit_by_another_nodes_freeze(state.agent(agent), attempt, chaos) for agent in agents):
                continue
            jobs = [state.jobs[state.agent(agent).job] for agent in agents]
            nodes = {state.agent(agent).node for job in jobs for agent in job.order.agents}
            since, until_ = attempt.started - NOTICED_WITHIN, attempt.failure.at
            if not any(blow.node in nodes and blow.began <= until_ and blow.ended >= since for blow in blows):
                yield name, number, attempt.node, attempt.why


def was_forgotten(history, agent, attempt, crashes):
    """A controller that crashes before it has saved a job's start kills that job when it is back.

    It saves within seconds, except what its backfill has started. Of those, Slurm's last words in the job's log tell.
    """
    began = history.state.agent(agent).hello.clock
    if attempt.failure.outcome.cause not in (Cause.NODE_LOST, Cause.PREEMPTED):
        return False
    if any(abs(began - crash) < STATE_SAVED_WITHIN for crash in crashes):
        return True
    log = Path(history.folder.path, "agents", history.state.agent(agent).job, "console.log")
    return any(began < crash < attempt.failure.at for crash in crashes) and "DUE TO NODE FAILURE" in log.read_text()


def was_hit_by_another_nodes_freeze(agent, attempt, chaos):
    """Two ways in which Slurm ends a sound node's job while, or just after, another is frozen. Its logs must name it.

    Its round of pings waits for the frozen node, so that with a short SlurmdTimeout it takes the others for dead too.
    And it moves a job that the frozen node does not launch. Once awake, that node cancels it, wherever it now runs.
    """
    job, logs, ended = agent.hello.job_id, chaos.cluster.root, attempt.failure.at
    for blow in chaos.blows:
        if blow.name == "freeze_node" and blow.began <= ended <= blow.ended + NOTICED_WITHIN:
            if re.search(rf"Killing JobId=({job}|\S+\({job}\)) on failed node", (logs / "ctl.log").read_text()):
                return True
            if f"Could not launch job {job} and not able to requeue it" in (logs / f"{blow.node}.log").read_text():
                return True
    return False


def soak(seed, minutes, cgroups):
    # The data's filesystem is mounted first, so that the nodes have it too.
    with (
        tempfile.TemporaryDirectory() as mount,
        FlakyFs(mount) as data,
        testbed.Cluster(flaky=True, cgroups=cgroups) as cluster,
    ):
        chaos, ends = Chaos(cluster, data, seed), time.monotonic() + minutes * 60
        projects, retyped, tasks = [], 0, 0

        def is_time_up():
            if time.monotonic() > ends:
                chaos.is_over.set()
            assert time.monotonic() < ends + 420, (
                "it does not finish even in calm:\n" + projects[-1].outlast("why").text
            )
            return chaos.is_over.is_set()

        chaos.start()
        try:
            while not is_time_up():
                projects.append(new_project(cluster, data, f"run{len(projects)}"))
                retyped += one_run(chaos, projects[-1], seed, is_time_up)
                with chaos.sound_folder:
                    tasks += judge(projects[-1], chaos)
            chaos.is_calm.wait()
            until(lambda: not own_jobs(cluster), "an empty queue", every=1)
            for project in projects:
                project.assert_nothing_left()
        except AssertionError:
            chaos.is_over.set()
            chaos.is_calm.wait()
            projects[-1].write("blows", "".join(f"{blow}\n" for blow in [*chaos.blows, *chaos.controller_crashes]))
            for log in cluster.root.glob("*.log"):  # Slurm's own account of what it did
                shutil.copy(log, projects[-1].path)
            keep(projects[-1], seed)
            raise
    print(
        f"seed {seed}: {tasks} tasks in {len(projects)} runs, typed again {retyped} times, through "
        f"{dict(chaos.faults)}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[1])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--cgroups", action="store_true", help="with Slurm's cgroup plugins; needs 24.11 or later")
    arguments = parser.parse_args()
    isolation.enter(sys.orig_argv)
    if reason := testbed.why_unavailable():
        sys.exit(reason)
    for seed in arguments.seeds:
        soak(seed, arguments.minutes, arguments.cgroups)
