"""Recipes run on this machine: what tasks see, limits, and running again."""

import json
import os
import pty
import re
import stat
import subprocess

import pytest
from harness import BIN
from testbed import until

from outlast.client import control
from outlast.store.history import History


def test_values_stay_text_and_keep_their_spelling(project):
    values = ["$(touch pwned)", "it's", 'a "b", c=[d]', "3.10", "no", "007", "line\nbreak", "$HOME", "é\x1b[2J"]
    stage = {
        "matrix": {"v": values},
        "env": {"COPY": "<${v}>"},
        "run": 'printf "%s|%s" "$v" "$COPY" > "$OUTLAST_TASK_DIR/v"',
    }
    project.recipe(json.dumps({"stages": {"t": stage}}))
    project.run()
    tasks = project.tasks().values()
    assert [task["params"]["v"] for task in tasks] == values
    assert [project.read(task["dir"] + "/v") for task in tasks] == [f"{value}|<{value}>" for value in values]
    assert not (project.path / "pwned").exists()


def test_what_a_task_sees(project):
    project.env |= {"SECRET": "hunter2-value", "SLURM_NTASKS": "8", "CUDA_VISIBLE_DEVICES": "4,5,6"}
    project.write("sub/.keep", "")
    project.recipe("""
        defaults: {setup: FROM_SETUP=yes, env: {A: default, B: default}}
        profiles: {big: {cpus: 4, gpus: 2, mem: 1G}}
        stages:
          t:
            profile: big
            workdir: sub
            wrap: [env, WRAPPED=$SECRET]
            env: {B: own, TOKEN: "x${SECRET}", MKL_NUM_THREADS: 9}
            run: export FROM_SETUP; env > ../seen
    """)
    project.run("-j", 4)
    seen = dict(line.split("=", 1) for line in project.read("seen").splitlines() if "=" in line)
    expected = {
        **{
            "OUTLAST_TASK": "t",
            "OUTLAST_ATTEMPT": "1",
            "OUTLAST_CPUS": "4",
            "OUTLAST_GPUS": "2",
            "OUTLAST_MEM_MB": "1024",
        },
        **{
            "CUDA_VISIBLE_DEVICES": "4,5",
            "OMP_NUM_THREADS": "2",
            "MKL_NUM_THREADS": "9",
            "NNODES": "1",
            "NODE_RANK": "0",
        },
        **{"A": "default", "B": "own", "TOKEN": "xhunter2-value", "WRAPPED": "hunter2-value", "FROM_SETUP": "yes"},
        **{"PWD": str(project.path / "sub"), "SLURM_NTASKS": None, "OUTLAST_TASK_DIR": None},
    }
    assert {name: seen.get(name) for name in expected} == expected
    assert not any(b"hunter2" in path.read_bytes() for path in (project.path / ".outlast").rglob("*") if path.is_file())


@pytest.mark.parametrize("keys", ["run: mark start; false | true", "run: mark start; kill -9 $$"])
def test_retries_2_is_exactly_3_attempts(project, keys):
    project.recipe(f"stages:\n  t:\n    retries: 2\n    {keys}")
    project.run(code=1)
    assert [attempt for _, _, attempt in project.marks("start")] == [1, 2, 3]


@pytest.mark.parametrize("keys", ["workdir: nowhere", "wrap: [no-such-program]", "setup: 'if'"])
def test_so_it_is_for_a_task_that_dies_before_its_first_line(project, keys):
    project.recipe(f"stages: {{t: {{retries: 2, run: mark start, {keys}}}}}")
    project.run(code=1)
    assert project.causes() == {"t": ["error"] * 3} and project.marks("start") == []


def test_needs_skips_and_allowed_failures(project):
    project.recipe("""
        stages:
          a: {matrix: {x: [1, 2]}, run: 'test $x = 1; echo "{\\"loss\\": 0.5}" >> "$OUTLAST_METRICS"', allow_failure: true}
          b: {matrix: {x: [1, 2]}, needs: [{stage: a, same: [x]}], run: cp "$OUTLAST_NEEDS" needs$x}
          c: {needs: [b], run: mark done}
    """)
    project.run()
    states = {name: task["state"] for name, task in project.tasks().items()}
    assert states == {
        "a[x=1]": "succeeded",
        "a[x=2]": "failed",
        "b[x=1]": "succeeded",
        "b[x=2]": "skipped",
        "c": "skipped",
    }
    assert json.loads(project.read("needs1")) == {
        "node": project.tasks()["a[x=1]"]["attempts"][-1]["node"],
        "id": "a[x=1]",
        "params": {"x": "1"},
        "dir": None,
        "metrics": {"loss": 0.5},
    }
    assert "It needs a[x=2]" in project.outlast("why", "b[x=2]").stdout


def test_same_does_not_wait_for_the_whole_stage(project):
    project.recipe("""
        stages:
          a: {matrix: {x: [1, 2]}, run: "[ $x = 1 ] || await b1"}
          b: {matrix: {x: [1, 2]}, needs: [{stage: a, same: [x]}], run: touch b$x}
    """)
    project.run("-j", 2, timeout=60)
    assert project.status()["counts"]["succeeded"] == 4


def test_outputs_must_exist(project):
    project.recipe("stages: {t: {matrix: {x: [1, 2]}, outputs: ['out$x'], run: touch out1}}")
    assert "did not write out2" in project.run(code=1).stdout
    assert project.causes() == {"t[x=1]": [None], "t[x=2]": ["bad_output"]}


def test_tasks_never_share_a_gpu_or_exceed_max_parallel(project):
    project.env["CUDA_VISIBLE_DEVICES"] = "0,1,2"
    project.recipe("""
        stages:
          gpu: {matrix: {i: {range: [1, 9]}}, resources: {gpus: 1}, run: "mkdir $CUDA_VISIBLE_DEVICES; sleep 0.05; rmdir $CUDA_VISIBLE_DEVICES"}
          one: {matrix: {i: {range: [1, 9]}}, max_parallel: 1, run: mkdir only; sleep 0.02; rmdir only}
    """)
    project.run("-j", 8)
    assert project.status()["counts"]["succeeded"] == 18


def test_a_large_task_is_not_starved_by_small_ones(project):
    project.recipe("""
        stages:
          first: {run: sleep 0.3}
          small: {matrix: {i: {range: [1, 30]}}, run: "[ -e large ] || sleep 0.$((RANDOM % 3 + 2)); mark done"}
          large: {needs: [first], resources: {cpus: 3}, run: mark done; touch large}
    """)
    project.run("-j", 3)
    assert list(project.counts("done")).index("large") < 25


def test_time_is_enforced_on_the_whole_tree_with_term_then_kill(project):
    project.recipe("""
        stages:
          t:
            resources: {time: 2s}
            run: |
              (setsid sh -c 'trap "" TERM; sleep 600' &)
              (setsid bash -c 'trap "mark term; exit" TERM; sleep 600 & wait' &)
              trap 'exit 0' TERM; sleep 600 & wait
    """)
    project.run(code=1)
    assert project.causes() == {"t": ["timeout"]} and len(project.marks("term")) == 1
    project.assert_nothing_left()


def test_a_daemon_does_not_outlive_its_task_but_a_writer_may_finish(project):
    project.recipe("""
        stages:
          a: {run: "(setsid env -i sleep 600 >/dev/null 2>&1 & echo $! > pid); echo text > >(sleep 0.3; cat > late)"}
          b: {needs: [a], run: "test -s late; while kill -0 $(cat pid); do sleep 0.1; done", resources: {time: 30s}}
    """)
    project.run()
    assert project.read("late") == "text\n"


def test_usage_is_recorded(project):
    project.recipe(
        """stages: {t: {run: "python -c 'import time; b = bytearray(200 << 20)\\nwhile time.process_time() < 0.5: pass'"}}"""
    )
    project.run()
    (attempt,) = project.tasks()["t"]["attempts"]
    assert attempt["wall_seconds"] >= attempt["cpu_seconds"] * 0.9 >= 0.4 and 200 <= attempt["peak_memory_mb"] < 300
    assert re.fullmatch(r"[\d-]+T[\d:.]+[+-]\d\d:\d\d", attempt["ended"])


def test_a_flood_of_binary_and_escape_codes_harms_neither_memory_nor_the_terminal(project):
    script = r"head -c 300M /dev/zero; head -c 9999 /dev/urandom; grep VmHWM /proc/$PPID/status > peak; printf '\033]0;title\a\033[2Jend'; exit 1"
    project.recipe(json.dumps({"stages": {"t": {"run": script}, "u": {"run": r"printf '\033[31mred\x9b\0'"}}}))
    shown = project.run(code=1).text + project.outlast("why", "t").text + project.outlast("logs", "u").stdout
    assert not re.search(r"[\x00-\x08\x1b\x80-\x9f]", shown) and "end" in shown and "red" in shown
    assert int(project.read("peak").split()[1]) < 60_000
    assert max(path.stat().st_size for path in project.path.glob(".outlast/r/agents/*/*.log")) > 300 << 20


def test_running_again(project):
    recipe = """
        stages:
          a: {matrix: {x: [1, 2]}, run: "mark ran; test $x != 2 -o -e mended"}
          b: {matrix: {x: [1, 2]}, needs: [{stage: a, same: [x]}], run: mark ran}
          c: {needs: [b], run: mark ran}
    """
    project.recipe(recipe)
    seen = 0

    def ran(*args, code=0):
        nonlocal seen
        done = project.run(*args, code=code)
        new, seen = project.marks("ran")[seen:], len(project.marks("ran"))
        return sorted(task for task, _, _ in new), done

    assert ran(code=1)[0] == ["a[x=1]", "a[x=2]", "b[x=1]"]
    project.touch("mended")
    assert ran()[0] == ["a[x=2]", "b[x=2]", "c"]
    assert ran()[0] == []
    assert ran("--set", "x=1,2,3")[0] == ["a[x=3]", "b[x=3]", "c"]
    assert ran()[0] == [] and project.status()["counts"]["total"] == 7
    assert ran("--redo", "stage=a", "--redo", "x=1")[0] == ["a[x=1]", "b[x=1]", "c"]
    project.recipe(recipe.replace("run: mark ran}", "run: mark ran; true}", 1))
    tasks, done = ran()
    assert tasks == ["b[x=1]", "b[x=2]", "b[x=3]", "c"] and "b: 3 results are stale, since the script" in done.stderr
    assert ran("--set", "x=")[0] == ["c"] and project.status()["counts"]["total"] == 5


def test_only_brings_along_what_is_needed(project):
    project.recipe("""
        defaults: {run: mark ran}
        stages:
          fetch: {}
          a: {needs: [fetch], matrix: {x: [1, 2], seed: [1, 2]}}
          b: {needs: [{stage: a, same: [x]}], matrix: {x: [1, 2]}, tags: [quick]}
    """)
    project.run("--only", "tag=quick", "--only", "x=2")
    assert sorted(project.counts("ran")) == ["a[seed=1,x=2]", "a[seed=2,x=2]", "b[x=2]", "fetch"]
    assert project.json("status", "--only", "stage=a")["counts"]["total"] == 2
    assert 'Did you mean "seed"' in project.run("--only", "sed=1", code=2).stderr
    assert "no task has x=" in project.outlast("status", "--only", "x=9", code=2).stderr
    project.run()
    assert set(project.counts("ran").values()) == {1} and len(project.counts("ran")) == 7


def test_redo_starts_from_an_empty_task_dir_but_a_retry_does_not(project):
    project.recipe(
        """stages: {t: {retries: 1, run: 'echo x >> "$OUTLAST_TASK_DIR/n"; test $(wc -l < "$OUTLAST_TASK_DIR/n") = 2'}}"""
    )
    project.run()
    project.run("--redo", "stage=t")
    assert project.causes() == {"t": ["error", None, "error", None]}


def test_files_are_read_once_needs_are_met_and_growth_reruns_what_follows(project):
    project.recipe("""
        stages:
          fetch: {run: mkdir -p data; touch data/a.wav}
          each: {needs: [fetch], matrix: {file: {glob: data/*.wav}}, run: mark each}
          sum: {needs: [each], run: mark sum}
    """)
    project.run()
    project.touch("data/b c.wav")
    project.run()
    assert project.counts("each") == {"each[file=data/a.wav]": 1, 'each[file="data/b c.wav"]': 1}
    assert project.counts("sum") == {"sum": 2}


def test_a_late_stage_with_no_tasks_is_an_error(project):
    project.recipe(
        "stages:\n  a: {run: 'true'}\n  b: {needs: a, matrix: {f: {glob: '*.no'}}, run: 'true'}\n  c: {needs: b, "
        "run: mark ran}"
    )
    assert "r.yaml:3: b.matrix.f:" in project.run(code=2).stderr
    assert project.status()["state"] == "failed" and project.marks("ran") == []


def test_retry_asks_first_and_takes_up_the_mended_recipe(project):
    project.recipe("stages: {t: {matrix: {x: [1, 2, 3, 4]}, run: mark ran; test $x = 1}}")
    project.run("--only", "x=1,2,3", code=1)
    assert "--yes" in project.outlast("retry", code=2).stderr
    project.recipe("stages: {t: {matrix: {x: [1, 2, 3, 4]}, run: mark ran}}")
    project.outlast("retry", "--yes", "--only", "x=2")
    assert project.status()["counts"]["failed"] == 1
    project.outlast("retry", "--yes")
    assert project.counts("ran") == {"t[x=1]": 2, "t[x=2]": 2, "t[x=3]": 2}


def test_the_end_of_a_run_wakes_whoever_follows_it(project, monkeypatch):
    project.recipe("stages: {t: {run: await go}}")
    project.run("--detach")
    rests, summaries = [], control.watch(project.folder, print)
    monkeypatch.setattr(control._Pauses, "after", lambda *_: rests.append(1) or 3600)
    assert next(summaries).is_live
    project.touch("go")
    assert [summary.is_live for summary in summaries] == [False] and rests == [1]


def test_run_loads_neither_the_engine_nor_the_shards_for_a_plain_recipe(project):
    """They are a fifth of the time before its first job is submitted."""
    loaded = project.python("import sys, outlast.cli.run; print(*sys.modules)").stdout.split()
    assert "outlast.client.prepare" in loaded and not {"outlast.core.state.run", "outlast.shards.sets"} & set(loaded)


def test_status_loads_nothing_that_replays_a_journal(project):
    loaded = project.python("import sys, outlast.cli.status; print(*sys.modules)").stdout.split()
    assert "outlast.protocol.summary" in loaded and not any(name.startswith("outlast.core") for name in loaded)


def test_cancel_wait_and_logs(project):
    project.recipe("stages: {t: {matrix: {x: [1, 10]}, run: 'echo before; mark start; await go; echo after'}}")
    project.run("--detach", "-j", 2)
    project.await_marks("start", 2)
    until(lambda: project.json("status", code=3)["counts"]["running"] == 2)
    follower = project.start("logs", "x=1", "-f")
    assert follower.stdout.readline() == "before\n"
    project.outlast("cancel", "--only", "x=10")
    project.touch("go")
    assert follower.stdout.read() == "after\n"
    project.outlast("wait", code=3)
    assert project.causes() == {"t[x=1]": [None], "t[x=10]": ["cancelled"]}
    project.run()
    assert project.outlast("logs", "x=10", "--attempt", 1).stdout == "before\n"
    assert "fits t[x=1], t[x=10]" in project.outlast("logs", "t", code=2).stderr


def test_a_command_list_resumes_by_text(project):
    project.write(
        "jobs.txt", b"\xef\xbb\xbf# first\r\nmark one\r\n\r\nmark twice\r\nmark twice\r\ntest -e ok # it's\r\n"
    )
    project.outlast("run", "--commands", "jobs.txt", "--retries", 1, "--mem", "100M", code=1)
    project.touch("ok")
    lines = "test -e ok # it's\nmark new\nmark twice\nmark twice\nmark one\n"
    project.outlast("run", "--commands", "-", "--dir", ".outlast/jobs", stdin=lines)
    assert [len(project.marks(label)) for label in ("one", "twice", "new")] == [1, 2, 1]
    assert sorted(map(len, project.causes().values())) == [1, 1, 1, 1, 3]


def test_nothing_is_writable_by_others_and_reading_needs_no_write_access(project):
    project.recipe("stages: {t: {shards: {count: 2}, task_dir: true, run: echo hi | tee $OUTLAST_OUTPUT}}")
    assert project.start("run", "r.yaml", umask=0).wait() == 0
    project.assert_nothing_left()
    paths = [project.path / ".outlast", *(project.path / ".outlast").rglob("*")]
    assert [path for path in paths if path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)] == []
    before = {path: path.stat().st_mtime_ns for path in paths}
    for command in (
        ["status", "--tasks"],
        ["wait"],
        ["logs", "shard=0"],
        ["why"],
        ["stats"],
        ["nodes"],
        ["report", "--csv", "-"],
    ):
        project.outlast(*command)
    assert before == {path: path.stat().st_mtime_ns for path in paths}


def test_a_terminal_gets_the_live_display(project):
    project.recipe("stages: {t: {matrix: {x: [1, 2, 3]}, run: 'test $x != 1; await go'}}")
    project.env |= {"TERM": "xterm", "COLUMNS": "120"}
    ours, theirs = pty.openpty()
    process, seen = project.start("run", "r.yaml", stderr=theirs), bytearray()
    until(lambda: seen.extend(os.read(ours, 65536)) or ("━".encode() in seen and b"t[x=1], attempt 1" in seen))
    project.touch("go")
    assert "outlast logs 't[x=1]'" in process.stdout.read() and process.wait() == 1


def test_help_has_examples_and_the_shell_completes(project):
    commands = re.findall(r"(?m)^  (\w+)  ", project.outlast("--help").stdout.partition("Start work:")[2])
    assert len(commands) == 26
    from click.testing import CliRunner

    from outlast.cli.group import outlast

    for command in commands:
        assert f"outlast {command}" in CliRunner().invoke(outlast, [command, "--help"]).output.partition("Example")[2]
    env = project.env | {"_OUTLAST_COMPLETE": "bash_complete", "COMP_WORDS": "outlast sta", "COMP_CWORD": "1"}
    assert subprocess.run([BIN / "outlast"], env=env, capture_output=True, text=True).stdout.split() == [
        "plain,status",
        "plain,stats",
    ]


def test_two_recipes_of_one_name_do_not_share_results(project):
    for folder in "xy":
        project.write(f"{folder}/job.yaml", "stages: {t: {matrix: {i: [1, 2]}, run: 'true'}}")
    project.outlast("run", "x/job.yaml")
    assert "is the run of x/job.yaml" in project.outlast("run", "y/job.yaml", code=2).stderr
    assert "within --only" in project.outlast("run", "x/job.yaml", "--redo", "i=1", "--only", "i=2", code=2).stderr


def test_a_redo_holds_for_a_late_stage_for_an_absent_one_and_for_a_merge(project):
    stages = {
        "a": {"run": "true"},
        "b": {"needs": ["a"], "matrix": {"i": {"lines": "ids"}}, "run": "echo $OUTLAST_ATTEMPT > b.out"},
        "c": {"needs": ["b"], "shards": {"count": 1, "merge": "c.out"}, "run": "cp b.out $OUTLAST_OUTPUT"},
    }
    project.recipe(json.dumps({"stages": stages}))
    ids = project.write("ids", "1")
    project.run()
    (project.path / "c.out").unlink()
    project.run("--redo", "stage=b")
    assert project.read("c.out") == "2\n"
    ids.unlink()
    assert f"there is no file {ids}" in project.run("--redo", "stage=b", code=2).stderr
    project.write("ids", "1")
    project.run()
    assert project.read("c.out") == "3\n"
    project.recipe(json.dumps({"stages": {name: stages[name] for name in "ab"}}))
    project.run("--redo", "stage=b")
    project.recipe(json.dumps({"stages": stages}))
    project.run()
    assert project.read("c.out") == "4\n"


def test_redo_keeps_to_only(project):
    project.recipe("stages: {t: {matrix: {x: [1, 2]}, run: 'true'}}")
    project.run()
    project.run("--only", "x=1", "--redo", "stage=t")
    assert project.causes() == {"t[x=1]": [None, None], "t[x=2]": [None]} and project.status()["state"] == "succeeded"


@pytest.mark.parametrize(
    "writer",
    [
        'echo 1 > >(exec > "$OUTLAST_OUTPUT"; cat; sleep 3; echo 2); sleep 0.2',
        '(echo 1; sleep 1; echo 2) &> "$OUTLAST_OUTPUT" & sleep 0.2',
    ],
)
def test_an_output_that_is_still_being_written_is_waited_for(project, writer):
    project.recipe(json.dumps({"stages": {"t": {"shards": {"count": 1, "merge": "out"}, "run": writer}}}))
    project.run()
    assert project.read("out") == "1\n2\n"


def test_an_attempt_records_its_gpus_and_the_revision_of_its_spec(project):
    project.env["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
    recipe = "stages: {t: {matrix: {i: [1, 2]}, resources: {gpus: 2}, run: 'mark $CUDA_VISIBLE_DEVICES; %s'}}"
    project.recipe(recipe % "test $i = 1")
    project.run(code=1)
    project.recipe(recipe % "true")
    project.run("--stale", "keep")
    history = History(project.folder)
    attempts = [(name, each) for task, name in enumerate(history.state.ids) for each in history.attempts(task)]
    assert [(name, each.revision) for name, each in attempts] == [("t[i=1]", 1), ("t[i=2]", 1), ("t[i=2]", 2)]
    for name, attempt in attempts:
        seen = ",".join(attempt.gpus[attempt.agent])
        assert (name, attempt.number) in [(task, number) for task, _, number in project.marks(seen)]
