"""The commands `run --now`, `hold`, `release` and `prioritize`."""

from harness import kill
from subjects.slurm import sweep
from testbed import until

from outlast.store.history import History


def test_a_live_run_is_edited_mended_and_held(project):
    project.recipe(sweep(3, "[ $i != 2 ]; await go"))
    project.run("-j", 2, "--detach")
    until(lambda: project.status()["counts"]["failed"], "the bug to show", every=0.3)
    project.recipe(sweep(5, "await go"))
    assert "--now" in project.run("--detach", code=2).stderr
    said = project.run("--now", "--detach", "-j", 4).stderr
    assert "2 tasks added" in said and "1 task that had failed" in said and "new script" in said and "now 4" in said
    project.await_marks("start", 5)
    assert project.json("hold", code=0)["held"] is True
    kill(project.coordinator())
    project.touch("go")
    project.await_marks("done", 4)
    assert "It is held" in project.outlast("why", "i=5", code=None).stdout
    assert "Released 3 tasks" in project.outlast("release").stdout
    project.outlast("wait")
    assert project.counts("start") == {f"t[i={i}]": 1 + (i <= 3) for i in range(1, 6)}
    assert "not running" in project.outlast("hold", code=2).stderr


def test_an_edit_never_mixes_shards_and_the_merge_follows_it(project):
    project.write("in.txt", "a\nb\nc\nd\n")
    recipe = """
        stages:
          s:
            shards: {input: in.txt, count: %d, merge: out.txt}
            run: %s < "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"
          slow: {run: await go}
    """
    project.recipe(recipe % (2, "cat"))
    project.run("-j", 3, "--detach")
    until((project.path / "out.txt").exists, "the merge")
    project.recipe(recipe % (4, "tr a-z A-Z"))
    assert "must not be mixed" in project.run("--now", "--stale", "keep", code=2).stderr
    project.run("--now", "--detach")
    project.touch("go")
    project.outlast("wait")
    assert project.read("out.txt") == "A\nB\nC\nD\n"


def test_a_late_stage_is_listed_again_when_what_it_needs_has_grown(project):
    recipe = """
        stages:
          make: {matrix: {n: %s}, run: touch $n.part}
          use: {needs: [make], matrix: {f: {glob: "*.part"}}, run: mark use; await go}
    """
    project.recipe(recipe % "[1]")
    project.run("-j", 3, "--detach")
    project.await_marks("use")
    project.recipe(recipe % "[1, 2]")
    project.run("--now", "--detach")
    project.await_marks("use", 2)
    project.touch("go")
    project.outlast("wait")
    assert project.causes()["use[f=1.part]"] == [None, None] and project.counts("use")["use[f=2.part]"] == 1


def test_an_edited_row_reaches_tasks_that_wait_at_an_agent(project):
    def table(value):
        project.write("t.csv", "k,v\n" + "".join(f"{k},{value}\n" for k in range(30)))

    table("old")
    project.recipe("stages: {t: {table: t.csv, key: [k], run: 'mark $v; [ $k != 10 ] || { await go; [ $v = new ]; }'}}")
    project.run("-j", 1, "--detach")
    project.await_marks("old", 11)
    table("new")
    assert "changed, for attempts that have not started" in project.run("--now", "--detach").stderr
    until(lambda: len(History(project.folder).state.assigned) == 1 or "returned" in journal(project), "the recall")
    project.touch("go")
    project.outlast("wait")
    assert (len(project.marks("old")), len(project.marks("new"))) == (11, 30)


def journal(project):
    return "".join(path.read_text() for path in project.path.glob(".outlast/r/journal/*"))


def test_a_running_task_runs_again_only_if_its_inputs_have_really_changed(project):
    for name in "ab":
        project.write(name, "old")
    project.recipe("stages: {t: {matrix: {f: [a, b]}, inputs: [$f], run: 'mark $(cat $f); await go'}}")
    project.run("-j", 2, "--detach")
    project.await_marks("old", 2)
    until(lambda: all(each.started for each in History(project.folder).state.assigned.values()), "word of both")
    project.write("a", "new")
    project.write("b", "old")
    project.run("--now", "--detach")
    project.touch("go")
    project.outlast("wait")
    assert project.counts("new") == {"t[f=a]": 1} and len(project.marks("old")) == 2


def test_dropped_tasks_that_no_longer_fit_do_not_hold_the_run_up(project):
    project.recipe(sweep(3, "await go", resources={"cpus": 2}))
    project.run("-j", 2, "--detach")
    project.await_marks("start")
    project.env["LATE"] = "1"
    project.recipe("stages: {u: {run: 'true', env: {A: $LATE}}}")
    assert "which has no $LATE" in project.run("--now", code=2).stderr
    project.recipe("stages: {u: {run: 'true'}}")
    assert "2 tasks that left the recipe will not run" in project.run("--now", "--detach", "-j", 1).stderr
    project.touch("go")
    project.outlast("wait")
    project.assert_each_done_once(1)


def test_now_with_another_text_starts_no_second_sweep(project):
    project.outlast("run", "--script", "await go", "--detach")
    assert "Add --dir .outlast/script-" in project.outlast("run", "--script", "true", "--now", code=2).stderr
    project.touch("go")
    project.outlast("wait")
