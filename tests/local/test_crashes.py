"""SIGKILL, torn journals and full disks, on this machine."""

import os
import random
import signal
import subprocess
import time

import pytest
from harness import kill, unavailable
from subjects.slurm import sweep
from testbed import until

from outlast.base.errors import OutlastError
from outlast.base.process import ownership, procs
from outlast.store.history import History
from outlast.store.replay import replay


def victims_in(project, command):
    """The live processes of each kind."""
    found = {"command": [procs.look(command.pid)] if command.poll() is None else []}
    if (project.path / ".outlast/r/run.json").exists():
        pairs = project.agents()
        found["coordinator"] = list(filter(None, [project.coordinator()]))
        found["agent"], found["guardian"] = [agent for agent, _ in pairs], [guardian for _, guardian in pairs]
    return found | {"everything": [process for each in found.values() for process in each]}


def kill_at_a_random_moment(project, command, victim, chance, done_before):
    def is_under_way():
        # Tasks that are given back can change places, and those of a later round then hold every CPU.
        has_run_ahead = any(int(task[4:-1]) > done_before + 10 for task in project.counts("start"))
        return has_run_ahead or len(project.counts("done")) > done_before

    if chance.random() < 0.5:
        until(is_under_way, "work to be under way")
    time.sleep(chance.uniform(0, 0.3))
    victims = until(lambda: victims_in(project, command).get(victim), f"a live {victim}", every=0.01)
    identities = [procs.identity(process.pid) for process in victims]
    for process in victims:
        kill(process)
    until(lambda: not any(map(procs.is_alive, identities)), f"the {victim} to die")


KILLS = 6


@pytest.mark.parametrize("victim", ["command", "coordinator", "agent", "guardian", "everything"])
def test_sigkill_at_random_moments(project, victim):
    chance = random.Random(victim)
    # Each round lets ten more tasks end, so no kill can come after the end of the run.
    script = "(setsid sleep 600 >/dev/null 2>&1 &); await round$(((i - 1) / 10)); sleep 0.1"
    project.recipe(sweep(10 * (KILLS + 1), script, infra_retries=100))
    accepted, commands = {}, []
    for number in range(KILLS):
        project.touch(f"round{number}")
        commands.append(project.start("run", "r.yaml", "-j", 3))
        kill_at_a_random_moment(project, commands[-1], victim, chance, done_before=10 * number)
        if (project.path / ".outlast/r/run.json").exists():
            succeeded = [name for name, task in project.tasks().items() if task["state"] == "succeeded"]
            accepted = {name: project.counts("start")[name] for name in succeeded} | accepted
    project.touch(f"round{KILLS}")
    project.run("-j", 3)
    assert len(project.counts("done")) == 70 and accepted
    assert {name: project.counts("start")[name] for name in accepted} == accepted
    if victim in ("command", "coordinator"):
        assert len(project.marks("start")) == 70
    # Each kill must have left its trace.
    state = History(project.folder).state
    if victim in ("command", "everything"):
        assert [command.wait() for command in commands] == [-signal.SIGKILL] * KILLS
    elif victim == "coordinator":
        assert state.lease > KILLS
    else:
        assert len(state.departed) > KILLS


def test_the_run_finishes_unaided_when_its_coordinator_and_its_agent_are_killed(project):
    project.recipe(sweep(6, "await go"))
    project.run("--detach", "-j", 2)
    project.await_marks("start", 2)
    for process in (project.coordinator(), project.agents()[0][0]):
        kill(process)
    project.await_marks("start", 4)
    project.touch("go")
    project.outlast("wait")
    project.assert_each_done_once(6)
    project.assert_nothing_left()


def test_a_paused_coordinator_that_wakes_stands_down(project):
    project.recipe(sweep(8, "await go")[:-1] + ', "sites": {"local": {"backend": "local", "lost_after": "20s"}}}')
    project.run("--detach", "-j", 2)
    project.await_marks("start", 2)
    paused = project.coordinator()
    ownership.send(paused, signal.SIGSTOP)
    until(lambda: (project.coordinator() or paused).pid != paused.pid, "a takeover")
    project.touch("go")
    ownership.send(paused, signal.SIGCONT)
    project.outlast("wait")
    assert len(project.marks("start")) == 8
    project.assert_nothing_left()


def test_two_runs_at_once_make_one_run(project):
    project.recipe(sweep(20, "sleep 0.05"))
    commands = [project.start("run", "r.yaml") for _ in range(3)]
    assert [command.wait(100) for command in commands] == [0, 0, 0]
    assert len(project.marks("start")) == 20


def test_a_run_that_asks_for_more_is_not_satisfied_by_a_narrower_live_one(project):
    project.recipe(sweep(3, "await go"))
    project.run("--only", "i=1", "--detach")
    assert "another recipe or other flags" in project.run("--detach", code=2).stderr
    wider = project.start("run", "r.yaml")
    assert "This starts when it ends" in wider.stderr.readline()
    project.touch("go")
    assert wider.wait(60) == 0
    project.assert_each_done_once(3)


def test_ctrl_c_stops_the_run_only_for_the_command_that_started_it(project):
    project.recipe(sweep(4, "await never"))
    starter = project.start("run", "r.yaml", "-j", 2)
    project.await_marks("start", 2)
    for watcher in (project.start("run", "r.yaml", "-j", 2), project.start("wait")):
        assert "running" in watcher.stderr.readline()
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(30) == 130
    assert project.status()["state"] == "running"
    starter.send_signal(signal.SIGINT)
    assert starter.wait(30) == 130 and project.status()["state"] == "stopped"
    project.assert_nothing_left()


def test_a_closed_terminal_does_not_stop_the_run(project):
    project.recipe(sweep(4, "await go"))
    command = project.start("run", "r.yaml", start_new_session=True)
    project.await_marks("start")
    ownership.signal_group(command.pid, signal.SIGHUP)
    project.touch("go")
    project.outlast("wait")
    project.assert_each_done_once(4)


def test_the_journal_cut_at_any_byte_still_opens(project):
    project.recipe(sweep(3, "test $i != 2", retries=1))
    project.run(code=1)
    project.assert_nothing_left()
    folder = project.folder
    with open(folder.segment(1), "r+b") as journal:
        whole, successes = journal.read(), []
        for size in range(len(whole), -1, -1):
            journal.truncate(size)
            successes.append(sum(stage.counts[2] for stage in History(folder).state.stages.values()))
        journal.seek(0)
        journal.write(whole[: len(whole) * 3 // 4])
    assert successes == sorted(successes, reverse=True) and (successes[0], successes[-1]) == (2, 0)
    assert project.status()["state"] == "stopped"
    project.run(code=1)
    assert project.status()["counts"]["succeeded"] == 2


def test_damage_before_the_last_line_is_named(project):
    project.recipe(sweep(3))
    project.run()
    path = project.path / ".outlast/r/journal/1.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"plan"', b'"plon"', 1))
    with pytest.raises(OutlastError, match=r"1\.jsonl:2: this line of the journal is damaged"):
        replay(project.folder)
    assert "1.jsonl:2" in project.run(code=2).stderr
    assert len(project.marks("start")) == 3


def test_a_full_disk_stops_the_run_and_it_resumes(project):
    unavailable(None if os.geteuid() == 0 else "mounting a small disk needs root")
    project.recipe(sweep(20, "head -c 200K /dev/zero"))
    script = """
        mkdir disk; mount -t tmpfs -o size=2m none disk
        outlast run r.yaml --dir disk/r > first 2>&1; echo "exit $?" >> first
        outlast status --dir disk/r > status
        mount -o remount,size=50m disk; outlast run r.yaml --dir disk/r
    """
    assert (
        subprocess.run(["unshare", "--mount", "bash", "-c", script], cwd=project.path, env=project.env).returncode == 0
    )
    assert "Free some space" in project.read("first") and project.read("first").endswith("exit 3\n")
    assert "Free some space" in project.read("status") and "Traceback" not in project.read("first")
    assert len(project.counts("done")) == 20
