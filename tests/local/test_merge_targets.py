"""A merge target is what the run says it is."""

import json

import pytest
from subjects.shards import COPY, sharded
from testbed import until

NUMBER = 'mark ran; echo $shard > "$OUTLAST_OUTPUT"'


def test_a_partial_merge_never_takes_the_place_of_the_whole(project):
    sharded(project, NUMBER, count=3, merge="out.txt")
    project.run()
    project.run("--dir", "trial", "--only", "shard=0")
    (part,) = project.json("merge", "--partial", "--dir", "trial", code=0)["merged"]
    assert project.read(part["target"]) == "0\n" and part["missing"] == [1, 2]
    said = project.outlast("merge", "--partial", "--dir", "trial", "--output", "./out.txt", code=1).stderr
    assert "is for the whole result" in said and project.read("out.txt") == "0\n1\n2\n"


def test_a_merge_by_hand_that_a_run_has_overtaken_writes_nothing(project):
    sharded(project, 'echo $OUTLAST_ATTEMPT > "$OUTLAST_OUTPUT"', count=2, merge="out.txt")
    project.run()
    (project.path / "out.txt").unlink()
    pause = """
        import os, sys
        if "merge" in sys.argv:
            sync = os.fsync
            os.fsync = lambda fd: (os.system("touch drafted; exec await go >&- 2>&-"), sync(fd))
    """
    project.write("hook/sitecustomize.py", pause)
    project.env["PYTHONPATH"] = str(project.path / "hook")
    by_hand = project.start("merge")
    until((project.path / "drafted").exists)
    project.run("--fresh")
    project.touch("go")
    assert "its shards have changed during this merge" in by_hand.communicate()[1] and by_hand.returncode == 1
    assert project.read("out.txt") == "2\n2\n"


def test_a_changed_target_is_noticed_kept_and_merged_again(project):
    shards = {"count": 2, "merge": "out.txt"}
    project.recipe(json.dumps({"stages": {"t": {"shards": shards, "run": NUMBER}}}))
    project.run()
    project.write("out.txt", "0\n1\n")
    assert "changed" not in project.outlast("status").text + project.run().text
    project.write("out.txt", "0\n9\n")
    assert "out.txt has changed since it was merged" in project.status()["problems"][0]
    assert "so it is merged again" in project.outlast("plan", "r.yaml").text
    later = {"needs": "t", "run": "cp out.txt seen"}
    project.recipe(json.dumps({"stages": {"t": {"shards": shards, "run": NUMBER}, "later": later}}))
    assert "out.txt.changed." in project.run().text
    assert [project.read(name) for name in ("out.txt", "seen", "out.txt.changed")] == ["0\n1\n", "0\n1\n", "0\n9\n"]
    assert len(project.marks("ran")) == 2 and project.status()["problems"] == []
    (project.path / "out.txt").unlink()
    assert "has been removed since it was merged" in project.outlast("status").text


def test_a_target_that_is_removed_while_the_run_goes_on_is_there_at_its_end(project):
    stages = {"t": {"shards": {"count": 2, "merge": "out.txt"}, "run": NUMBER}, "other": {"run": "await go"}}
    project.recipe(json.dumps({"stages": stages}))
    project.run("-j", 2, "--detach")
    until(lambda: "merged" in project.outlast("status", code=None).text.replace("not merged", ""))
    (project.path / "out.txt").unlink()
    project.touch("go")
    project.outlast("wait")
    assert project.read("out.txt") == "0\n1\n"


def test_a_later_stage_may_change_the_target_in_place(project):
    stages = {"t": {"shards": {"count": 2, "merge": "out.txt"}, "run": NUMBER}}
    project.recipe(json.dumps({"stages": stages | {"sort": {"needs": "t", "run": "sort -r -o out.txt out.txt"}}}))
    assert "It is kept as sort left it" in project.run().text
    project.run()
    assert project.read("out.txt") == "1\n0\n" and not list(project.path.glob("*.changed"))


def test_that_holds_across_a_cancel_but_not_once_the_run_has_ended(project):
    project.recipe(f"""
        stages:
          t: {{shards: {{count: 2, merge: out.txt}}, run: '{NUMBER}'}}
          sort: {{needs: t, run: sort -r -o out.txt out.txt}}
          last: {{needs: sort, run: mark last; await go; cp out.txt seen}}
    """)
    project.run("--detach")
    project.await_marks("last")
    assert project.status()["problems"] == []
    project.outlast("cancel", code=None)
    project.touch("go")
    project.run()
    assert project.read("seen") == "1\n0\n"
    project.write("out.txt", "other")
    assert "so it is merged again" in project.run().text
    assert project.read("out.txt") == "1\n0\n" and "stale" not in project.run().text


def test_a_target_that_a_later_stage_has_packed_is_no_problem(project):
    stages = {"t": {"shards": {"count": 2, "merge": "out.txt"}, "run": NUMBER}}
    project.recipe(json.dumps({"stages": stages | {"pack": {"needs": "t", "run": "gzip out.txt"}}}))
    assert "has been removed since it was merged. It is kept as pack left it" in project.run().text
    assert project.status()["problems"] == [] and not (project.path / "out.txt").exists()


def test_a_target_that_ends_in_a_slash_is_a_folder(project):
    project.write("in.jsonl", '{"a": 1}\n{"a": 2}\n')
    sharded(project, COPY, input="in.jsonl", count=2, merge="out/")
    project.run()
    assert {path.name: path.read_text() for path in (project.path / "out").iterdir()} == {
        "shard-00000.jsonl": '{"a": 1}\n',
        "shard-00001.jsonl": '{"a": 2}\n',
    }
    project.write("out/shard-00001.jsonl", "")
    project.run()
    assert project.read("out/shard-00001.jsonl") == '{"a": 2}\n'


@pytest.mark.parametrize(
    ("target", "why"), [("s3://b/folder", "is a URL with no ending"), ("out/*.parquet", "is a pattern")]
)
def test_a_target_that_is_no_path_is_refused(project, target, why):
    sharded(project, count=2, merge=target)
    assert f"r.yaml:1: t.shards: `merge` {why}" in project.run(code=2).stderr
    assert why in project.outlast("merge", "--output", target, code=2).stderr


def test_lines_that_may_be_rows_are_not_taken_for_headers(project):
    script = """printf 'ok,1\\nok,%s2\\nbad,3\\n' $shard > "$OUTLAST_OUTPUT" """
    sharded(project, script, count=4, merge="out.csv")
    assert "may be a header or a row" in project.run(code=1).text and not (project.path / "out.csv").exists()
    for header, lines in ((False, 12), (True, 9)):
        sharded(project, script, count=4, merge="out.csv", header=header)
        assert "stale" not in project.run().text and project.read("out.csv").count("\n") == lines
