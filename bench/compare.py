"""outlast and its peers, side by side and in turns. Run `make bench`, or `make bench ONLY="short idle"`."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time

import isolation
import testbed
from harness import Project
from testbed import until

from bench.busy import busy
from bench.shards import shards
from bench.timing import UNCHECKED, echo_recipe, in_turns, on_cluster
from bench.workers import calls, map_rows
from outlast.base import procs
from outlast.protocol.programs import PEER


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
    scripts = {"xargs -P2": "seq 10000 | xargs -P2 -n1 bash -c 'echo $0' > xargs.log"}
    scripts |= {
        "HyperQueue": "python hq.py",
        "GNU parallel": "seq 10000 | parallel -j2 --joblog joblog echo > parallel.log",
    }
    in_turns(project, scripts | {"outlast": "outlast run r.yaml -j 2"}, 3, "rm -rf .outlast hq")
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


def _watch_run(project):
    """Seconds in all, seconds until a task starts, and the coordinator's peak MB."""
    project.write("started", "")
    began, first, peak = time.time(), None, 0
    command = project.start("run", "r.yaml", "-j", 2, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while command.poll() is None:
        time.sleep(0.5)
        with contextlib.suppress(StopIteration, IndexError, AttributeError):
            peak = max(
                peak, int(procs.read(project.coordinator().pid, "status").partition(b"VmHWM:")[2].split()[0]) / 1024
            )
        if not first and project.read("started"):
            first = float(project.read("started").split()[0]) - began
    assert command.returncode == (0 if (project.path / "resumed").exists() else 1)
    return time.time() - began, first or float(project.read("started").split()[0]) - began, peak


def million(project):
    """1,000,000 tasks, really run; the first fails, to give the resume something to do"""
    script = "echo $i; [ $i != 1 ] || { echo $EPOCHREALTIME >> started; test -e resumed; }"
    costs = {}
    for count in (100_000, 1_000_000):
        shutil.rmtree(project.path / ".outlast", ignore_errors=True)
        project.recipe(echo_recipe(count, script))
        seconds, first, peak = _watch_run(project)
        costs[count] = seconds / count
        print(
            f"  {count:,}: {costs[count] * 1e3:.3f} ms a task, the first after {first:.1f} s, coordinator {peak:.0f} "
            "MB",
            flush=True,
        )
    print(f"  a task among a million costs {costs[1_000_000] / costs[100_000]:.2f} x one among 100,000")
    project.touch("resumed")
    _, first, peak = _watch_run(project)
    print(f"  resuming at the end of the million: working after {first:.1f} s, coordinator {peak:.0f} MB")
    project.write("ten.yaml", echo_recipe(10))
    project.outlast("run", "ten.yaml")
    scripts = {"python -c pass": "python -c pass", "status at ten tasks": "outlast status --dir .outlast/ten"}
    in_turns(project, scripts | {"status at a million": "outlast status --dir .outlast/r"}, 15, "true")


def idle(project):
    """64 tasks that sleep for a minute"""
    project.recipe(echo_recipe(64, "sleep 60"))
    project.run("-j", 64, "--detach")
    until(lambda: project.status()["counts"]["running"] == 64)

    def cpu_seconds():
        return sum(process.cpu_seconds for process in procs.marked(PEER, project.folder.id))

    before = cpu_seconds()
    time.sleep(50)
    print(f"  coordinator, agent and guardian use {(cpu_seconds() - before) / 50:.2%} of a core")
    project.outlast("wait")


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
    benchmarks = {each.__name__: each for each in (short, slurm, busy, idle, power, shards, calls, million)}
    benchmarks["map"] = map_rows
    print(f"{os.cpu_count()} CPUs, Python {sys.version.split()[0]}")
    for name in sys.argv[1:] or benchmarks:
        print(f"{name}: {benchmarks[name].__doc__}", flush=True)
        if name in ("slurm", "busy", "power") and (reason := testbed.why_unavailable()):
            print(f"  skipped: {reason}")
            continue
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Project(f"{folder}/bench", UNCHECKED)) as project,
        ):
            benchmarks[name](project)
