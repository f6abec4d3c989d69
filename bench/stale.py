"""What it costs to record what made each result, and to find that results are current.

An agent reads a script once for tasks that differ only in numbers, and then only checks that its files are as they
were. What is left in `stale` is that check, and some 60 ms more to start. A script of several commands also costs a
process more than it would on bash's command line, which adds about a millisecond to each task.
"""

import json
import sys

from bench.timing import BEFORE_PROVENANCE, echo_recipe, in_turns, timed, unpack_release

SHORT_TASKS, FINISHED_TASKS = 5_000, 100_000
ROUNDS = 5
RELEASES = {BEFORE_PROVENANCE: "PYTHONPATH=$PWD/release/src", "now": ""}


def _commands(arguments):
    return {name: f"{setting} {sys.executable} -m outlast {arguments(name)}" for name, setting in RELEASES.items()}


def short_tasks(project):
    project.write("step.sh", 'echo "$1"')
    project.write("jobs.txt", "".join(f"echo {number}\n" for number in range(SHORT_TASKS)))
    for script in ("echo $i", "bash step.sh $i"):
        print(f"  {SHORT_TASKS:,} tasks of `{script}`")
        project.recipe(echo_recipe(SHORT_TASKS, script))
        in_turns(project, _commands(lambda _: "run r.yaml -j 2"), ROUNDS)
    print(f"  a list of {SHORT_TASKS:,} such commands")
    in_turns(project, _commands(lambda _: "run --commands jobs.txt -j 2"), ROUNDS)


def all_current(project):
    """Each release runs the tasks itself, so that each resumes its own records."""
    project.write("step.sh", ': > "out/$i"')
    stage = json.loads(echo_recipe(FINISHED_TASKS, ". step.sh"))["stages"]["t"]
    project.recipe(json.dumps({"stages": {"t": stage}}))
    timed(project, "mkdir out")
    resumes = _commands(lambda name: f"run r.yaml -j 2 --dir runs/{name}")
    for command in resumes.values():
        timed(project, command)
    for label, keys in {"name a program": {}, "also have an output each": {"outputs": ["out/$i"]}}.items():
        print(f"  running again when {FINISHED_TASKS:,} tasks that {label} are current")
        project.recipe(json.dumps({"stages": {"t": stage | keys}}))
        in_turns(project, resumes, 2 * ROUNDS + 1, before="true")


def stale(project):
    """recording what made each result, against the last release that did not"""
    unpack_release(project, BEFORE_PROVENANCE)
    timed(project, "mkdir release; mv src release")
    short_tasks(project)
    all_current(project)
