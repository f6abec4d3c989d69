"""Logging in from a laptop, and losing the connection or the login node."""

import contextlib
import signal
import subprocess

import pytest
from harness import with_cgroups
from laptop import INSTALLATION, PASSWORD
from testbed import NODES, until

from outlast.base.process import ownership, procs

WAITS = "stages: {t: {matrix: {i: [1, 2]}, run: 'mark start; await go; mark done'}}"


@with_cgroups()
def test_a_run_survives_the_connection_and_the_login_node_is_fixed_and_is_fetched(laptop):
    laptop.write("good.py", "import sys; print(int(sys.argv[1]) ** 2)")
    laptop.write("bad.py", "print(1 / 0)")
    laptop.recipe("""
        stages:
          square:
            matrix: {i: {range: [1, 6]}}
            outputs: [out/$i.txt]
            run: mark start; await go; mkdir -p out; python3 good.py $i > out/$i.txt
          total:
            needs: [square]
            outputs: [total.txt]
            run: python3 bad.py > total.txt
    """)
    with contextlib.ExitStack() as hidden:
        for node in NODES:
            for folder in (laptop.path.parent, *INSTALLATION):
                hidden.enter_context(laptop.cluster.covering(node, folder))
        watching = laptop.in_a_terminal("run", "r.yaml", "--on", "hpc")
        laptop.home.await_marks("start", 6)
        laptop.drop_the_connection()
        watching.expect("was lost").expect("Connected again, to login1")
        laptop.boot("login2")
        watching.expect("Connected again, to login2")
        laptop.home.touch("go")
        assert "ZeroDivisionError" in watching.wait(1)

        laptop.write("bad.py", "import glob; print(sum(int(open(path).read()) for path in glob.glob('out/*')))")
        assert "Sending 1 file" in laptop.run().stderr
        laptop.outlast("fetch")
        assert laptop.read("total.txt") == "91\n" and laptop.read("out/6.txt") == "36\n"
        assert laptop.home.counts("start") == {f"square[i={i}]": 1 for i in range(1, 7)}
        until(lambda: not laptop.cluster.queue(), "an empty queue", every=0.5)


def test_a_password_is_asked_for_once_and_never_without_a_terminal(laptop):
    laptop.boot(asks_for_a_password=True).recipe("stages: {t: {run: 'true'}}")
    said = laptop.run("--on", "box", code=2).stderr
    assert "Permission denied" in said and "no terminal for it to ask on" in said
    assert laptop.in_a_terminal("run", "r.yaml", "--on", "box").expect("password:").type("\x03").wait(130)
    assert (
        laptop.in_a_terminal("run", "r.yaml", "--on", "box")
        .expect("password:")
        .type(f"{PASSWORD}\n")
        .wait()
        .count("password:")
        == 1
    )
    assert "password" not in laptop.in_a_terminal("status").wait()
    assert laptop.status()["state"] == "succeeded" and laptop.logins() == 1


def test_the_users_own_shared_connection_and_jump_host_are_used(laptop):
    socket = f"{laptop.env['XDG_RUNTIME_DIR']}/own"
    laptop.configure_ssh(
        "Host hpc", "ProxyJump n1", f"ControlPath {socket}", "RemoteCommand tmux", "RequestTTY force", "Host hpc"
    )
    subprocess.run(
        ["ssh", "-MNf", "-oRemoteCommand=none", "root@hpc"],
        executable=laptop.outside.path / "bin/ssh",
        check=True,
        stderr=subprocess.DEVNULL,
    )
    laptop.recipe("stages: {t: {run: 'true'}}")
    laptop.run("--on", "box")
    assert laptop.logins() == 1


def test_after_a_silent_connection_nothing_is_redone_and_the_exit_status_is_the_runs(laptop):
    laptop.recipe("stages: {t: {matrix: {i: [1, 2]}, run: 'mark start; await go; [ $i = 1 ]'}}")
    watching = laptop.start("run", "r.yaml", "--on", "box", "--fresh", "--json")
    laptop.home.await_marks("start", 2)
    laptop.drop_the_connection(signal.SIGSTOP)
    laptop.home.touch("go")
    out, said = watching.communicate(timeout=200)
    assert watching.returncode == 1 and '"failed": 1' in out and "Connected again" in said, said
    assert laptop.home.counts("start") == {"t[i=1]": 1, "t[i=2]": 1}


def test_ctrl_c_still_stops_the_run_after_attaching_again(laptop):
    laptop.recipe(WAITS)
    watching = laptop.in_a_terminal("run", "r.yaml", "--on", "box").expect("2 running")
    laptop.drop_the_connection()
    until(lambda: "━" in watching.text.partition("Connected again")[2], "the display to be back")
    watching.type("\x03").expect("Stopping the run").wait(130)
    assert laptop.status()["state"] == "stopped"


@pytest.mark.parametrize("choice", [["t"], ["--only", "stage=t"]])
def test_following_a_log_goes_on_where_it_was(laptop, choice):
    laptop.recipe("stages: {t: {run: 'echo one; await more; echo two; await go; echo three'}}")
    laptop.run("--on", "box", "--detach")
    following = laptop.start("logs", "-f", *choice)
    lines = [following.stdout.readline()]
    laptop.home.touch("more")
    lines.append(following.stdout.readline())
    laptop.status()  # by when it has said how far it has come
    laptop.drop_the_connection()
    laptop.home.touch("go")
    assert [line.split()[-1] for line in [*lines, *following.stdout]] == ["one", "two", "three"]
    assert following.wait() == 0


@pytest.mark.parametrize("change", [["--set", "i=1"], []])
def test_a_run_that_waits_can_be_interrupted_and_ends_with_a_cancel_that_it_has_missed(laptop, change):
    laptop.recipe(WAITS)
    laptop.run("--on", "box", "--detach")
    if not change:
        laptop.recipe(WAITS + "\n# edited")
    assert "was lost" not in laptop.in_a_terminal("run", "r.yaml", *change).expect("With --now").type("\x03").wait(130)
    waiting = laptop.start("run", "r.yaml", *change)
    assert "With --now" in waiting.stderr.readline()
    ownership.send(process := procs.look(waiting.pid), signal.SIGSTOP)
    laptop.drop_the_connection()
    until(lambda: not laptop.is_served(), "its process there to end")
    laptop.outlast("cancel")
    ownership.send(process, signal.SIGCONT)
    assert "was cancelled while this waited" in waiting.stderr.read() and waiting.wait() == 3


def test_prepare_outlasts_a_dropped_connection(laptop):
    laptop.define(prepare="OUTLAST_ATTEMPT=0 mark prepare; echo '# more' >> pyproject.toml; await go; seq 100000")
    laptop.write("pyproject.toml", "")
    laptop.recipe(WAITS)
    watching = laptop.in_a_terminal("run", "r.yaml", "--on", "box")
    laptop.home.await_marks("prepare")
    laptop.drop_the_connection()
    watching.expect("or running its `prepare`")
    laptop.home.touch("go")
    watching.wait()
    assert len(laptop.home.marks("prepare")) == 1


def test_commands_follow_a_site_to_another_login_node(laptop):
    laptop.recipe("stages: {t: {run: 'true'}}")
    laptop.run("--on", "box")
    laptop.configure_ssh("Host hpc", f"Port {laptop.cluster.login_port + 1}", "Host *")  # where nothing listens
    assert "could not log in to root@hpc" in laptop.outlast("status", code=2).stderr
    laptop.define(login="root@hpc2")
    assert laptop.status()["state"] == "succeeded"


def test_a_closed_terminal_stops_nothing_and_leaves_nothing_there(laptop):
    laptop.recipe(WAITS)
    watching = laptop.start("run", "r.yaml", "--on", "box")
    laptop.home.await_marks("start", 2)
    watching.kill()
    until(lambda: not laptop.is_served(), "its process there to end")
    laptop.home.touch("go")
    laptop.outlast("wait")
    laptop.home.assert_each_done_once(2)


def test_stop_on_exit_outlasts_a_dropped_connection_but_not_the_command(laptop):
    laptop.recipe(WAITS)
    watching = laptop.in_a_terminal("run", "r.yaml", "--on", "box", "--stop-on-exit").expect("2 running")
    laptop.drop_the_connection()
    until(lambda: "━" in watching.text.partition("Connected again")[2], "the display to be back")
    assert laptop.status()["counts"]["running"] == 2
    watching.process.kill()
    assert "--stop-on-exit has ended" in laptop.outlast("wait", code=3).text


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"python": "python9"}, "root@hpc: python9 cannot be run"),
        ({"python": "~/bin/old-python"}, "is 3.6.8. Give the site a `python` of 3.10 or newer"),
        ({"dir": "/proc/project"}, "/proc/project cannot be written to"),
        ({"dir": "$NOWHERE/project"}, "that variable is not set there"),
        ({"dir": "/mnt/project"}, "(No space left on device). Free some space there"),
        ({"dir": "/srv/project"}, "The nodes cannot see /srv/project"),
        ({"prepare": "echo no such package >&2; false; true"}, "no such package\n`prepare` failed with exit status 1"),
    ],
)
def test_a_site_that_will_not_do_gets_one_error_and_no_job(laptop, keys, said):
    laptop.boot(before=["mount -t tmpfs -o size=100k none /mnt", "mount -t tmpfs none /srv"])
    as_old = "import sys; sys.version_info, sys.version = (3, 6, 8), '3.6.8 (default)'"
    laptop.home.tool("old-python", f'#!/bin/sh\nexec python3 -c "{as_old}; $2"\n')
    laptop.home.tool(
        "sbatch", '#!/bin/bash\n[[ $* == *--test-only* ]] || OUTLAST_ATTEMPT=0 mark sbatch\nexec /usr/bin/sbatch "$@"\n'
    )
    laptop.define(**keys)
    laptop.recipe(WAITS)
    assert laptop.run("--on", "hpc", code=2).stderr.count(said) == 1
    assert not laptop.home.marks("sbatch") and "There is no run" in laptop.outlast("status", code=2).stderr
    until(lambda: not laptop.cluster.queue(), "an empty queue", every=0.2)
