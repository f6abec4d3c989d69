"""Up to ten million tasks, through the real command, coordinator and journal. The agent is a stand-in."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import testbed
from harness import kill
from testbed import command_line, until

from bench import stand_in
from bench.timing import FIRST_RELEASE, echo_recipe, in_turns, timed, unpack_release
from outlast.base.process import ownership, procs
from outlast.rundir import lease
from outlast.rundir.folder import RunFolder

THOUSAND, MILLION = 1000, 1_000_000
ROUNDS = 3
WITH_A_METRIC = 'echo $i; echo "{\\"loss\\": $i}" > "$OUTLAST_METRICS"'


class Cost(NamedTuple):
    seconds: float
    coordinator_mb: float
    together_mb: float  # the command, the coordinator and the process that writes snapshots


def run_with_stand_in(project, count, script=WITH_A_METRIC, source=None):
    """`source` is the folder of another release."""
    project.write(f"r{count}.yaml", echo_recipe(count, script))
    project.write("stand-in/sitecustomize.py", stand_in.SITE_CUSTOMIZE)
    shutil.rmtree(project.path / f".outlast/r{count}", ignore_errors=True)
    ownership.adopt_orphans()
    argv, env = [sys.executable, "-m", "outlast", "run", f"r{count}.yaml", "-j", "2"], project.env.copy()
    env["PYTHONPATH"] = os.pathsep.join(str(project.path / name) for name in ("stand-in", source) if name)
    began, coordinator, together = time.perf_counter(), 0, 0
    command = subprocess.Popen(argv, cwd=project.path, env=env, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    while command.poll() is None:
        time.sleep(0.2)
        ours = [each for each in testbed.descendants(os.getpid()) if stand_in.__file__ not in command_line(each)]
        together = max(together, sum(_megabytes(each, b"VmRSS:") for each in ours))
        peaks = [_megabytes(each, b"VmHWM:") for each in ours if "outlast.coordinator" in command_line(each)]
        coordinator = max([coordinator, *peaks])
    seconds = time.perf_counter() - began
    counts = project.json("status", "--dir", f".outlast/r{count}")["counts"]
    assert (counts["succeeded"], counts["failed"]) == (count - 1, 1), counts
    return Cost(seconds, coordinator, together)


def _megabytes(process, field):
    return int((procs.read(process.pid, "status").partition(field)[2].split() or [0])[0]) / 1024


def cost_per_task(project):
    print("  each task reports a metric")
    per_task = {}
    for count, rounds in ((100_000, ROUNDS), (10 * MILLION, 1)):
        cost = sorted(run_with_stand_in(project, count) for _ in range(rounds))[rounds // 2]
        per_task[count] = cost.seconds / count
        print(
            f"  {count:>10,}: {per_task[count] * 1e6:.0f} us a task, {per_task[count] / per_task[100_000]:.2f} x; "
            f"coordinator {cost.coordinator_mb:.0f} MB, all together {cost.together_mb:.0f} MB",
            flush=True,
        )
        shutil.rmtree(project.path / f".outlast/r{count}")


def reading(project):
    for count in (THOUSAND, MILLION):
        run_with_stand_in(project, count)
    for command in ("status", "why i=777", "logs i=777", "results --top 10", "results --top 10 --min loss"):
        scripts = {
            f"at {count:,}": f"outlast {command} --dir .outlast/r{count} || [ $? = 1 ]" for count in (THOUSAND, MILLION)
        }
        timed(project, f"/usr/bin/time -q -f %M -o peak {scripts[f'at {MILLION:,}']}")
        print(f"  {command}: {int(project.read('peak')) / 1024:.0f} MB at a million")
        in_turns(project, scripts, ROUNDS if "--min" in command else 5 * ROUNDS, before="true")


def resuming(project):
    """With the real agent, in a copy of what each release has left of a run with the stand-in."""
    print("  seconds until the one task that is left of a million starts")
    unpack_release(project)
    releases = {"before": "PYTHONPATH=$PWD/src", "now": ""}
    for name, source in zip(releases, ("src", None), strict=True):
        run_with_stand_in(project, MILLION, "date +%s.%N > started; await go", source)
        timed(project, f"mv .outlast/r{MILLION} {name}")
    resumed, taken_over = ({name: [] for name in releases} for _ in range(2))
    for _ in range(ROUNDS):
        for name, setting in releases.items():
            timed(project, f"rm -rf copy started go; cp -r {name} copy; sync")
            began = time.time()
            timed(project, f"{setting} {sys.executable} -m outlast run r{MILLION}.yaml -j 2 --dir copy --detach")
            resumed[name].append(float(until(lambda: _started(project))) - began)
            taken_over[name].append(_time_a_takeover(project, RunFolder.open(project.path / "copy")))
            timed(project, "touch go; outlast wait --dir copy")
    for what, times in {"resuming": resumed, "taking over, until it speaks to the agent": taken_over}.items():
        before, now = map(statistics.median, times.values())
        print(f"  {what}: {now:.2f} s, {now / before:.2f} x the {before:.2f} s of {FIRST_RELEASE}", flush=True)


def _started(project):
    return (project.path / "started").exists() and project.read("started").strip()


def _time_a_takeover(project, folder):
    number = lease.latest(folder.leases)
    began = time.time()
    kill(procs.find(lease.read(folder.leases, number).owner))
    until(lambda: any(project.path.glob(f"copy/agents/*/inbox.{number + 1}")), every=0.02)
    return time.time() - began


def scale(project):
    """up to 10,000,000 tasks through the real coordinator and journal, with a STAND-IN agent that runs nothing"""
    testbed.install({"/usr/bin/time": "time"})
    resuming(project)
    reading(project)
    cost_per_task(project)
