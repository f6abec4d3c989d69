"""What the benchmarks have in common."""

import contextlib
import json
import statistics
import subprocess
import sys
import time

import testbed
from harness import ROOT, Project

FIRST_RELEASE = "9e116a7"
BEFORE_PROVENANCE = "780df57"  # the last release that did not record what results were made from
UNCHECKED = {"OUTLAST_VALIDATE": ""}  # as users run it


def echo_recipe(count, script="echo $i", **keys):
    return json.dumps({"stages": {"t": {"matrix": {"i": {"range": [1, count]}}, "run": script, **keys}}})


def timed(project, script):
    began = time.perf_counter()
    done = subprocess.run(["bash", "-ec", script], cwd=project.path, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
    return time.perf_counter() - began


def unpack_release(project, commit=FIRST_RELEASE):
    """Into the project's `src`."""
    source = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "x"], cwd=project.path, input=source.stdout, check=True)
    timed(project, f"{sys.executable} -m compileall -q src")


def in_turns(project, scripts, rounds, before="rm -rf .outlast", during=contextlib.nullcontext):
    """Prints each median, as a ratio to the first. Each script runs inside a fresh `during()`."""
    times = {name: [] for name in scripts}
    for _ in range(rounds):
        for name, script in scripts.items():
            timed(project, before)
            with during():
                times[name].append(timed(project, script))
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, median in medians.items():
        spread = f"{min(times[name]):.3f} to {max(times[name]):.3f}"
        print(f"  {name:<34}{median:8.3f} s  {median / next(iter(medians.values())):6.2f} x  ({spread})", flush=True)


@contextlib.contextmanager
def on_cluster(**options):
    with testbed.Cluster(**options) as cluster:
        yield cluster, Project(cluster.home / "bench", UNCHECKED).use(cluster)
