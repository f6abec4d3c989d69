"""Costs grow no faster than the job, and next to nothing is done while nothing happens. None of this is timed."""

import json
import shutil
import subprocess

import pytest
from file_calls import calls_a_second
from harness import unavailable
from testbed import until, why_unavailable

from outlast.base.process import procs
from outlast.protocol.programs import PEER


@pytest.mark.parametrize(
    "stages",
    [
        {"t": {"matrix": {"i": {"range": [1, 101_000]}}, "table": "rows.csv"}},
        {"t": {"matrix": {"i": {"range": [1, 101_000]}, "j": {"lines": "rows.csv"}}}},
        {"t": {"matrix": {"i": {"range": [1, 1010]}}, "shards": {"input": "long.jsonl", "rows": 1}}},
        {"t": {"matrix": {"i": {"range": [1, 4_000_000]}}, "shards": {"input": "long.jsonl", "rows": 1000}}},
        {"t": {"matrix": {"i": {"range": [1, 10**15]}}}},
        {name: {"matrix": {"i": {"range": [1, 4_000_000]}}, "resources": {"mem": "${i}M"}} for name in "abc"},
    ],
    ids=["table", "lines", "rows", "sets", "range", "stages"],
)
def test_too_many_tasks_are_refused_before_they_are_made(stages, project):
    project.write("rows.csv", "name\n" + "".join(f"n{row}\n" for row in range(100)))
    project.write("long.jsonl", "1\n" * 10_000)
    project.recipe(json.dumps({"stages": {name: keys | {"run": "true"} for name, keys in stages.items()}}))
    project.tool("small", '#!/bin/bash\nulimit -d 500000\nexec outlast "$@"')
    for command in ("plan", "run"):
        done = subprocess.run(
            ["small", command, "r.yaml"], cwd=project.path, env=project.env, capture_output=True, text=True
        )
        assert done.returncode == 2 and "r.yaml:1" in done.stderr and "10,000,000" in done.stderr, done.stderr


def test_waiting_for_one_more_command_does_not_look_at_those_before(project):
    program = """
        import outlast
        looks, state = [], outlast.Task.state
        outlast.Task.state = property(lambda task: looks.append(task) or state.fget(task))
        with outlast.Pool() as pool:
            for n in range(40):
                pool.add(f"true {n}")
                assert pool.wait()
            print(len(looks))
            pool.add("false"), pool.add("true")
            assert not pool.wait() and not pool.ok
    """
    assert int(project.python(program).stdout) <= 2 * 40


def test_a_sleeping_run_makes_two_calls_a_second_at_most_and_a_new_run_in_its_place_is_left_alone(project):
    unavailable(why_unavailable())
    project.recipe("stages: {t: {run: 'mark start; await go; mark done'}}")
    project.run("--detach")
    project.await_marks("start")

    def lookups():
        return sum(rate for (kind, _), rate in calls_a_second(project.folder, 10).items() if kind == "lookup")

    until(lambda: lookups() <= 2, timeout=90)
    old = project.folder.id
    shutil.rmtree(project.path / ".outlast")
    project.run("--detach")
    project.await_marks("start", 2)
    until(lambda: not procs.marked(PEER, old))
    project.touch("go")
    project.outlast("wait")
    assert len(project.marks("done")) == 1 and project.causes() == {"t": [None]}
