"""A pid that has passed to a stranger is never signalled, and the tests themselves leave nothing behind."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, unavailable

# Run in a PID namespace of its own, where the next pid can be chosen.
REUSE = """
import os, subprocess, time

def stranger_with(pid):
    time.sleep(0.02)  # start times are counted in hundredths of a second
    with open("/proc/sys/kernel/ns_last_pid", "w") as file:
        file.write(str(pid - 1))
    stranger = subprocess.Popen(["sleep", "600"], start_new_session=True)
    return stranger if stranger.pid == pid else stranger.kill()

def is_unharmed(stranger):
    stranger.terminate()
    return stranger.wait() == -15
"""


def run_with_pids_of_its_own(project, script):
    unavailable(None if os.geteuid() == 0 else "choosing a pid needs root")
    project.write("program.py", REUSE + script)
    argv = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable, "program.py"]
    return subprocess.run(argv, cwd=project.path, env=project.env, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("has_pidfd", [True, False])
def test_neither_a_process_nor_a_child_is_taken_for_the_heir_of_its_pid(project, has_pidfd):
    script = f"""
from outlast.base.process import ownership, procs
if not {has_pidfd}:
    ownership._SYS_PIDFD_SEND_SIGNAL = 9999
children = ownership.Children()
child = children.spawn(["sleep", "600"], os.environ)
process = procs.look(child.pid)
ownership.send(process, 9)
os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
print([ended.code for ended in children.reap()])
stranger = stranger_with(child.pid)
ownership.send(process, 9)
child.signal_group(9)
print(is_unharmed(stranger))
"""
    done = run_with_pids_of_its_own(project, script)
    assert done.stdout.split() == ["[-9]", "True"], done.stderr


def test_a_bystander_with_the_pid_of_a_rank_that_has_ended_outlives_the_task(project):
    project.env["CUDA_VISIBLE_DEVICES"] = "0,1"
    project.recipe("""
        stages:
          t:
            launch: per_gpu
            resources: {gpus: 2}
            run: if [ $RANK = 0 ]; then echo $$ > draft; mv draft pid; else read < go; fi
    """)
    os.mkfifo(project.path / "go")
    script = """
run = subprocess.Popen(["outlast", "run", "r.yaml"])
while not os.path.exists("pid") or os.path.exists("/proc/" + open("pid").read().strip()):
    time.sleep(0.05)
while not (stranger := stranger_with(int(open("pid").read()))):
    pass
with open("go", "w") as go:
    go.write("go\\n")
print(run.wait(), is_unharmed(stranger))
"""
    done = run_with_pids_of_its_own(project, script)
    assert done.stdout.split()[-2:] == ["0", "True"], done.stderr


def test_every_exit_status_is_the_tasks_own_failure(project):
    codes = [*range(126, 196), 255]  # a shell's for each signal, of which some have no name
    project.recipe(json.dumps({"stages": {"t": {"matrix": {"code": codes}, "run": "exit $code", "infra_retries": 0}}}))
    project.run("--keep-going", code=1)
    assert project.status()["counts"]["failed"] == len(codes)
    assert "node_lost" not in {cause for causes in project.causes().values() for cause in causes}
    assert "exit 160" in project.outlast("why", "code=160", code=None).stdout


def test_an_output_that_is_a_link_counts_only_if_it_will_still_lead_somewhere(project):
    project.write("in.txt", "a\n")
    project.recipe("""
        defaults: {shards: {input: in.txt, count: 1}}
        stages:
          beside: {run: 'echo a > $OUTLAST_OUTPUT.real; ln -s $OUTLAST_OUTPUT.real $OUTLAST_OUTPUT'}
          relative: {run: 'ln -sr in.txt $OUTLAST_OUTPUT'}
          to_its_input: {run: 'ln -s $OUTLAST_INPUT $OUTLAST_OUTPUT'}
          lasting: {run: 'ln -s $PWD/in.txt $OUTLAST_OUTPUT'}
    """)
    assert "is a link that would break" in project.run(code=1).text
    broken = {f"{name}[shard=0]": ["bad_output"] for name in ("beside", "relative", "to_its_input")}
    assert project.causes() == broken | {"lasting[shard=0]": [None]}
    assert [path.read_text() for path in project.path.glob(".outlast/r/outputs/*/*")] == ["a\n"]


def test_a_pipe_in_place_of_a_file_holds_nothing_up(project):
    project.recipe("""
        stages:
          metrics: {run: mkfifo $OUTLAST_METRICS}
          endless: {run: ln -s /dev/zero $OUTLAST_METRICS}
          output: {shards: {count: 1}, run: mkfifo $OUTLAST_OUTPUT}
    """)
    assert "$OUTLAST_OUTPUT is a pipe" in project.run(code=1).text
    assert project.causes() == {"metrics": [None], "endless": [None], "output[shard=0]": ["bad_output"]}


def test_a_suite_started_in_the_background_is_isolated_and_fails_a_test_that_leaks(tmp_path):
    unavailable(None if os.geteuid() == 0 else "a PID namespace needs root")
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_inner.py").write_text(f"""
import os, signal, subprocess, harness
harness.LEAK_PATIENCE = 0.2

def test_is_isolated():
    assert os.readlink("/proc/self/ns/pid") != {os.readlink("/proc/self/ns/pid")!r}
    assert subprocess.run(["sh", "-c", "kill -INT $$"]).returncode == -signal.SIGINT

def test_leaks():
    subprocess.run("setsid env -i sleep 601 >/dev/null 2>&1 &", shell=True)
""")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OUTLAST_", "PYTEST_"))}
    argv = ["bash", "-c", '"$0" -m pytest -q & wait $!', sys.executable]
    done = subprocess.run(
        argv, cwd=tmp_path, env=env | {"PYTHONPATH": ROOT / "tests/support"}, capture_output=True, text=True
    )
    assert done.returncode == 1 and "2 passed, 1 error" in done.stdout and "sleep 601" in done.stdout, done.stdout
