"""outlast and its peers, side by side and in turns. Run `make bench`, or `make bench ONLY="short quiet"`.

In `short` both cores are busy, and the ratio of a few rounds swings from 1.05 to 1.25. The tasks take 14 s of CPU
under either tool. outlast adds 2.4 s in the agent, which mostly waits for each process to start, and 0.7 s in the
coordinator and the command. Starting and stopping take 0.35 s. A task that names a file, or has `outputs`, patterns
or a GPU, does not go the agent's quick way.

On conda's Python 3.12, whose `posix_spawn` has no `setsid`, tasks start through `subprocess`, which adds about 2% to
`short`.

On Slurm, `xargs` needs 1.0 s for the tasks themselves. The rest is Slurm's starting the jobs (about 0.6 s), Python's
start in the command and in four agents (0.5 s), and confirming that the jobs are gone (0.1 s). The first release
starts its agents sooner, and ends later.
"""

import contextlib
import os
import sys
import tempfile
import time

import isolation
import testbed
from harness import Project
from testbed import until

from bench.busy import busy
from bench.from_a_laptop import from_a_laptop
from bench.growth import growth
from bench.quiet import quiet
from bench.scale import scale
from bench.search import search
from bench.serve import serve
from bench.shards import shards
from bench.stale import stale
from bench.timing import UNCHECKED, echo_recipe, in_turns, on_cluster
from bench.wide import wide
from bench.workers import calls, map_rows


def short(project):
    """10,000 tasks of `echo $i`, two at a time"""
    project.recipe(echo_recipe(10_000))
    project.write(
        "hq.py",
        """
        from hyperqueue import Job, LocalCluster
        from hyperqueue.cluster import WorkerConfig
        with LocalCluster(worker_config=WorkerConfig(cores=2)) as cluster:
            client, job = cluster.client(), Job(default_workdir="hq")
            for i in range(10_000):
                job.program(["bash", "-c", "echo $i"], env={"i": str(i)})
            client.wait_for_jobs([client.submit(job)])
    """,
    )
    testbed.install({"parallel": "parallel"})
    xargs = {"xargs -P2": "seq 10000 | xargs -P2 -n1 bash -c 'echo $0' > xargs.log"}
    others = {
        "HyperQueue": "python hq.py",
        "GNU parallel": "seq 10000 | parallel -j2 --joblog joblog echo > parallel.log",
    }
    in_turns(project, xargs | others, 3, "rm -rf hq")
    # They are close, so it takes more rounds to tell them apart.
    in_turns(project, xargs | {"outlast": "outlast run r.yaml -j 2"}, 11)
    print(f"  outlast left {len(list(project.path.glob('.outlast/**/*')))} files and folders")


def slurm(_):
    """1,000 such tasks on the test cluster"""
    with on_cluster(stale=False) as (_, plain), on_cluster() as (_, stale):
        for each in (plain, stale):
            each.recipe(echo_recipe(1000))
        plain.write(
            "peer.py",
            """
            import subprocess, submitit
            executor = submitit.SlurmExecutor("submitit")
            executor.update_parameters(time=5)
            jobs = [job for _ in range(2) for job in executor.map_array(subprocess.call, [["echo", "1"]] * 100)]
            assert all(job.result() == 0 for job in jobs)
        """,
        )
        array = "sbatch --array=0-99 --output=array/%A_%a --wrap='echo $SLURM_ARRAY_TASK_ID'"
        arrays = f'for _ in $(seq 10); do {array}; done; while [ -n "$(squeue -h)" ]; do sleep 0.5; done'
        scripts = {
            "outlast": "outlast run r.yaml --on slurm",
            "outlast, stale filesystem": f"cd {stale.path}; SLURM_CONF={stale.env['SLURM_CONF']} outlast run r.yaml "
            "--on slurm",
            "sbatch --array": f"mkdir array; {arrays}; test $(cat array/* | wc -l) = 1000",
            "submitit, 200 tasks only": "python peer.py",
            "xargs -P2, without Slurm": "seq 1000 | xargs -P2 -n1 bash -c 'echo $0' > xargs.log",
        }
        # Slurm starts jobs once a second, so a fixed pause would meet the same phase every time.
        pause = "sleep 3.$((RANDOM % 10))"
        in_turns(plain, scripts, 5, f"rm -rf array submitit .outlast {stale.path}/.outlast; {pause}")


def power(_):
    """a node loses power"""
    with on_cluster() as (cluster, project):
        project.recipe(echo_recipe(4, "mark start; [ $OUTLAST_ATTEMPT != 1 ] || sleep 600"))
        project.run("--on", "slurm", "--detach")
        node = project.await_marks("start", 4)[0][1]
        cluster.crash(node)
        crashed = time.monotonic()
        until(lambda: "down" in cluster.slurm("sinfo", "--noheader", f"--nodes={node}", "--format=%T"), every=0.2)
        noticed = time.monotonic()
        project.await_marks("start", 8)
        print(
            f"  Slurm notices after {noticed - crashed:.1f} s; the tasks run again {time.monotonic() - noticed:.1f} s "
            "later"
        )
        project.outlast("wait")


if __name__ == "__main__":
    isolation.enter(sys.orig_argv)
    benchmarks = {
        each.__name__: each
        for each in (short, wide, slurm, busy, quiet, power, shards, calls, serve, search, growth, scale, stale)
    }
    benchmarks |= {"map": map_rows, "laptop": from_a_laptop}
    print(f"{os.cpu_count()} CPUs, Python {sys.version.split()[0]}")
    for name in sys.argv[1:] or benchmarks:
        print(f"{name}: {benchmarks[name].__doc__}", flush=True)
        if name in ("slurm", "busy", "quiet", "power", "laptop") and (reason := testbed.why_unavailable()):
            print(f"  skipped: {reason}")
            continue
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Project(f"{folder}/bench", UNCHECKED)) as project,
        ):
            benchmarks[name](project)
