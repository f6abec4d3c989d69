"""`search`, `best`, `budget` and `total_steps`, with real processes."""

import json
import re
from pathlib import Path

import pytest
from browser import dom_after
from subjects.search import REPORT, THREE_ARE_HOPELESS, needs, rows, search_stage, values, write_search
from testbed import until

from outlast.core.search.questions import _of_the_latest_files
from outlast.store.history import History

KEEP_NEEDS = 'mark after; cp "$OUTLAST_NEEDS" needs'


def best_of(**keys):
    return {"needs": [{"stage": "t", "best": keys}], "run": KEEP_NEEDS}


def test_trials_get_values_of_each_kind_and_the_next_stage_gets_the_best(project):
    space = {"x": {"log": ["1e-5", "1e-2"]}, "n": {"int": [3, 5]}, "word": ["a b", "1e-4"], "fixed": "7"}
    run = 'report 1 $x; echo "$n|$word|$fixed" > "$OUTLAST_TASK_DIR/given"'
    write_search(project, run, 6, best_of(max="loss", top=2), space=space, max="loss")
    said = project.run().text
    found = rows(project, "--max", "loss", "--only", "stage=t")
    for row in found:
        params = row["params"]
        assert 1e-5 <= float(params["x"]) == row["metrics"]["loss"] <= 1e-2 and params["n"] in "345"
        assert Path(row["dir"], "given").read_text() == f"{params['n']}|{params['word']}|7\n"
    assert [(each["id"], each["dir"]) for each in needs(project)] == [(row["id"], row["dir"]) for row in found[:2]]
    assert f"Best: {found[0]['id']} (x={found[0]['params']['x']} " in said
    assert project.outlast("path", found[0]["id"]).stdout == found[0]["dir"] + "\n"
    assert "no folder of its own" in project.outlast("path", "after", code=2).stderr
    assert (
        project.python("import outlast; print(outlast.open().tasks[0].dir)").stdout.strip() == rows(project)[0]["dir"]
    )


def test_more_trials_continue_and_each_combination_has_its_own_best(project):
    after = {
        "matrix": {"m": ["a", "b"]},
        "needs": [{"stage": "t", "same": "m", "best": {"min": "loss"}}],
        "run": 'cp "$OUTLAST_NEEDS" $m',
    }
    for trials in (2, 4):
        write_search(project, trials=trials, after=after, matrix={"m": ["a", "b"]})
        assert project.run().text.count("Best: ") == 2
        project.assert_each_done_once(2 * trials)
        for model in "ab":
            assert [each["id"] for each in needs(project, model)] == [
                rows(project, "--min", "loss", "--only", f"m={model}")[0]["id"]
            ]


@pytest.fixture
def pruned(project):
    write_search(project, THREE_ARE_HOPELESS, 9, best_of(min="loss", top=9), prune="median", max_parallel=3)
    assert "3 pruned" in project.run("-j", 3).text
    return project


def test_a_pruned_trial_fails_nothing_keeps_its_metrics_and_is_not_run_again(pruned, tmp_path):
    stopped = [row for row in rows(pruned) if row["state"] == "pruned"]
    assert [(row["params"]["trial"], row["metrics"]["loss"]) for row in stopped] == [("5", 9), ("6", 9), ("7", 9)]
    assert len(needs(pruned)) == 6 and pruned.status()["counts"]["pruned"] == 3
    assert "At step 1, its loss was 9" in pruned.outlast("why", "trial=6").stdout
    pruned.run()
    assert "nothing to retry" in pruned.outlast("retry").text and len(pruned.marks("start")) == 9
    junit = pruned.outlast("report", "--junit", "-").stdout
    assert junit.count('message="it was pruned"') == 3 and 'errors="0"' in junit and "<error" not in junit
    probe = "document.title = [byId('searches').hidden, trialsOf(data.searches[0]).length, getComputedStyle(document.querySelector('#tasks td:nth-child(3)')).whiteSpace]"
    dom = dom_after(pruned.outlast("report", "--html", "-").stdout, probe, tmp_path)
    assert "<title>false,9,nowrap</title>" in dom and re.search(
        r"Script 1: 9 tasks[^<]*</summary><pre[^>]*>mark start", dom
    )


def test_trials_that_were_pruned_by_another_goal_are_stale(pruned):
    write_search(pruned, THREE_ARE_HOPELESS, 9, prune="median", max="loss")
    assert (
        "3 results are stale, since the metric that it was pruned by has changed"
        in pruned.outlast("plan", "r.yaml").text
    )


def test_a_report_that_came_before_enough_trials_had_succeeded_is_judged_once_they_have(project):
    write_search(project, f"[ $trial != 4 ] || await go\n{THREE_ARE_HOPELESS}", 7, prune="median")
    project.run("-j", 3, "--detach")
    until(lambda: sum(row["metrics"].get("loss") == 9 for row in rows(project)) == 2, "two reports", every=0.3)
    project.touch("go")
    until(lambda: project.status()["counts"]["pruned"] == 2, "two to be pruned", every=0.3)
    project.outlast("wait")


def test_a_trial_that_diverges_is_pruned_and_one_at_its_last_step_is_not(project):
    run = """
        case $trial in 5) report 1 NaN; await never;; 6) report 3 9; await go;; 7) report 1 9; await never;; esac
        [ $trial = 6 ] || { report 1 0.9; report 3 $x; }
    """
    write_search(project, run, 8, prune="median")
    project.run("-j", 3, "--detach")
    until(lambda: project.status()["counts"]["pruned"] == 2, "two to be pruned", every=0.3)
    project.touch("go")
    project.outlast("wait")
    assert [row["state"] for row in rows(project)][5:] == ["pruned", "succeeded", "pruned"]


def test_an_edit_starts_the_search_over_and_a_redo_of_one_trial_keeps_its_values(project):
    write_search(project, trials=3, seed=1)
    project.run()
    project.run("--redo", "trial=1")
    assert [len(set(own)) for own in values(project).values()] == [1, 1, 1] and len(values(project)[1]) == 2
    write_search(project, "report 1 $x # edited", trials=3, seed=2)
    assert "sampled anew" in project.run().text
    assert all(own[-1] != own[0] for own in values(project).values())


def test_only_the_trials_outside_a_narrower_space_are_stale(project):
    write_search(project, trials=8, sampler="sobol")
    project.run()
    write_search(project, trials=8, sampler="sobol", space={"x": {"uniform": [0, 0.5]}})
    assert "4 results are stale, since the `space` has changed" in project.run().text
    assert len(project.marks("start")) == 12 and all(float(row["params"]["x"]) <= 0.5 for row in rows(project))


def test_trials_of_a_file_that_has_been_edited_since_guide_no_later_trial(project):
    project.write("scale.sh", "first=0.1")
    write_search(project, ". ./scale.sh; report 1 $first; case $trial in 1) await edited;; 2) await go;; esac", 3)
    project.run("-j", 1, "--detach")

    def guides():
        return _of_the_latest_files(History(project.folder).state, [0, 1, 2])

    until(lambda: len(values(project)) == 2 and rows(project)[1]["metrics"], "the second trial's report", every=0.3)
    assert guides() == [0, 1, 2]
    project.write("scale.sh", "first=100")
    project.touch("edited")
    until(lambda: guides() == [2], "the earlier trials to be left out", every=0.3)
    project.touch("go")
    project.outlast("wait", code=3)


@pytest.mark.parametrize(
    ("run", "said"),
    [
        ("report 1 $x", 'no task has reported "los". Did you mean "loss"?'),
        ("true", "outlast.record"),
        ("""echo '{"los": "0.3"}' > $OUTLAST_METRICS""", "cannot be ranked"),
    ],
)
def test_a_metric_that_is_never_reported_ends_the_search_early(project, run, said):
    write_search(project, run, 50, best_of(min="los"), min="los")
    text = project.run("-j", 1, code=1).text
    assert "r.yaml:1: t.search: the search has stopped" in text and said in text
    assert len(project.marks("start")) <= 3 and not project.marks("after")


def test_best_works_on_a_plain_sweep_by_the_peak_and_refuses_an_unknown_metric(project):
    sweep = {"matrix": {"i": [1, 2]}, "setup": REPORT, "run": "report 1 5; report 2 $i; report 3 $((5 - i))"}
    for keys, expected in [
        ({}, ("t[i=2]", {"step": 3, "loss": 3})),
        ({"peak": True}, ("t[i=1]", {"step": 2, "loss": 1})),
    ]:
        project.recipe(json.dumps({"stages": {"t": sweep, "after": best_of(min="loss", **keys)}}))
        assert f"Best: {expected[0]}" in project.run().text
        assert [(each["id"], each["metrics"]) for each in needs(project)] == [expected]
    project.recipe(json.dumps({"stages": {"t": sweep, "after": best_of(min="los")}}))
    assert 'cannot be given the best of t, since no task has reported "los"' in project.run(code=1).text
    assert len(project.marks("after")) == 2


def test_what_needs_a_pruned_trial_is_pruned_and_holds_up_nothing_until_the_trial_is_redone(project):
    each = {"matrix": {"trial": {"range": [0, 7]}}, "needs": [{"stage": "t", "same": "trial"}], "run": "mark each"}
    run = THREE_ARE_HOPELESS.replace("await never & wait", "await go & wait $!")
    stages = {
        "t": search_stage(run, 8, prune="median", max_parallel=3),
        "each": each,
        "last": {"needs": ["each"], "run": KEEP_NEEDS},
    }
    project.recipe(json.dumps({"stages": stages}))
    project.run("-j", 3)
    assert len(project.marks("each")) == len(needs(project)) == 5
    assert "which was pruned" in project.outlast("why", "each[trial=6]").stdout
    project.run("--redo", "trial=6", "--detach")
    until(lambda: rows(project)[6]["state"] == "running" and rows(project)[6]["metrics"], "its report", every=0.2)
    assert History(project.folder).state.repeated == {6}
    project.touch("go")
    project.outlast("wait")
    assert len(needs(project)) == 6


def test_a_peak_is_never_paired_with_the_checkpoint_of_another_step(project):
    project.write(
        "train.py",
        """
        import outlast
        for step in range(1, 6):
            outlast.record(step=step, **{f"iou{i}": step for i in range(30)}, loss=abs(step - 2), other=step % 3, saved=f"at-{step}")
    """,
    )
    project.recipe(json.dumps({"stages": {"t": {"run": "python train.py"}, "after": best_of(min="loss", peak=True)}}))
    project.run()
    metrics = needs(project)[0]["metrics"]
    assert (metrics.pop("loss"), metrics.pop("saved"), set(metrics.values())) == (0, "at-2", {2})
    assert rows(project, "--min", "other", "--peak")[0]["metrics"] == {"other": 2}


def test_a_search_of_only_nan_fails_and_a_group_without_a_best_stops_no_other(project):
    write_search(project, "report 1 NaN", 2)
    assert 'no trial has ended with a finite "loss"' in project.run(code=1).text
    after = {
        "matrix": {"m": ["NaN", "1"]},
        "needs": [{"stage": "t", "same": "m", "best": {"min": "loss"}}],
        "run": "mark after",
    }
    write_search(project, "report 1 $m", 2, after, matrix={"m": ["NaN", "1"]})
    assert "after[m=NaN] cannot be given the best" in project.run(code=1).text
    assert list(project.counts("after")) == ["after[m=1]"]


def test_without_a_seed_a_fresh_search_draws_other_values(project):
    write_search(project, trials=2)
    project.run()
    project.run("--fresh")
    assert [len(set(own)) for own in values(project).values()] == [2, 2]


def test_a_budget_exits_3_and_fresh_counts_it_from_the_start(project):
    project.recipe(json.dumps({"budget": {"cpu": "0.3s"}, "stages": {"t": search_stage("sleep 0.3; report 1 $x", 3)}}))
    assert "The `budget` is spent" in project.run("-j", 1, code=3).text
    project.run("-j", 1, code=3)
    project.write("r.yaml", project.read("r.yaml").replace("sleep 0.3", "sleep 0.31"))
    assert "no result is replaced" in project.run("-j", 1, code=3).text
    assert "no result is replaced" in project.run("--redo", "trial=0", code=2).text
    assert len(project.marks("start")) == 1 and rows(project)[0]["metrics"] and rows(project)[0]["stale"]
    project.run("-j", 1, "--fresh", code=3)
    assert len(project.marks("start")) == 2


def test_total_steps_give_a_task_and_its_run_a_time_left(project):
    run = """for step in $(seq 600); do echo "{\\"step\\": $step, \\"total_steps\\": 36000}" >> $OUTLAST_METRICS; sleep 0.1; done"""
    project.recipe(json.dumps({"stages": {"t": {"matrix": {"i": [1, 2]}, "run": run}}}))
    project.run("-j", 1, "--detach")
    whole = until(lambda: project.status()["seconds_left"], "a time left", every=0.3)
    own = until(lambda: project.tasks()["t[i=1]"]["seconds_left"], "the task's", every=0.3)
    assert own > 3000 and whole > 6000  # no step is quicker than its sleep
    assert re.search(r"About \d+h.* left", project.outlast("status", code=3).stdout)
    project.outlast("cancel")


def test_a_call_that_is_stopped_is_pruned_and_can_be_asked_for_again(project):
    project.python("""
        import os, time, outlast

        def train(name):
            outlast.record(loss=3)
            os.system(f"touch began-{name}; await go")
            return 1

        with outlast.Executor(dir="kept") as executor:
            futures = [executor.using(name=name).submit(train, name) for name in "ab"]
            os.system("await began-a; await began-b")
            executor.stop(executor.using(name="c").submit(train, "c"))
            for future in futures:
                executor.stop(future)
            again = executor.using(name="b").submit(abs, -2)
            assert again.result() == 2
        run = outlast.open("kept")
        found = {row["name"]: (row["state"], row.get("loss")) for row in run.results()}
        assert found["a"] == ("pruned", 3) and found["b"][0] == "succeeded" and found["c"][0] == "pruned", found
        assert run.ok
    """)
