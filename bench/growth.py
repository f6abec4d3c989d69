"""Ten times the input, and how many times the CPU time that takes."""

import json
import os
import resource

import testbed

from bench.timing import timed
from outlast.base.process import ownership

POOL = """
import sys, outlast
with outlast.Pool(cpus=2) as pool:
    for i in range(int(sys.argv[1])):
        pool.add(f"true {i}")
        assert pool.wait()
"""


def stages(project, count):
    chain = {f"s{n}": {"run": "true", "needs": [f"s{n - 1}"] * bool(n)} for n in range(count)}
    project.recipe(json.dumps({"stages": chain}))
    return "outlast run r.yaml"


def merge_targets(project, count):
    shards = {"count": 2, "merge": "out/$i.jsonl"}
    project.recipe(
        json.dumps({"stages": {"t": {"matrix": {"i": {"range": [1, count]}}, "shards": shards, "run": "true"}}})
    )
    return "outlast plan r.yaml"


def excludes(project, count):
    """The tasks grow with them."""
    matrix = {"i": {"range": [1, count]}, "j": {"range": [1, 10]}}
    keys = {"matrix": matrix, "exclude": [{"i": i, "j": i % 10 + 1} for i in range(1, count + 1)], "run": "true"}
    project.recipe(json.dumps({"stages": {"t": keys, "sized": keys | {"resources": {"mem": "${j}M"}}}}))
    return "outlast plan r.yaml"


def additions(project, count):
    """Each `Pool.add` is waited for."""
    project.write("pool.py", POOL)
    return f"python pool.py {count}"


def cpu_seconds(project, script):
    """Of the command, and of every process that it leaves behind."""
    ownership.adopt_orphans()
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    timed(project, f"rm -rf .outlast; {script}")
    testbed.until(lambda: not _reap())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _reap():
    """Whether any child is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def growth(project):
    """ten times the stages, merge targets, excludes and `Pool.add` calls"""
    for prepare, count in ((stages, 200), (merge_targets, 5000), (excludes, 2000), (additions, 1000)):
        few, many = (cpu_seconds(project, prepare(project, size)) for size in (count, 10 * count))
        name = prepare.__name__.replace("_", " ")
        print(
            f"  {count:,} and {10 * count:,} {name:<16}{few:7.2f} and {many:7.2f} s of CPU  {many / few:5.1f} x",
            flush=True,
        )
