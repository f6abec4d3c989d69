"""What a run costs while its tasks only sleep."""

import subprocess
import time

from file_calls import calls_a_second, processes_of
from testbed import until

from bench.timing import FIRST_RELEASE, echo_recipe, on_cluster, timed, unpack_release

SETTLING, COUNTING = 30, 30  # seconds
SLEEPER = "trap 'mark stopped; exit' TERM; mark start; sleep 600 & wait"


def measure(project, name, tasks, command, nodes):
    project.recipe(echo_recipe(tasks, SLEEPER))
    timed(project, f"rm -rf .outlast marks/*; {command} --detach")
    assert len({node for _, node, _ in project.await_marks("start", tasks)}) == nodes
    time.sleep(SETTLING)
    calls = calls_a_second(project.folder, COUNTING)
    lookups, writes = (sum(rate for (own, _), rate in calls.items() if own == kind) for kind in ("lookup", "write"))
    cpu = _cpu_seconds(project)
    time.sleep(COUNTING)
    cpu, began = (_cpu_seconds(project) - cpu) / COUNTING, time.monotonic()
    # As from another host, where no bell rings.
    cancel = subprocess.Popen(
        f"unshare --net {command.partition(' run ')[0]} cancel >/dev/null 2>&1",
        shell=True,
        cwd=project.path,
        env=project.env,
    )
    until(lambda: len(project.marks("stopped")) == tasks, every=0.05)
    print(
        f"  {name:<38}{lookups / nodes:5.1f} opens and stats and {writes / nodes:4.1f} writes a second for each node, "
        f"{cpu / nodes:.2%} of a core; a cancel lands in {time.monotonic() - began:.1f} s",
        flush=True,
    )
    cancel.wait()


def _cpu_seconds(project):
    return sum(process.cpu_seconds for process in processes_of(project.folder))


def quiet(project):
    """tasks that only sleep; the coordinator's calls are shared out among the nodes"""
    with on_cluster(stale=False) as (_, site):
        for each, where, tasks, flags, nodes in (
            (project, "here", 2, "", 1),
            (site, "on 4 nodes", 16, "--on slurm", 4),
        ):
            unpack_release(each)
            first = f"env PYTHONPATH={each.path}/src python -m outlast"
            for name, program in {f"at {FIRST_RELEASE}": first, "now": "outlast"}.items():
                measure(each, f"{where}, {name}", tasks, f"{program} run r.yaml {flags}", nodes)
