"""`shards.output`: a file for each shard."""

import gzip
import json

import pytest
from testbed import until


def write(project, run='cat "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"; mark ran', more=None, **shards):
    project.write("in.txt", "".join(f"{at}\n" for at in range(6)))
    keys = {"input": "in.txt", "output": "out/part-$shard.txt", "count": 3} | shards
    project.recipe(json.dumps({"stages": {"t": {"shards": keys, "run": run}} | (more or {})}))


def files(project):
    return {path.name: path.read_text() for path in (project.path / "out").glob("*") if path.is_file()}


THREE = {"part-0.txt": "0\n1\n", "part-1.txt": "2\n3\n", "part-2.txt": "4\n5\n"}


def test_each_accepted_shard_appears_at_once_and_what_needs_them_waits_for_all(project):
    run = 'cat "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"; [ $shard != 1 ] || { await go; [ $OUTLAST_ATTEMPT != 1 ]; }'
    write(project, run, {"after": {"run": "cat out/* > all", "needs": ["t"]}}, merge="merged.txt")
    project.run("--detach", "-j", 2)
    until(lambda: len(files(project)) == 2, "the others")
    project.touch("go")
    project.outlast("wait", code=1)
    assert sorted(files(project)) == ["part-0.txt", "part-2.txt"]
    project.run()
    assert files(project) == THREE and project.read("all") == project.read("merged.txt") == project.read("in.txt")


def test_files_of_shards_that_no_longer_exist_are_removed_and_no_others(project):
    write(project, count=6)
    project.run()
    for name in ("part-9.txt", "notes.txt", "part-5.txt"):
        project.write(f"out/{name}", "mine")
    write(project, "mark ran; cat < $OUTLAST_INPUT > $OUTLAST_OUTPUT; await go", count=3)
    project.touch("go")
    said = project.run().text
    found = files(project)
    assert {name: found.pop(name) for name in THREE} == THREE
    assert found == dict.fromkeys(["part-9.txt", "notes.txt", "part-5.txt"], "mine") and "part-9.txt" in said


def test_a_file_that_was_removed_or_edited_is_written_again_and_no_shard_runs_for_that(project):
    write(project)
    project.run()
    (project.path / "out/part-0.txt").unlink()
    project.write("out/part-2.txt", "mine")
    project.run()
    assert files(project) == THREE | {"part-2.txt.changed": "mine"} and len(project.marks("ran")) == 3


def test_an_output_that_is_added_or_renamed_later_needs_no_shard_to_run_again(project):
    write(project, output=None, merge="merged.txt")
    project.run()
    write(project, output="out/$shard.txt.gz", merge="merged.txt")
    project.run()
    assert gzip.decompress((project.path / "out/1.txt.gz").read_bytes()) == b"2\n3\n" and len(project.marks("ran")) == 3


def test_a_file_that_cannot_be_written_fails_the_run_and_the_next_run_writes_it(project):
    write(project)
    project.touch("out")
    assert "could not be written" in project.run(code=1).text
    (project.path / "out").unlink()
    project.run()
    assert files(project) == THREE


def test_with_allowed_failures_no_file_of_an_earlier_input_is_left_and_what_follows_sees_the_new(project):
    after = {"after": {"run": "cat out/part-0.txt > first", "needs": [{"stage": "t", "partial": True}]}}
    write(project, 'grep -v bad "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"', after, count=None, rows=1)
    project.recipe(project.read("r.yaml").replace('"run": "grep', '"allow_failure": true, "run": "grep'))
    project.run()
    project.write("in.txt", "new\nbad\n")
    project.run()
    assert files(project) == {"part-0.txt": "new\n"} and project.read("first") == "new\n"


def test_files_under_a_former_name_are_pointed_out(project):
    write(project)
    project.run()
    write(project, output="out/$shard.txt")
    assert "part-0.txt" in project.run().text and len(files(project)) == 6


def test_a_file_url_is_a_path(project):
    write(project, merge=f"file://{project.path}/in.txt")
    assert "would write over the input" in project.run(code=2).stderr


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"output": "out.txt"}, "Put $shard in it"),
        ({"output": "out/$shard/"}, "must name a file"),
        ({"output": "out/$shard-$model.txt"}, "$model is not a parameter"),
        ({"merge": "all.csv"}, "of different formats"),
        ({"input": "i*.txt", "output": "i$shard.txt"}, "`output` would write over the input"),
    ],
)
def test_an_output_that_cannot_work_is_refused(project, keys, said):
    write(project, **keys)
    assert said in project.run(code=2).stderr
