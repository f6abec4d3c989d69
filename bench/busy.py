"""outlast with no site settings, beside `sbatch --array`, on a cluster that is not empty and friendly.

In `busy`, outlast has no site settings. The others submit a job a second, of 1, 1, 2 or 4 CPUs for 4 to 10 s, which
is about all that the cluster can do. The ratio turns on how they rank. In order of arrival an array is ahead of every
later job and takes the whole cluster, so nothing can take half its time: the tasks alone need 12.5 s of its 16 CPUs.

On the idle cluster, much of the gap to the baseline is in starting. An agent imports for 0.2 s, and here four do so at
once on two cores.
"""

import contextlib
import functools
import itertools
import json
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from testbed import until

from bench.timing import FIRST_RELEASE, echo_recipe, in_turns, on_cluster, timed, unpack_release

PHASES = 15
RUN = "outlast run r.yaml --on slurm"
# Slurm starts jobs once a second, so a fixed pause would meet the same phase every time.
AFRESH = "rm -rf .outlast out; mkdir out; sleep 3.$((RANDOM % 10))"


def recipe(count, seconds, **resources):
    stage = {"matrix": {"i": {"range": [1, count]}}, "run": f"sleep {seconds}; echo done", "resources": resources}
    return json.dumps({"stages": {"t": stage}})


def arrays(count, seconds, options=""):
    """With a tight time limit, as a careful user gives for backfill."""
    size = min(count, 100)
    submit = f"sbatch -Q -Jarray -t1 -a1-{size} {options} -oout/%A_%a --wrap='sleep {seconds}; echo done'"
    wait = 'while [ -n "$(squeue -h -narray)" ]; do sleep 0.2; done'
    return f"{'; '.join([submit] * (count // size))}; {wait}; test $(cat out/* | grep -c done) = {count}"


def half_held():
    print("  16 one-GPU tasks of 8 s, while others hold half of each node")
    with on_cluster(stale=False) as (cluster, project):
        cluster.occupy_half_of_each_node()
        project.recipe(recipe(16, 8, gpus=1))
        in_turns(project, {"sbatch --array": arrays(16, 8, "--gres=gpu:1"), "outlast": RUN}, 3, AFRESH)


@contextlib.contextmanager
def arrivals(cluster, some_rank_ahead):
    """A job a second, of 1, 1, 2 or 4 CPUs for 4 to 10 s: about all that the cluster can do. The same ones each time."""
    chance, turns, is_over = random.Random(0), itertools.count(), threading.Event()

    def arrive():
        while not is_over.wait(1):
            size, script = f"-c{chance.choice([1, 1, 2, 4])}", f"--wrap=sleep {chance.randint(4, 10)}"
            nice = -1000 * (some_rank_ahead and next(turns) % 2)
            cluster.slurm("sbatch", "-Jother", "-t1", "-o/dev/null", "-D/", f"--nice={nice}", size, script)

    with ThreadPoolExecutor(1) as thread:
        arriving = thread.submit(arrive)
        time.sleep(15)  # for the cluster to fill
        try:
            yield
        finally:
            is_over.set()
            arriving.result()
    cluster.slurm("scancel", "--name=other")
    until(lambda: not cluster.queue(), "an empty queue", every=0.5)


def under_load():
    """Fair share puts some users ahead of one who has many jobs. In order of arrival, an array is ahead of them all."""
    for some_rank_ahead, order in {
        True: "every other one ranks ahead of ours",
        False: "first come, first served",
    }.items():
        print(f"  200 tasks of 1 s, while others' jobs of mixed sizes keep arriving; {order}")
        conf = {"PriorityType": "priority/multifactor"} if some_rank_ahead else {}
        with on_cluster(stale=False, conf=conf) as (cluster, project):
            project.recipe(recipe(200, 1))
            load = functools.partial(arrivals, cluster, some_rank_ahead)
            in_turns(
                project, {"sbatch --array": arrays(200, 1), "outlast": RUN}, 7 if some_rank_ahead else 3, AFRESH, load
            )


def whole_nodes():
    print("  8 one-GPU tasks of 8 s, with `time: 1h`, on a whole-node partition")
    with on_cluster(stale=False, partitions={"main": {"OverSubscribe": "EXCLUSIVE"}}) as (cluster, project):
        project.recipe(recipe(8, 8, gpus=1, time="1h"))
        for name, script in {"sbatch --array": arrays(8, 8, "--gres=gpu:1"), "outlast": RUN}.items():
            shares = []
            for _ in range(3):
                timed(project, AFRESH)
                shares.append(1 - 8 * 8 / gpu_seconds_held(cluster, project, script))
            spread = f"{min(shares):.0%} to {max(shares):.0%}"
            print(f"  {name:<34}{statistics.median(shares):8.0%} of held GPU time idle  ({spread})", flush=True)


def gpu_seconds_held(cluster, project, script):
    """By watching the queue, since Slurm's own times are in whole seconds. Each job holds a node's two GPUs."""
    held, before = 0, time.monotonic()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(timed, project, script)
        while not running.done():
            time.sleep(0.1)
            jobs, now = sum(state != "PENDING" for state in cluster.queue("%T")), time.monotonic()
            held, before = held + 2 * jobs * (now - before), now
        running.result()
    return held


@contextlib.contextmanager
def at_phase(phase):
    """Of Slurm's second. Waiting for its next start is up to half of so short a run, so each meets the same phases."""
    time.sleep(1 + (phase - time.time()) % 1)
    yield


def idle_cluster():
    print("  1,000 tasks of `echo $i` on the idle cluster")
    with on_cluster(stale=False) as (_, project):
        project.recipe(echo_recipe(1000))
        unpack_release(project)
        run = f"{sys.executable} -m {RUN}"
        scripts = {f"outlast at {FIRST_RELEASE}": f"PYTHONPATH=$PWD/src {run}", "outlast": run}
        phases = (step / PHASES for step in range(PHASES) for _ in scripts)
        in_turns(project, scripts, PHASES, during=lambda: at_phase(next(phases)))


def busy(_):
    """on the test cluster, with other users and stricter partitions"""
    for part in (half_held, under_load, whole_nodes, idle_cluster):
        part()
