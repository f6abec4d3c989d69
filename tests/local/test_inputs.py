"""Results follow their inputs: `inputs`, incremental and chained shards, and the finer kinds of `needs`."""

import json
import os

import pytest
from subjects.shards import COPY, sharded

MARKED = f"mark ran; {COPY}"


def rerun(project, *args, code=0):
    """The tasks that this run of the recipe starts."""
    before = len(project.marks("ran"))
    project.said = project.run(*args, code=code).text
    return sorted(task for task, _, _ in project.marks("ran")[before:])


def numbers(first, stop):
    return "".join(f"{number}\n" for number in range(first, stop))


def planned(project, *args):
    stages = project.json("plan", "r.yaml", *args, code=0)["stages"]
    return {stage["name"]: (stage["done"], stage["stale"], stage["left"]) for stage in stages}


def pipeline(project, run='cat "in/$n.txt" > "out-$n"', inputs='["in/$n.txt", lib]'):
    project.recipe(f"""
        stages:
          make: {{matrix: {{n: [1, 2]}}, inputs: {inputs}, outputs: [out-$n], run: 'mark ran; {run}'}}
          check: {{matrix: {{n: [1, 2]}}, needs: [{{stage: make, same: [n]}}], run: mark ran}}
    """)


@pytest.fixture
def made(project):
    for name in ("in/1.txt", "in/2.txt", "lib/deep/a.py"):
        project.write(name, "first")
    pipeline(project)
    assert len(rerun(project)) == 4
    return project


def test_a_changed_input_reruns_its_task_and_those_after_it(made):
    made.write("in/1.txt", "first")
    made.write("lib/__pycache__/a.pyc", "")
    assert rerun(made) == []
    made.write("in/2.txt", "other")
    assert planned(made) == {"make": (1, 1, 0), "check": (1, 1, 0)}
    assert "1 done, 1 stale" in made.outlast("plan", "r.yaml").stdout
    assert rerun(made) == ["check[n=2]", "make[n=2]"] and made.read("out-2") == "other"
    assert planned(made, "--redo", "stage=check") == {"make": (2, 0, 0), "check": (0, 2, 0)}
    made.write("lib/deep/b.py", "")
    assert len(rerun(made)) == 4


def test_so_do_a_deleted_output_and_an_edited_script(made):
    os.unlink(made.path / "out-1")
    assert rerun(made) == ["check[n=1]", "make[n=1]"]
    pipeline(made, run='cp "in/$n.txt" "out-$n"')
    assert len(rerun(made)) == 4 and rerun(made) == []


def test_a_missing_input_fails_its_task_by_name(made):
    os.unlink(made.path / "in/1.txt")
    assert rerun(made, code=1) == [] and "its input in/1.txt is missing" in made.said


def test_an_input_that_changes_while_its_task_runs_is_not_credited(project):
    project.write("in.txt", "a")
    project.recipe("stages: {t: {inputs: [in.txt], run: 'mark ran; echo b > in.txt'}}")
    assert [rerun(project, code=code) for code in (3, 0, 0)] == [["t"], ["t"], []]


def test_adding_the_key_keeps_results_that_are_newer_than_their_inputs(project):
    project.write("in/1.txt", "a")
    project.write("in/2.txt", "a")
    pipeline(project, inputs="null")
    rerun(project)
    pipeline(project, inputs='["in/$n.*"]')
    assert rerun(project) == []
    project.write("in/2.txt", "b")
    assert rerun(project) == ["check[n=2]", "make[n=2]"]


def test_incremental_shards_run_only_where_rows_changed(project):
    project.write("in/b.txt", numbers(0, 5))
    sharded(project, MARKED, input="in/*.txt", rows=2, merge="out.txt", incremental=True)
    assert len(rerun(project)) == 3
    project.write("in/a.txt", numbers(10, 13))
    assert planned(project) == {"t": (3, 0, 2)}
    assert len(rerun(project)) == 2 and project.read("out.txt") == numbers(10, 13) + numbers(0, 5)
    project.write("in/b.txt", numbers(0, 5).replace("3", "mended"))
    assert len(rerun(project)) == 1 and "mended" in project.read("out.txt")
    os.unlink(project.path / "in/a.txt")
    assert rerun(project) == [] and project.read("out.txt") == project.read("in/b.txt")
    project.write("in/a.txt", numbers(10, 13))
    assert len(rerun(project)) == 2 and project.read("out.txt").startswith(numbers(10, 13))


def test_a_changed_input_runs_every_shard_and_the_key_is_named(project):
    project.write("in.txt", "a\n")
    sharded(project, input="in.txt", rows=1)
    project.run()
    project.write("in.txt", "b\n")
    assert "`incremental: true`" in project.run().stderr


CHAIN = """
    stages:
      fetch: {run: 'true'}
      up:
        needs: %s
        matrix: {m: [x, y]}
        shards: {input: in/*.txt, rows: 2, incremental: true}
        run: mark ran; sed "s/^/$m/" "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"
      down:
        shards: {from: up, merge: out-$m.txt, keeps_rows: true}
        run: mark ran; tr a-z A-Z < "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"
      sum: {needs: [down], run: mark ran}
"""


@pytest.mark.parametrize("needs", ["[]", "[fetch]"], ids=["early", "late"])
def test_a_chain_follows_its_first_stage_shard_by_shard(project, needs):
    project.write("in/b.txt", "c\nd\ne\n")
    project.recipe(CHAIN % needs)
    assert len(rerun(project)) == 9 and project.read("out-y.txt") == "YC\nYD\nYE\n"
    project.write("in/a.txt", "a\n")
    assert [task.partition("[")[0] for task in rerun(project)] == ["down", "down", "sum", "up", "up"]
    assert project.read("out-x.txt") == "XA\nXC\nXD\nXE\n"
    assert planned(project)["down"] == (6, 0, 0)
    os.unlink(project.path / "in/b.txt")
    assert rerun(project) == ["sum"] and project.read("out-x.txt") == "XA\n"


def test_a_chained_shard_starts_before_the_stage_above_has_ended(project):
    project.recipe("""
        stages:
          up: {shards: {count: 2}, run: '[ $shard = 0 ] || await went; echo $shard > "$OUTLAST_OUTPUT"'}
          down: {shards: {from: up, merge: out.txt}, run: 'touch went; cp "$OUTLAST_INPUT" "$OUTLAST_OUTPUT"'}
    """)
    project.run("-j", 2)
    assert project.read("out.txt") == "0\n1\n"


def test_shards_that_do_not_pair_up_are_refused(project):
    project.write("in.txt", numbers(0, 6))
    project.recipe("""
        stages:
          up: {shards: {input: in.txt, rows: 2}, run: mark ran}
          down: {shards: {count: 2}, needs: [{stage: up, same: [shard]}], run: mark ran}
    """)
    assert "pairs 2 shards with 3 of up" in project.outlast("plan", "r.yaml", code=2).stderr
    assert rerun(project, code=2) == [] and "pairs 2 shards with 3 of up" in project.said


GATHER = """
    stages:
      train: {matrix: {m: [a, b], n: [1, 2]}, allow_failure: %s, run: 'test $m$n = a1 -o -e mended-$m$n'}
      pick: {needs: [{stage: train, partial: %s}], run: 'mark ran; cp "$OUTLAST_NEEDS" needs'}
"""


def test_partial_runs_on_the_successes_and_again_when_there_are_more(project):
    def gathered():
        return [json.loads(line) for line in project.read("needs").splitlines()]

    project.recipe(GATHER % ("false", "true"))
    assert rerun(project, code=1) == ["pick"] and [each["id"] for each in gathered()] == ["train[m=a,n=1]"]
    assert gathered()[0]["node"] == project.marks("ran")[0][1]
    assert rerun(project, code=1) == []
    project.touch("mended-b2")
    assert rerun(project, code=1) == ["pick"] and len(gathered()) == 2


def test_partial_with_same_skips_only_where_nothing_succeeded(project):
    project.recipe((GATHER % ("true", "true, same: [m]")).replace("pick: {", "pick: {matrix: {m: [a, b]}, "))
    assert rerun(project) == ["pick[m=a]"] and project.tasks()["pick[m=b]"]["state"] == "skipped"


def test_a_gather_that_is_skipped_behind_an_allowed_failure_gets_a_warning(project):
    project.recipe(GATHER % ("true", "false"))
    assert rerun(project) == [] and "Skipped pick, since 3 tasks of train failed" in project.said
    assert "`partial: true`" in project.outlast("status").stdout


@pytest.mark.parametrize(
    ("stage", "complaint"),
    [
        ("shards: {from: upp}", 'there is no stage "upp"'),
        ("shards: {from: plain}", "plain has no `shards`"),
        ("shards: {from: t}", "in a cycle"),
        ("shards: {from: up, input: x}", "Remove `input`"),
        ("shards: {count: 2, keeps_rows: true}", "`keeps_rows` needs an `input`"),
        ("needs: [{stage: up, same_host: true}]", "`same_host` needs `same`"),
        ("matrix: {m: [a]}, needs: [{stage: up, same: [m], same_host: true}]", "needs one task to follow"),
        ("inputs: [$nope]", "$nope is not a parameter"),
    ],
)
def test_keys_that_cannot_hold_are_named(project, stage, complaint):
    project.recipe(f"""
        defaults: {{run: 'true'}}
        stages: {{plain: {{}}, up: {{matrix: {{m: [a]}}, shards: {{count: 2}}}}, t: {{{stage}}}}}
    """)
    assert complaint in project.outlast("plan", "r.yaml", code=2).stderr
