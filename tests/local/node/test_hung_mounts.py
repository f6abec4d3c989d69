"""A data mount that hangs costs only the tasks that use it, and their `time` still holds."""

import json

import pytest
from flaky_fs import HANG
from testbed import until

# How a task comes to use the mount, outside its own processes.
AT_ITS_START = {
    "outputs": {"outputs": ["data/out"], "run": "true"},
    "inputs": {"inputs": ["data/in.txt"], "run": "true"},
    "workdir": {"workdir": "data", "run": "true"},
    "script": {"run": "bash data/step.sh"},
    "wrap": {"wrap": ["data/step.sh"], "run": "true"},
}
AT_ITS_END = {
    "outputs": {"outputs": ["data/out"], "run": "touch data/out; mark start; await go"},
    "inputs": {"inputs": ["data/in.txt"], "run": "mark start; await go"},
    "script": {"run": "bash data/step.sh; mark start; await go"},
    "writer": {"outputs": ["data/left"], "run": "touch data/left; sleep 600 >&- 2>&- & mark start; await go"},
}
OTHERS = {
    "quick": {"matrix": {"i": {"range": [1, 20]}}, "needs": ["gate"], "run": "mark done"},
    "endless": {"needs": ["gate"], "resources": {"time": "1s"}, "run": "sleep 600"},
}
GATE = {"gate": {"run": "mark start; await go"}}


@pytest.fixture(autouse=True)
def _files(project, data):
    project.write("data/in.txt", "a\n")
    project.write("data/step.sh", "#!/bin/bash\ntrue\n").chmod(0o755)


def assert_only_they_time_out(project, names):
    """The mount hangs all the while."""
    project.outlast("wait", code=1)
    tasks = project.tasks()
    assert {name: [each["cause"] for each in tasks[name]["attempts"]] for name in (*names, "endless")} == {
        name: ["timeout"] for name in (*names, "endless")
    }
    for name in names:
        why = project.outlast("why", name, code=None).stdout
        assert f"the filesystem of {project.path}/data" in why and "did not answer" in why, why
    project.assert_each_done_once(20)


def test_a_mount_that_hangs_as_tasks_start(project, data):
    stages = {name: keys | {"needs": ["gate"], "resources": {"time": "2s"}} for name, keys in AT_ITS_START.items()}
    project.recipe(json.dumps({"stages": GATE | stages | OTHERS}))
    project.run("-j", 8, "--detach")
    project.await_marks("start")
    data.fail(HANG)
    project.touch("go")
    assert_only_they_time_out(project, stages)


def test_a_mount_that_hangs_as_tasks_end(project, data):
    stages = {name: keys | {"resources": {"time": "20s"}} for name, keys in AT_ITS_END.items()}
    project.recipe(json.dumps({"stages": GATE | stages | OTHERS}))
    project.run("-j", 8, "--detach")
    project.await_marks("start", len(stages) + 1)
    data.fail(HANG)
    project.touch("go")
    assert_only_they_time_out(project, stages)


def test_without_a_time_the_mount_is_named_and_waited_for(project, data):
    project.recipe(json.dumps({"stages": {"t": AT_ITS_END["outputs"]}}))
    project.run("--detach")
    project.await_marks("start")
    data.fail(HANG)
    project.touch("go")
    expected = f"the filesystem of {project.path}/data/out to answer"
    until(lambda: any(expected in wait for wait in project.status()["waiting_for"]), "the mount to be named")
    data.mend()
    project.outlast("wait")
    assert project.causes() == {"t": [None]}


def test_a_run_can_be_cancelled_and_leaves_no_guardian_while_the_mount_hangs(project, data):
    project.recipe(json.dumps({"stages": {"t": AT_ITS_END["outputs"]}}))
    project.run("--detach")
    project.await_marks("start")
    data.fail(HANG)
    project.touch("go")
    until(lambda: project.status()["waiting_for"], "the mount to be named")
    project.outlast("cancel")
    project.assert_nothing_left()
    assert project.causes() == {"t": ["cancelled"]}


def test_a_run_whose_results_cannot_be_checked_at_its_end_says_so_and_stops(project, data):
    stages = {"first": AT_ITS_START["inputs"], "last": GATE["gate"] | {"needs": ["first"]}}
    project.recipe(json.dumps({"stages": stages, "sites": {"here": {"backend": "local", "outage": "10s"}}}))
    project.run("--on", "here", "--detach")
    project.await_marks("start")
    data.fail(HANG)
    project.touch("go")
    assert "their filesystem did not answer for 10s" in project.outlast("wait", code=3).text
    data.mend()
    project.run("--on", "here")
    assert project.causes() == {"first": [None], "last": [None]}
