"""One agent on a node with many cores. Sleeping tasks stand in for the cores that this machine lacks."""

import time

from bench.timing import echo_recipe, in_turns
from outlast.base.process import procs

AT_ONCE, TASKS = 256, 2048


def wide(project):
    """2,048 tasks of `sleep 1`, 256 at a time"""
    for label, script, status in (("all succeed", "sleep 1", 0), ("one in ten fails", "sleep 1; ((i % 10))", 1)):
        print(f" {label}")
        project.recipe(echo_recipe(TASKS, script))
        peer = f"seq {TASKS} | xargs -P{AT_ONCE} -n1 bash -c 'i=$0; {script}' || test {status} = 1"
        own = f"code=0; outlast run r.yaml -j {AT_ONCE} || code=$?; test $code = {status}"
        in_turns(project, {f"xargs -P{AT_ONCE}": peer, "outlast": own}, 3)
    stage = {"outputs": ["out.$i"], "rules": [{"match": "lost", "cause": "transient"}]}
    for label, keys, script in (
        ("plain", {}, "sleep 1"),
        ("with outputs and rules", stage, "sleep 1; echo | tee out.$i"),
    ):
        project.recipe(echo_recipe(TASKS, script, **keys))
        print(f" all of the agent's processes, {label}: {_agents_peak_mb(project):.0f} MB resident")


def _agents_peak_mb(project):
    """The guardian, the agent and its helpers, with the pages that they share counted for each."""
    command, peak = project.start("run", "r.yaml", "-j", AT_ONCE, "--fresh", "--stale", "rerun"), 0
    while command.poll() is None:
        time.sleep(0.5)
        own = filter(
            None, (procs.look(pid) for pid in procs.all_pids() if b"outlast.agent" in procs.read(pid, "cmdline"))
        )
        peak = max(peak, sum(process.rss_mb for process in own))
    assert command.returncode == 0, command.communicate()
    return peak
