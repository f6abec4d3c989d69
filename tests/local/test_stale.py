"""Edit something and run again: what it was made from decides whether a result holds."""

import json
import os
import pty
import re
import signal

import pytest
from edits import TRAINER, Reruns, as_if_they_took
from harness import Project
from testbed import until

from outlast.base.process import ownership

SWEEP = """
    stages:
      t:
        matrix: {n: [1, 2]}
        run: mark ran; python train.py > out-$n
"""
TRAIN = "import os\nimport model\nprint(model.WIDTH, os.environ.get('LR'))\n"


@pytest.fixture
def sweep(project):
    project.write("train.py", TRAIN)
    project.write("model.py", "from lib.sizes import WIDTH\n")
    project.write("lib/sizes.py", "WIDTH = 1\n")
    project.recipe(SWEEP)
    return project


@pytest.mark.parametrize(
    ("name", "text", "said", "out"),
    [
        ("train.py", "print('new')", "train.py has changed", "new\n"),
        ("lib/sizes.py", "WIDTH = 20", "lib/sizes.py has changed", "20 None\n"),
        ("r.yaml", SWEEP.replace("python train.py", "echo new"), "the script has changed", "new\n"),
        ("r.yaml", SWEEP + "        env: {LR: 3}", "LR in `env` has changed", "1 3\n"),
        ("r.yaml", SWEEP + "        setup: export LR=4", "`setup` has changed", "1 4\n"),
        ("r.yaml", SWEEP + "        wrap: [env, LR=5]", "`wrap` has changed", "1 5\n"),
        (
            "config/outlast/sites.yaml",
            "sites: {local: {backend: local, setup: export LR=6}}",
            "site's `setup`",
            "1 6\n",
        ),
    ],
    ids=["program", "module", "script", "env", "setup", "wrap", "site"],
)
def test_an_edit_runs_the_tasks_again_and_plan_run_and_why_say_what_changed(sweep, name, text, said, out):
    sweep.run()
    sweep.write(name, text)
    planned = sweep.outlast("plan", "r.yaml")
    assert said in planned.stderr and "0 done, 2 stale, 0 left" in planned.stdout
    assert said in sweep.run().stderr and sweep.read("out-2") == out
    assert said in sweep.outlast("why", "n=1").stdout
    assert Reruns(sweep).run() == []


def test_what_a_result_was_not_made_from_runs_nothing(sweep):
    sweep.env |= {"LR": "1", "UNREAD": "a"}
    sweep.write("other.py", "X = 1")
    sweep.run()
    sweep.write("train.py", "# A comment.\n" + TRAIN.replace("'LR'", '\n    "LR",\n'))
    sweep.write("lib/sizes.py", sweep.read("lib/sizes.py"))
    sweep.write("other.py", "X = 2")
    sweep.write("notes.yaml", "a: 1")
    sweep.recipe(SWEEP + "        retries: 3\n        resources: {mem: 200M, time: 1h}")
    sweep.env |= {"UNREAD": "b", "TMPDIR": "/tmp", "SLURM_CLUSTER_NAME": "x", "PATH": sweep.env["PATH"] + ":/x"}
    assert Reruns(sweep).run() == []
    assert "nothing to retry" in sweep.outlast("retry").stderr


def test_a_project_that_is_moved_keeps_its_results(sweep, tmp_path):
    sweep.recipe(SWEEP.replace("mark ran; ", "") + "        inputs: [lib]")
    sweep.run()
    moved = Project(tmp_path / "moved")
    for name in ("train.py", "model.py", "lib", "r.yaml", ".outlast"):
        (sweep.path / name).rename(moved.path / name)
    moved.run()
    assert moved.causes() == {"t[n=1]": [None], "t[n=2]": [None]}
    moved.close()


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("LR", ["r.yaml"]),
        ("LR", ["--script", "mark ran; echo ${LR:-0} > out"]),
        ("MAX_TOKENS", ["job.sbatch", "--on", "local"]),
        ("TOKENIZER", ["job.sbatch", "--on", "local"]),
        ("DATA_PATH", ["--commands", "jobs.txt"]),
        ("SCRATCH", ["env.yaml"]),
    ],
)
def test_a_variable_counts_wherever_it_is_named_and_its_value_is_not_stored(sweep, name, how):
    sweep.write("job.sbatch", "#!/bin/bash\n#SBATCH -t 1\nmark ran; echo $MAX_TOKENS ${TOKENIZER} >/dev/null")
    sweep.write("jobs.txt", "mark ran; test -n $DATA_PATH")
    sweep.write("env.yaml", "stages: {t: {env: {OUT: $SCRATCH/out}, run: mark ran}}")
    sweep.write("train.py", TRAIN.replace("print", ""))
    sweep.env[name] = "first-value"
    sweep.outlast("run", *how)
    count = len(sweep.marks("ran"))
    sweep.outlast("run", *how)
    assert len(sweep.marks("ran")) == count
    sweep.env[name] = "second-value"
    assert f"${name} has changed" in sweep.outlast("run", *how).stderr and len(sweep.marks("ran")) == 2 * count
    assert not any(b"-value" in path.read_bytes() for path in sweep.path.glob(".outlast/**/*") if path.is_file())


def test_untracked_variables_and_files_do_not_count_even_if_named_afterwards(sweep):
    sweep.env["LR"] = "1"
    recipe = SWEEP.replace("train.py", "train.py notes.yaml") + "        inputs: [data]\n        env: {KEY: %s}\n"
    sweep.recipe(recipe % "old" + "        untracked: [data/*.log]")
    for name in ("notes.yaml", "data/a.log", "data/rows"):
        sweep.write(name, "old")
    sweep.run()
    sweep.recipe(recipe % "new" + "        untracked: [data/*.log, LR, KEY, notes.yaml]")
    sweep.env["LR"] = "2"
    for name in ("notes.yaml", "data/a.log"):
        sweep.write(name, "new")
    assert Reruns(sweep).run() == []
    sweep.write("data/rows", "new")
    assert "the input data has changed" in sweep.run().stderr


def test_files_that_the_tasks_write_do_not_count(project):
    project.write("data/rows", "1")
    project.write("listed.json", "old")
    project.write("save.py", "import sys, time\nfor path in sys.argv[1:]: open(path, 'w').write(str(time.time()))")
    project.recipe("""
        stages:
          t:
            matrix: {n: [1, 2, 3]}
            max_parallel: 1
            inputs: [data]
            outputs: [data/out-$n, listed.json]
            run: mark ran; date > made.yaml; python save.py shared.json listed.json data/out-$n; cat made.yaml
    """)
    project.run()
    assert Reruns(project).run() == []
    project.run("--fresh")
    assert len(project.marks("ran")) == 6 and Reruns(project).run() == []
    project.write("data/out-of-mine", "a true input")
    assert len(Reruns(project).run()) == 3


def test_only_the_tasks_whose_own_settings_or_row_changed_run_again(project):
    project.write("doses.csv", "id,dose\na,1\nb,2\nc,3\n")
    for name in "abc":
        project.write(f"conf/{name}.yaml", "x: 1")
    script = 'mark ran; cat conf/$id.yaml; echo "{\\"made\\": $dose}" > $OUTLAST_METRICS'
    project.recipe(json.dumps({"stages": {"t": {"table": "doses.csv", "key": ["id"], "run": script}}}))
    project.run()
    project.write("doses.csv", "id,dose\na,100\nb,2\nc,3\n")
    project.write("conf/b.yaml", "x: 2")
    assert Reruns(project).run() == ["t[id=a]", "t[id=b]"]
    project.write("doses.csv", "id,dose\na,100\nb,2\nc,300\n")
    project.run("--stale", "keep")
    rows = project.json("results")["results"]
    assert [(row["params"]["dose"], row["metrics"]["made"], row.get("kept")) for row in rows] == [
        ("100", 100, None),
        ("2", 2, None),
        ("3", 3, True),
    ]


@pytest.mark.parametrize("is_a_list", [False, True])
def test_tasks_that_differ_only_in_a_number_each_record_their_own_files(project, is_a_list):
    """An agent reads such scripts once where it can. Here the third has a file that the others lack."""
    project.write("step.sh", ":")
    project.write("conf/3.yaml", "a: 1")
    if is_a_list:
        project.write("jobs", "".join(f"bash step.sh {n} conf/{n}.yaml\n" for n in range(1, 7)))
    else:
        project.recipe("stages: {t: {matrix: {n: {range: [1, 6]}}, run: bash step.sh $n conf/$n.yaml}}")
    command = ["run", *(["--commands", "jobs"] if is_a_list else ["r.yaml"]), "-j", "1"]
    project.outlast(*command)
    project.write("conf/3.yaml", "a: 2")
    project.outlast(*command)
    assert [len(causes) for causes in project.causes().values()] == [1, 1, 2, 1, 1, 1]


def test_tasks_that_share_a_reading_of_their_script_see_an_edit_between_them(project):
    project.write("step.sh", "if [ $1 = 2 ]; then sed -i s/true/:/ step.sh; fi; true\n")
    project.recipe("stages: {t: {matrix: {n: {range: [1, 5]}}, run: bash step.sh $n}}")
    assert project.json("run", "r.yaml", "-j", "1", code=3)["counts"]["stale"] == 2


def test_a_deleted_output_is_made_again_and_an_old_one_is_no_success(project):
    script = "mark ran; [ -e out-$n ] || echo half > out-$n; mkdir -p dir-$n; [ $n$OUTLAST_ATTEMPT != 21 ]"
    stage = {"matrix": {"n": [1, 2]}, "outputs": ["out-$n", "dir-$n"], "retries": 1, "run": script}
    project.recipe(json.dumps({"stages": {"t": stage}}))
    assert "left out-2, dir-2 as it was before" in project.run(code=1).stdout
    assert project.causes() == {"t[n=1]": [None], "t[n=2]": ["error", "bad_output"]}
    project.recipe(json.dumps({"stages": {"t": stage | {"run": "mark ran; touch out-$n dir-$n/file"}}}))
    project.run()
    (project.path / "out-1").unlink()
    reruns = Reruns(project)
    assert reruns.run() == ["t[n=1]"] and "the output out-1 is gone" in reruns.said


@pytest.mark.parametrize("need", ["t", "{stage: t, partial: true}"])
@pytest.mark.parametrize("axis", ["%s", "{lines: samples}"])
def test_a_gather_follows_the_tasks_that_it_read_and_plan_knows_it(project, need, axis):
    def set_samples(*names):
        project.write("samples", "\n".join(names))
        project.recipe(f"""
            stages:
              first: {{run: 'true'}}
              t: {{needs: [first], matrix: {{s: {axis.replace("%s", json.dumps(names))}}}, run: 'true'}}
              gather: {{needs: [{need}], run: wc -l < $OUTLAST_NEEDS > count}}
        """)

    set_samples("a", "b")
    project.run()
    for names in (["a", "b", "c"], ["a"]):
        set_samples(*names)
        planned = {each["name"]: (each["done"], each["stale"]) for each in project.json("plan", "r.yaml")["stages"]}
        assert planned["gather"] == (0, 1) and planned["first"] == (1, 0)
        assert "gather: 1 result is stale, since the results of t have changed" in project.run().stderr
        assert project.read("count") == f"{len(names)}\n"
    project.run()
    assert len(project.causes()["gather"]) == 3


def test_stale_tasks_that_are_not_chosen_keep_their_results_and_are_counted(sweep):
    sweep.run()
    sweep.write("lib/sizes.py", "WIDTH = 20")
    assert Reruns(sweep).run("--only", "n=1") == ["t[n=1]"]
    assert sweep.json("status", code=3)["counts"]["stale"] == 1
    assert "succeeded (stale)" in sweep.outlast("results").stdout
    sweep.outlast("retry")
    assert sweep.read("out-2") == "20 None\n" and sweep.json("status", code=0)["counts"]["stale"] == 0


# Costly reruns


def test_a_costly_rerun_changes_nothing_without_an_answer(sweep):
    sweep.run()
    as_if_they_took(sweep, 301)
    sweep.write("lib/sizes.py", "WIDTH = 20")
    journal = {path: path.read_bytes() for path in sweep.path.glob(".outlast/r/journal/*")}
    for command in (["run", "r.yaml"], ["retry", "--yes"], ["run", "r.yaml", "--now"]):
        said = sweep.outlast(*command, code=2).stderr
        assert all(part in said for part in ("lib/sizes.py", "10m 2s", "--stale rerun", "--stale keep"))
    assert 'stale="keep"' in sweep.python("import outlast; outlast.run('r.yaml')", code=1).stderr
    assert "`run` asks first" in sweep.outlast("plan", "r.yaml").stderr
    assert journal == {path: path.read_bytes() for path in sweep.path.glob(".outlast/r/journal/*")}
    assert Reruns(sweep).run("--only", "n=1") == ["t[n=1]"]  # which is under ten minutes
    sweep.python("import outlast; assert outlast.run('r.yaml', stale='rerun').ok")
    assert sweep.read("out-2") == "20 None\n"


@pytest.mark.parametrize(
    ("stages", "said"),
    [
        ({"t": {"run": "echo $SCALE"}}, "$SCALE"),
        ({"t": {"table": "rows.csv", "key": ["id"], "run": "true"}}, "the row of the table"),
        (
            {"t": {"matrix": {"n": {"lines": "names"}}, "run": "true"}, "all": {"needs": ["t"], "run": "true"}},
            "--stale rerun",
        ),
    ],
    ids=["variable", "table", "needs"],
)
def test_a_costly_rerun_is_asked_about_though_the_recipe_and_its_programs_are_as_they_were(project, stages, said):
    project.recipe(json.dumps({"stages": stages}))

    def set_all(value):
        project.env["SCALE"] = value
        project.write("rows.csv", f"id,dose\na,{value}\n")
        project.write("names", f"a\n{value}\n")

    set_all("1")
    project.run()
    as_if_they_took(project, 3600)
    project.run()
    set_all("2")
    assert said in project.run(code=2).stderr


@pytest.mark.parametrize(("answer", "code", "out"), [("rerun", 0, "20"), ("keep", 0, "1"), ("n", 2, "1")])
def test_a_terminal_is_asked(sweep, answer, code, out):
    sweep.run()
    as_if_they_took(sweep, 3600)
    sweep.write("lib/sizes.py", "WIDTH = 20")
    ours, theirs = pty.openpty()
    os.write(ours, f"what\n{answer}\n".encode())
    process = sweep.start("run", "r.yaml", stdin=theirs)
    assert "repeats 2h of task time" in process.communicate()[1] and process.returncode == code
    assert sweep.read("out-1") == f"{out} None\n"


def test_what_is_kept_stays_marked_and_is_not_asked_about_until_the_next_change(sweep):
    sweep.run()
    as_if_they_took(sweep, 3600)
    sweep.write("lib/sizes.py", "WIDTH = 20")
    assert Reruns(sweep).run("--stale", "keep") == []
    sweep.write("lib/sizes.py", "WIDTH = 20  # a comment")
    assert Reruns(sweep).run() == [] and sweep.status()["counts"]["stale"] == 0
    assert sweep.outlast("results").stdout.count("(stale, kept)") == 2
    assert "kept by --stale keep, though lib/sizes.py has changed" in sweep.outlast("why", "n=1").stdout
    sweep.write("lib/sizes.py", "WIDTH = 300")
    sweep.run(code=2)
    sweep.write("lib/sizes.py", "WIDTH = 1")
    assert Reruns(sweep).run() == [] and "kept" not in sweep.outlast("results").stdout


def test_costly_work_below_a_stage_that_turns_out_to_grow_is_not_repeated_unasked(project):
    project.write("names", "a")
    project.recipe("""
        stages:
          fetch: {matrix: {name: {lines: names}}, run: touch $name.wav}
          each: {needs: [{stage: fetch, same: [name]}], matrix: {name: {lines: names}}, run: 'true'}
          train: {needs: [each], run: mark ran}
    """)
    project.run()
    as_if_they_took(project, 3600)
    project.write("names", "a\nb")
    assert "train: 1 result is stale" in project.run(code=3).text and len(project.marks("ran")) == 1
    project.run(code=2)
    assert Reruns(project).run("--stale", "rerun") == ["train"]


# Saved progress


@pytest.fixture
def halfway(project):
    """A trainer that was cancelled after two of its four steps."""
    project.write("train.py", TRAINER)
    project.write("model.py", "STEP = 1")
    project.write("data", "0")
    project.recipe("stages: {t: {checkpoint: {signal: USR1}, inputs: [data], run: python train.py $OUTLAST_TASK_DIR}}")
    project.run("--detach")
    project.await_marks("halfway")
    project.outlast("cancel")
    return project


@pytest.mark.parametrize(("name", "text", "total"), [("model.py", "STEP = 10", 40), ("data", "100", 404)])
def test_stale_progress_is_set_aside_and_deleted_only_when_its_replacement_has_succeeded(halfway, name, text, total):
    (old,) = halfway.path.glob(".outlast/r/tasks/*")
    halfway.write(name, text)
    assert "the saved progress of 1 task is stale" in halfway.run("--detach").stderr
    halfway.await_marks("halfway", 2)
    assert (old / "state").exists() and str(old) in halfway.outlast("why", "t").stdout
    halfway.touch("go")
    halfway.outlast("wait")
    assert halfway.tasks()["t"]["metrics"] == {"total": total} and not old.exists()


def test_progress_that_is_current_or_kept_is_resumed(halfway):
    halfway.write("model.py", "STEP = 10")
    halfway.touch("go")
    halfway.run("--stale", "keep")
    (row,) = halfway.json("results")["results"]
    assert row["metrics"] == {"total": 22} and row["kept"]
    halfway.run()
    assert halfway.causes() == {"t": ["cancelled", None]} and halfway.json("results")["results"][0]["kept"]


def test_a_result_that_resumed_across_a_live_edit_is_stale_even_if_that_is_undone(project):
    project.write("data", "1")
    script = "cat data >> $OUTLAST_TASK_DIR/seen; cp $OUTLAST_TASK_DIR/seen out; [ $(wc -c < out) = 2 ]"
    project.recipe(
        f"stages: {{t: {{retries: 1, inputs: [data], run: 'mark start; await go$OUTLAST_ATTEMPT; {script}'}}}}"
    )
    project.run("--detach")
    project.await_marks("start")
    project.outlast("hold")
    project.touch("go1")
    until(lambda: project.causes()["t"] == ["error"])
    project.write("data", "2")
    for attempt in (2, 3, 4):
        project.touch(f"go{attempt}")
    project.outlast("release")
    assert "the input data has changed" in project.outlast("wait", code=3).text and project.read("out") == "12"
    project.run()
    assert project.read("out") == "22"


# Edits while a run is live


PAUSED = SWEEP.replace("mark ran; python train.py > out-$n", "python train.py > out-$n; mark ran; await go")


def test_a_live_edit_stops_nothing_and_the_run_says_that_its_results_are_mixed(sweep):
    sweep.recipe(PAUSED)
    running = sweep.start("run", "r.yaml", "-j", 1)
    sweep.await_marks("ran")
    sweep.write("lib/sizes.py", "WIDTH = 20")
    sweep.touch("go")
    said = "".join(running.communicate())
    assert running.returncode == 3 and "t: 1 result is stale, since lib/sizes.py has changed" in said
    assert sweep.status()["counts"]["stale"] == 1 and sweep.causes() == {"t[n=1]": [None], "t[n=2]": [None]}
    assert len({row["code"] for row in sweep.json("results")["results"]}) == 2
    assert Reruns(sweep).run() == ["t[n=1]"] and sweep.read("out-1") == "20 None\n"


def test_a_comment_that_is_added_while_it_is_live_spoils_nothing(sweep):
    sweep.recipe(PAUSED + "        inputs: [model.py]")
    sweep.run("--detach", "-j", 1)
    sweep.await_marks("ran")
    sweep.write("model.py", "from lib.sizes import WIDTH  # of a layer")
    sweep.touch("go")
    sweep.outlast("wait")


@pytest.mark.parametrize("keys", ["inputs: [conf.yaml]", "tags: [named-in-the-script]"])
def test_a_file_that_is_changed_and_changed_back_while_its_task_runs_spoils_the_result(project, keys):
    project.write("conf.yaml", "true")
    read = "cat conf.yaml" if "tags" in keys else "cat conf.y[a]ml"
    project.recipe(f"stages: {{t: {{{keys}, run: 'mark start; await go; {read} > out; mark read; await end'}}}}")
    project.run("--detach")
    project.await_marks("start")
    project.write("conf.yaml", "fake")
    project.touch("go")
    project.await_marks("read")
    project.write("conf.yaml", "true")
    project.touch("end")
    assert "conf.yaml was written while the task ran" in project.outlast("wait", code=3).text
    project.run()
    assert project.read("out") == "true"


def test_frozen_code_that_is_also_an_input_is_recorded_as_it_ran(project):
    project.write("train.py", "print('old')")
    project.recipe("""
        code: [train.py]
        stages:
          t: {matrix: {n: [1, 2]}, inputs: [train.py], run: 'python $OUTLAST_CODE/train.py > out-$n; mark ran; await go'}
    """)
    project.run("--detach", "-j", 1)
    project.await_marks("ran")
    project.write("train.py", "print('new')")
    project.touch("go")
    project.outlast("wait")
    assert project.read("out-2") == "old\n"
    reruns = Reruns(project)
    assert reruns.run() == ["t[n=1]", "t[n=2]"] and "train.py has changed" in reruns.said
    project.write("train.py", "print( 'new' )  # layout")
    assert reruns.run() == [] and project.read("out-2") == "new\n"


def test_now_lets_a_running_task_end_and_then_runs_all_that_is_stale(sweep):
    sweep.recipe(PAUSED.replace("await go", "[ $n = 1 ] || await go"))
    sweep.run("--detach", "-j", 1)
    sweep.await_marks("ran", 2)
    until(lambda: sweep.status()["counts"]["running"] == sweep.status()["counts"]["succeeded"] == 1)
    sweep.write("lib/sizes.py", "WIDTH = 20")
    said = sweep.run("--now", "--detach").stderr
    assert "1 result is stale, since lib/sizes.py" in said and "1 running task is stale" in said
    sweep.touch("go")
    sweep.outlast("wait")
    assert sweep.causes() == {"t[n=1]": [None, None], "t[n=2]": [None, None]} and sweep.read("out-2") == "20 None\n"


def test_now_refuses_a_value_that_the_live_run_could_not_take(sweep):
    sweep.recipe(PAUSED)
    sweep.env["LR"] = "1"
    sweep.run("--detach")
    sweep.await_marks("ran")
    until(lambda: sweep.status()["counts"]["running"])
    sweep.env["LR"] = "2"
    assert "$LR is not as it is here" in sweep.run("--now", code=2).stderr
    del sweep.env["LR"]
    assert "Nothing has changed" in sweep.run("--now", "--detach").stderr
    sweep.touch("go")
    sweep.outlast("wait")


def test_the_same_command_after_a_live_edit_waits_and_then_gives_the_new_results(sweep):
    sweep.recipe(PAUSED)
    sweep.run("--detach")
    sweep.await_marks("ran")
    until(lambda: sweep.status()["counts"]["running"])
    sweep.write("lib/sizes.py", "WIDTH = 20")
    second = sweep.start("run", "r.yaml")
    assert "This starts when it ends" in second.stderr.readline()
    sweep.touch("go")
    assert second.wait() == 0 and sweep.read("out-1") == sweep.read("out-2") == "20 None\n"


def test_cancel_ends_a_run_that_waits_for_the_live_one(sweep):
    sweep.recipe(PAUSED)
    sweep.run("--detach")
    second = sweep.start("run", "r.yaml", "--set", "n=1,2,3")
    assert "This starts when it ends" in second.stderr.readline()
    sweep.outlast("cancel")
    assert "was cancelled while this waited" in second.communicate()[1] and second.returncode == 3
    assert sweep.status()["state"] == "stopped"


def test_now_with_only_exits_with_the_status_of_the_chosen_part(project):
    project.recipe("stages: {t: {matrix: {i: [1, 2]}, run: 'test $i = 1; mark start; await go'}}")
    project.run("--detach", "-j", 2)
    until(lambda: project.status()["counts"]["failed"])
    chosen = project.start("run", "r.yaml", "--now", "--only", "i=1")
    assert chosen.stderr.readline()
    project.touch("go")
    assert chosen.wait() == 0 and project.json("status", code=1)["counts"]["failed"] == 1


@pytest.mark.parametrize("fault", ["ESTALE", "EIO"])
def test_now_gives_a_true_answer_though_the_folder_errs_once_it_has_asked(project, flaky, fault):
    recipe = "stages: {t: {matrix: {i: %s}, run: 'mark start; await go'}}"
    project.recipe(recipe % "[1]")
    project.run("--detach", "-j", 2)
    project.await_marks("start")
    project.recipe(recipe % "[1, 2]")
    ownership.send(coordinator := project.coordinator(), signal.SIGSTOP)
    edit = project.start("run", "r.yaml", "--now", "--detach", "-j", 2)
    until(lambda: any(project.path.glob(".outlast/r/requests/[0-9]*")))
    flaky.fail(fault)
    ownership.send(coordinator, signal.SIGCONT)
    assert "Waiting up to" in edit.stderr.readline()
    flaky.mend()
    assert "1 task added" in edit.communicate()[1] and edit.returncode == 0
    project.touch("go")
    project.outlast("wait")


# Shards


SHARDS = "stages: {t: {shards: {input: in.txt, count: %d, merge: %s}, run: 'mark ran; %s < $OUTLAST_INPUT > $OUTLAST_OUTPUT'}}"


def test_shards_follow_their_input_their_layout_and_the_ending_of_their_merge(project):
    project.write("in.txt", "1\n2\n3\n4\n")
    project.recipe(SHARDS % (4, "out.txt", "cat"))
    project.run()
    project.recipe(SHARDS % (4, "out.jsonl", "cat"))
    assert (
        "the ending of the shards' outputs has changed" in project.run().stderr
        and project.read("out.jsonl") == "1\n2\n3\n4\n"
    )
    project.write("in.txt", "5\n6\n")
    project.recipe(SHARDS % (2, "out.jsonl", "false"))
    assert "must not be mixed" in project.run("--stale", "keep", code=2).stderr
    project.run(code=1)
    assert len(list(project.path.glob(".outlast/r/outputs/t/*"))) == 4 and project.read("out.jsonl") == "1\n2\n3\n4\n"
    project.recipe(SHARDS % (2, "out.jsonl", "cat"))
    project.run()
    assert project.read("out.jsonl") == "5\n6\n"
    assert sorted(path.name for path in project.path.glob(".outlast/r/outputs/t/*")) == [
        "shard-00000.jsonl",
        "shard-00001.jsonl",
    ]


def test_a_new_input_for_costly_shards_is_asked_about(project):
    project.write("in.txt", "1\n2\n")
    project.recipe(SHARDS % (2, "out.txt", "cat"))
    project.run()
    as_if_they_took(project, 3600)
    assert Reruns(project).run() == []
    project.write("in.txt", "3\n4\n5\n")
    assert "--stale rerun" in project.run(code=2).stderr and project.status()["state"] == "succeeded"
    project.run("--stale", "rerun")
    assert project.read("out.txt") == "3\n4\n5\n"


# Variables that are not set


@pytest.mark.parametrize("keys", ["env: {OUT: $SCRATCH/results}", "wrap: [env, 'OUT=${SCRATCH}/results']"])
def test_a_variable_that_is_not_set_is_refused_unless_it_has_a_default(project, keys):
    project.recipe(f"stages: {{t: {{{keys}, run: echo $OUT > out}}}}")
    assert re.search(r"r.yaml:1: t.\w+: \$SCRATCH is not set.*\$\{SCRATCH:-\}", project.run(code=2).stderr)
    for default, out in (("", "/results\n"), ("here", "here/results\n")):
        project.recipe(f"stages: {{t: {{env: {{OUT: '${{SCRATCH:-{default}}}/results'}}, run: echo $OUT > out}}}}")
        project.run()
        assert project.read("out") == out


def test_one_that_only_the_node_could_know_of_fails_its_task_there(project):
    project.recipe("stages: {t: {env: {OUT: $OUTLAST_INPUT/x}, run: mark ran}}")
    assert "$OUTLAST_INPUT, which is not set here" in project.run(code=1).stdout and not project.marks("ran")
