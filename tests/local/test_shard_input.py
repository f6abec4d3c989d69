"""Input is read whole and unaltered, or is refused by cause."""

import json
import os

import pytest
from subjects.shards import sharded


def test_a_torn_record_in_an_input_too_large_to_read_first_fails_its_shard(project):
    line = json.dumps({"text": "x" * 100_000}).encode() + b"\n"
    with open(project.path / "in.jsonl", "wb") as file:
        file.writelines([line] * 2700 + [line[:50] + b"\n", line])
    sharded(project, 'wc -l < "$OUTLAST_INPUT" > "$OUTLAST_OUTPUT"', input="in.jsonl", count=100, merge="out.txt")
    assert "in.jsonl:2701: this is not JSON" in project.run("--only", "shard=99", code=1).text
    os.unlink(project.path / "in.jsonl")


def test_a_row_of_empty_values_is_passed_on_and_pointed_out(project):
    project.write("in.csv", "a,2019\n1,2\n,\n\n3,4\n")
    sharded(project, input="in.csv", count=3, merge="out.csv", keeps_rows=True)
    assert "in.csv:3: this row has only empty values" in project.run().text
    assert project.read("out.csv") == "a,2019\n1,2\n,\n3,4\n"


@pytest.mark.parametrize(
    "stages",
    [
        "a: {shards: {count: 4000}, run: x}, b: {shards: {from: a}, matrix: {i: {range: [1, 4000]}}, run: x}",
        "a: {shards: {count: 8000000}, run: x}, b: {shards: {from: a}, run: x}",
        "a: {shards: {input: in.txt, rows: 1}, run: x}, b: {shards: {from: a}, matrix: {i: {range: [1, 4000]}}, run: x}",
    ],
    ids=["matrix", "total", "rows"],
)
def test_too_many_shards_from_another_stage_are_refused_before_they_are_listed(project, stages):
    project.write("in.txt", "".join(f"{number}\n" for number in range(4000)))
    project.recipe(f"stages: {{{stages}}}")
    assert "10,000,000" in project.outlast("plan", "r.yaml", code=2, timeout=50).stderr


def test_directives_for_disbatch_are_not_taken_for_comments(project):
    project.write("tasks", "mark ran\n#DISBATCH BARRIER\nmark ran\n")
    assert "tasks:2: this is a directive for disBatch" in project.outlast("run", "--commands", "tasks", code=2).stderr


def test_an_option_that_takes_one_value_is_not_given_two(project):
    assert (
        "--dir takes one value, but was given a" in project.outlast("results", "--dir", "a", "--dir=b", code=2).stderr
    )
    project.recipe("stages: {t: {run: 'true'}}")
    assert "--on takes one value" in project.run("--on", "local", "--on", "slurm", code=2).stderr
    project.outlast("plan", "r.yaml", "--on", "local", "--on", "local")
