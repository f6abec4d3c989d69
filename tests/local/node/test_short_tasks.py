"""Tasks that go the agent's quick way get all that the others do, and are judged the same."""

import json
import os
import subprocess

import pytest

from outlast.agent.node.shell import BASH, Workdirs
from outlast.base.process import procs

COUNT = 300  # the first few always go the long way


def sweep(project, script, **keys):
    project.recipe(json.dumps({"stages": {"t": {"matrix": {"i": {"range": [1, COUNT]}}, "run": script, **keys}}}))


def variables_by_task(project):
    found = {}
    for path in (project.path / "out").iterdir():
        found[int(path.name)] = dict(line.split("=", 1) for line in path.read_text().split("\0") if line)
    return found


def test_each_has_its_own_variables_log_and_folder(project):
    (project.path / "out").mkdir()
    sweep(project, "/usr/bin/env -0 > out/$i; echo line $i", env={"PLAIN": "$HOME/x"})
    project.run("-j", 2)
    found = variables_by_task(project)
    own = {"i", "OUTLAST_TASK", "OUTLAST_MARK", "OUTLAST_METRICS", "MASTER_PORT", "PET_MASTER_PORT"}
    for number, env in found.items():
        assert {name for name in env.keys() | found[1].keys() if env.get(name) != found[1].get(name)} <= own
        assert (env["i"], env["OUTLAST_TASK"], env["PWD"]) == (str(number), f"t[i={number}]", str(project.path))
        assert env["MASTER_PORT"] == env["PET_MASTER_PORT"] != "0"
    assert len({env["OUTLAST_MARK"] for env in found.values()}) == len(found) == COUNT
    assert project.outlast("logs", "i=250").stdout == "line 250\n"


@pytest.mark.parametrize("env", [{}, {"OLDPWD": "/usr"}])
def test_a_task_that_has_to_enter_its_folder_has_the_same_variables(tmp_path, env):
    argv = [BASH, "-c", 'echo "$PWD ${OLDPWD-unset}"']
    entering = Workdirs().command_in(str(tmp_path), argv, None, project="/elsewhere")
    assert subprocess.check_output(entering, env=env) == subprocess.check_output(argv, env=env, cwd=tmp_path)


def test_a_variable_that_is_made_from_a_parameter_is_each_tasks_own(project):
    sweep(project, 'test "$OUT" = "out-$i"', env={"OUT": "out-$i"})
    project.run("-j", 2)


def test_a_list_of_commands_that_differ_in_numbers_runs_each(project):
    (project.path / "out").mkdir()
    project.write("commands.txt", "".join(f"touch out/{number}\n" for number in range(COUNT)))
    project.outlast("run", "--commands", "commands.txt", "-j", 2)
    assert sorted(map(int, os.listdir(project.path / "out"))) == list(range(COUNT))


def test_one_that_fails_lasts_reports_or_leaves_something_is_handled_in_full(project):
    sweep(
        project,
        """
        case $i in
          100) echo wrong; exit 3 ;;
          120) echo '{"loss": 2}' > $OUTLAST_METRICS ;;
          140) seq 100000 ;;
          160) sleep 601 & ;;
          180) sleep 600 ;;
          200) setsid sleep 602 >&- 2>&- & ;;
        esac
        """,
        resources={"time": "3s"},
    )
    assert "| wrong" in project.run("-j", 2, code=1).text
    failed = {name: causes for name, causes in project.causes().items() if causes != [None]}
    assert failed == {"t[i=100]": ["error"], "t[i=180]": ["timeout"]}
    assert project.tasks()["t[i=120]"]["metrics"] == {"loss": 2}
    assert len(project.outlast("logs", "i=140").stdout.splitlines()) == 100_000
    assert "killed what the script left running" in project.outlast("logs", "i=160").stdout
    project.assert_nothing_left()


def test_the_variables_that_they_read_make_them_stale(project):
    project.env["SCALE"] = "1"
    sweep(project, "echo $SCALE")
    project.run()
    project.env["SCALE"] = "2"
    project.run()
    assert {len(causes) for causes in project.causes().values()} == {2}


def test_what_a_longer_task_leaves_is_gone_before_its_successor_starts(project):
    leaves = {
        "session": "setsid sleep 603 >&- 2>&- & echo $! > $how.pid",
        "group": "set -m; sleep 603 >&- 2>&- & echo $! > $how.pid",
    }
    script = "case $how in " + " ".join(f"{how}) {text} ;;" for how, text in leaves.items()) + " esac; sleep 0.6"
    gone = "for _ in $(seq 10); do kill -0 $(cat $how.pid) || exit 0; sleep 0.02; done; exit 1"
    matrix = {"how": list(leaves)}
    stages = {
        "first": {"matrix": matrix, "run": script},
        "next": {"matrix": matrix, "needs": [{"stage": "first", "same": ["how"]}], "run": gone},
    }
    project.recipe(json.dumps({"stages": stages}))
    project.run()
    assert not any(procs.look(int(project.read(f"{how}.pid"))) for how in leaves)


def test_256_tasks_run_at_once(project):
    project.recipe(json.dumps({"stages": {"t": {"matrix": {"i": {"range": [1, 256]}}, "run": "flock -s gate true"}}}))
    project.python("""
        import fcntl, json, subprocess, time
        with open("gate", "w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            subprocess.run("outlast run r.yaml -j 256 --detach", shell=True, check=True)
            while json.loads(subprocess.getoutput("outlast status --json"))["counts"]["running"] < 256:
                time.sleep(0.2)
    """)
    project.outlast("wait")
    assert project.status()["counts"]["succeeded"] == 256
