"""Ten minutes of random faults on the real cluster, judged by the files that the tasks write. Run `make soak SEEDS="1 2"`."""

import argparse
import contextlib
import json
import random
import shutil
import sys
import threading
import time
from collections import Counter

import isolation
import testbed
from harness import Project, kill
from testbed import NODES, until

from outlast.store.history import History

# A task that is told to stop exits 0 without having finished: the bait for a false success.
SCRIPT = """
trap 'exit 0' TERM
mark start
[ "$((i % 7)).$OUTLAST_ATTEMPT" != 0.1 ]
sleep $((i % 9 + 1)) & wait $!
[ -z "${OUTLAST_OUTPUT-}" ] || echo "$OUTLAST_SHARD" > "$OUTLAST_OUTPUT"
mark done
"""
SHARDS = 24


def recipe(seed):
    stages = {
        "sweep": {"matrix": {"i": {"range": [1, 160]}}},
        "follow": {"matrix": {"i": {"range": [1, 40]}}, "needs": [{"stage": "sweep", "same": ["i"]}]},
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


class Chaos(threading.Thread):
    """One fault at a time, with a short calm between them."""

    def __init__(self, cluster, seed):
        super().__init__(daemon=True)
        self.is_calm = threading.Event()
        self.cluster, self.chance, self.is_over, self.faults = (
            cluster,
            random.Random(seed),
            threading.Event(),
            Counter(),
        )

    def run(self):
        faults = [self.crash_node, self.freeze_node, self.outage, self.preempt, self.kill_agent, self.kill_coordinator]
        while not self.is_over.wait(self.chance.uniform(2, 12)):
            fault = self.chance.choice(faults)
            if fault(self.chance.choice(NODES)) is not False:
                self.faults[fault.__name__] += 1
        self.is_calm.set()
        threading.Event().wait()  # hosts die with the thread that revived them

    def _hold(self):
        self.is_over.wait(self.chance.uniform(3, 35))

    def crash_node(self, node):
        self.cluster.crash(node)
        self._hold()
        self.cluster.revive(node)

    def freeze_node(self, node):
        self.cluster.freeze(node)
        self._hold()
        self.cluster.thaw(node)

    def outage(self, _):
        self.cluster.crash("ctl")
        self._hold()
        self.cluster.revive("ctl")

    def preempt(self, node):
        self.cluster.slurm("srun", "--immediate=15", "--exclusive", f"--nodelist={node}", "true", check=False)

    def kill_agent(self, node):
        return self._kill([node], "outlast.agent.guardian")

    def kill_coordinator(self, _):
        return self._kill(["login", *NODES], "outlast.coordinator.main")

    def _kill(self, hosts, module):
        lines = {process: line for host in hosts for process, line in self.cluster.processes(host).items()}
        found = [process for process, line in lines.items() if module in line and "python" in line.partition(" ")[0]]
        if found:
            kill(self.chance.choice(found))
        return bool(found)


def resume_drained(cluster):
    """An administrator's part: a controller that crashes can drain nodes."""
    for node in cluster.slurm("sinfo", "--noheader", "--Node", "--states=drain", "--format=%N", check=False).split():
        cluster.slurm("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)


def keep(project, seed):
    with contextlib.suppress(OSError):
        print("  kept in", shutil.copytree(project.path, f".outlast/soak-{seed}-{int(time.time())}"), flush=True)


def one_run(cluster, project, seed, is_time_up):
    """Returns how often a person had to type the command again."""
    project.recipe(recipe(seed))
    for typed in range(10):
        cluster.login(
            "outlast run r.yaml --on soak --detach >> said 2>&1 || true; : > typed; sleep infinity",
            env=project.env,
            cwd=project.path,
        )
        until((project.path / "typed").exists, "the run to start", timeout=300)
        (project.path / "typed").unlink()
        waiter = project.start("wait")
        while waiter.poll() is None:
            time.sleep(2)
            is_time_up()
            resume_drained(cluster)
        if waiter.returncode != 3:
            assert waiter.returncode == 0, project.read("said") + waiter.stdout.read()
            return typed
        print("  stopped:", " ".join(waiter.stdout.read().split())[:400], flush=True)
        keep(project, seed)
    raise AssertionError("it never finished")


def judge(project):
    history, done, starts = History(project.folder), project.marks("done"), project.marks("start")
    for task, name in enumerate(history.state.ids):
        successes = [attempt for attempt in history.attempts(task) if attempt.succeeded]
        assert len(successes) == 1, f"{name} was accepted {len(successes)} times"
        for log in history.logs(successes[0]):
            assert (name, log.node, successes[0].number) in done, f"{name} is a false success"
        assert max(number for each, _, number in starts if each == name) == successes[0].number, f"{name} ran again"
    assert len(history.state.ids) == 204 + SHARDS and project.read("merged.txt").split() == list(
        map(str, range(SHARDS))
    )
    assert "Traceback" not in project.own_logs(), project.own_logs()
    assert project.status()["quarantined"] == [], project.outlast("nodes").stdout
    return len(history.state.ids)


def soak(seed, minutes):
    with testbed.Cluster() as cluster:
        chaos, ends = Chaos(cluster, seed), time.monotonic() + minutes * 60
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
                projects.append(Project(cluster.home / f"run{len(projects)}").use(cluster))
                retyped += one_run(cluster, projects[-1], seed, is_time_up)
                tasks += judge(projects[-1])
            chaos.is_calm.wait()
            until(lambda: not cluster.queue(), "an empty queue", every=1)
            for project in projects:
                project.assert_nothing_left()
        except AssertionError:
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
    arguments = parser.parse_args()
    isolation.enter(sys.orig_argv)
    if reason := testbed.why_unavailable():
        sys.exit(reason)
    for seed in arguments.seeds:
        soak(seed, arguments.minutes)
