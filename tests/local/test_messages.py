"""What commands say and how they exit, where a run is not simply a success or a failure."""

import json
import os
import signal

import pytest
from harness import kill
from subjects.shards import COPY, sharded
from testbed import until

from outlast.base.process import ownership, procs

GRID = "stages: {t: {matrix: {lr: [1, 2], wd: [0], seed: [1, 2]}, run: 'mark ran; echo $lr-$seed'}}"


def test_only_can_leave_out(project):
    project.recipe(GRID)
    project.run("--only", "lr!=2", "--only", "seed != 1")
    assert list(project.counts("ran")) == ["t[lr=1,seed=2,wd=0]"]
    assert 'no task has lr="3"' in project.run("--only", "lr!=3", code=2).stderr
    assert "this leaves no task" in project.run("--only", "lr!=1,2", code=2).stderr
    project.run()
    assert project.json("status", "--only", "seed!=1")["counts"]["total"] == 2


def test_parameters_may_be_typed_in_any_order(project):
    project.recipe(GRID)
    project.run()
    assert project.outlast("logs", "lr=2,wd=0,seed=1").stdout == "2-1\n"
    assert project.outlast("logs", "t[seed=2,lr=1]").stdout == "1-2\n"
    assert "--only lr=1 --only seed=2" in project.run("--only", "lr=1,seed=2", code=2).stderr


def test_a_value_that_looks_like_another_key_still_matches(project):
    project.recipe("stages: {t: {matrix: {flag: ['seed=2', x], seed: [1]}, run: mark ran}}")
    project.run("--only", "flag=x,seed=2")
    assert len(project.marks("ran")) == 2


def test_tasks_that_were_never_chosen_are_counted(project):
    project.write("in.txt", "1\n2\n3\n4\n")
    sharded(project, input="in.txt", count=4)
    assert "1 of 1 succeeded, 3 more never chosen" in project.run("--only", "shard=3").text
    assert project.status()["counts"]["unselected"] == project.json("stats")["aggregate"]["unselected_shards"] == 3
    project.run()
    assert project.status()["counts"]["unselected"] == 0


def test_a_chosen_part_that_succeeds_says_why_it_exits_0(project):
    project.recipe("stages: {t: {matrix: {n: [1, 2]}, run: 'test $n = 1'}}")
    project.run(code=1)
    assert "so it exits 0" in project.run("--only", "n=1").text


def test_cancelled_tasks_are_called_so(project):
    project.recipe("stages: {t: {matrix: {n: [1, 2, 3]}, run: 'mark start; await go'}}")
    project.run("-j", 1, "--detach")
    project.await_marks("start")
    project.outlast("cancel", "--only", "n=3")
    until(lambda: "1 cancelled" in project.outlast("status", code=3).stdout)
    assert "was cancelled" in project.outlast("why", "n=3").stdout
    project.outlast("cancel")
    shown = project.outlast("status", "--tasks", code=3).stdout
    assert "3 cancelled" in shown and "waiting" not in shown
    assert [(task["state"], task["cancelled"]) for task in project.tasks().values()] == [("waiting", True)] * 3


def test_a_reader_that_has_gone_changes_no_exit_status(project):
    project.recipe("stages: {t: {run: 'false'}}")
    project.run(code=1)
    project.env.pop("PYTHONUNBUFFERED", None)
    reader, writer = os.pipe()
    os.close(reader)
    for words in (["status"], ["status", "--json"], ["wait"], ["run", "r.yaml"]):
        assert project.start(*words, stdout=writer).wait(60) == 1, words
    os.close(writer)


@pytest.mark.parametrize("words", [["run", "r.yaml"], ["wait"]], ids=" ".join)
def test_a_suspended_command_exits_with_its_own_runs_status(project, words):
    project.recipe("stages: {t: {run: 'mark start; await go; test -e mended'}}")
    if words == ["wait"]:
        project.run("--detach")
    command = project.start(*words)
    project.await_marks("start")
    assert command.stderr.readline()  # so it has seen the run
    ownership.send(procs.look(command.pid), signal.SIGSTOP)
    project.touch("go")
    project.outlast("wait", code=1)
    project.touch("mended")
    project.run()
    ownership.send(procs.look(command.pid), signal.SIGCONT)
    assert command.wait(60) == 1


def test_an_older_run_that_is_live_is_named(project):
    project.write("old.yaml", "stages: {t: {run: await go}}")
    project.outlast("run", "old.yaml", "--detach")
    project.recipe("stages: {t: {run: 'true'}}")
    project.run()
    for word in ("cancel", "wait"):
        assert "add --dir .outlast/old" in project.outlast(word).stderr
    project.touch("go")
    project.outlast("wait", "--dir", ".outlast/old")


def test_a_remembered_set_that_hides_values_gets_a_warning(project):
    project.recipe(GRID)
    assert "earlier --set" not in project.run("--set", "lr=1").text
    assert "An earlier --set keeps lr at 1" in project.run().text
    assert "earlier --set" not in project.run("--set", "lr=").text and len(project.marks("ran")) == 4


def test_an_attempt_that_outlives_an_edit_is_not_credited_to_the_new_script(project):
    project.recipe("stages: {t: {run: 'mark start; await go; echo old'}}")
    project.run("--detach")
    project.await_marks("start")
    kill(project.coordinator())
    project.recipe("stages: {t: {run: echo new}}")
    command = project.start("run", "r.yaml")
    assert command.stderr.readline()
    project.touch("go")
    command.communicate(timeout=100)
    assert command.returncode == 0 and project.outlast("logs", "t").stdout == "new\n"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_stop_on_exit(project, how):
    project.recipe("stages: {t: {run: 'mark start; await go'}}")
    command = project.start("run", "r.yaml", "--stop-on-exit")
    project.await_marks("start")
    command.send_signal(how)
    project.outlast("wait", code=3)
    project.assert_nothing_left()


def test_stop_on_exit_is_only_for_a_run_of_its_own(project):
    project.recipe("stages: {t: {run: await go}}")
    assert "Keep one" in project.run("--stop-on-exit", "--detach", code=2).stderr
    project.run("--detach")
    assert "this one cannot stop it on exit" in project.run("--stop-on-exit", code=2).stderr
    project.touch("go")
    project.outlast("wait")
    project.run("--stop-on-exit", "--redo", "stage=t")


def test_rows_are_counted_while_shards_run(project):
    project.write("in.txt", "x\n" * 100)
    report = """echo '{"rows": 10}' >> "$OUTLAST_METRICS\""""
    sharded(project, f"{report}; await more; {report}; await go; {COPY}", input="in.txt", count=2)
    project.run("-j", 2, "--detach")

    def rows():
        return project.status()["stages"][0]["rows"] or {}

    until(lambda: rows().get("done") == 20)
    project.touch("more")
    live = until(lambda: (found := rows())["done"] == 40 and found)
    assert live["total"] == 100 and live["seconds_left"] == round(60 / live["per_second"])
    assert "40 of 100 rows" in project.outlast("status", code=3).stdout
    project.touch("go")
    project.outlast("wait")
    assert rows()["done"] == 100


def reporting(*entries):
    return "".join(f"echo '{entry}' >> \"$OUTLAST_METRICS\"\n" for entry in entries)


def test_stats_has_mmirages_fields_and_the_rows_of_all_attempts(project):
    first = reporting('{"rows": 90}') + "exit 7"
    counts = '{"rows": "5", "rows_written": 3, "rows_filtered": 1, "rows_dropped_by_error": 1}'
    script = f"if [ $OUTLAST_ATTEMPT = 1 ] || [ $OUTLAST_SHARD = 2 ]; then\n{first}\nfi\n{reporting(counts, counts)}"
    project.recipe(json.dumps({"stages": {"t": {"shards": {"count": 3}, "retries": 1, "run": script}}}))
    project.run(code=1)
    stats = project.json("stats")
    good, _, bad = stats["per_shard"]
    assert (good["status"], good["retry_count"], good["error"], good["slurm_job_id"]) == ("success", 1, None, None)
    assert good["started_at"] <= good["finished_at"] and good["inference_throughput_rows_per_sec"] > 0
    assert (good["rows_processed"], good["rows_all_attempts"]) == (10, 100)
    assert bad["status"] == "failed" and "7" in bad["error"]
    totals = [stats["aggregate"][f"total_rows_{name}"] for name in ("written", "filtered", "dropped_by_error")]
    assert totals == [6, 2, 2]  # of two shards, in each of which the last value wins


@pytest.mark.parametrize("entry", ['{"loss": NaN}', '{"loss": nan}', '{"rows": "many"}'])
def test_a_metric_that_cannot_be_used_gets_a_warning(project, entry):
    project.recipe(json.dumps({"stages": {"t": {"run": reporting(entry)}}}))
    assert "OUTLAST_METRICS" in project.run().text
