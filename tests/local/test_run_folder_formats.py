"""Run folders as each release wrote them. The samples in `samples/` never change."""

import json
import sys

import pytest
from subjects.run_folder_formats import unpack


def test_a_run_folder_of_format_1_opens_whole_and_resumes(project):
    unpack("1", project)
    status = project.json("status", "--tasks", "--dir", "run")
    assert status["counts"] == {
        "total": 7,
        "waiting": 0,
        "running": 0,
        "succeeded": 5,
        "failed": 1,
        "skipped": 1,
        "unselected": 0,
        "stale": 0,
        "pruned": 0,
    }
    assert [attempt["cause"] for attempt in status["tasks"][1]["attempts"]] == ["error", None]
    assert project.outlast("logs", "x=3", "--dir", "run").stdout == "no luck for 3\n"
    assert project.json("stats", "--dir", "run")["aggregate"]["total_rows_processed"] == 4
    project.outlast("merge", "--dir", "run", "--output", "merged.txt")
    assert project.read("merged.txt") == "0\n1\n"
    project.touch("mended")
    project.outlast("run", "sample.yaml", "--dir", "run")
    tasks = project.json("status", "--tasks", "--dir", "run")["tasks"]
    assert [len(task["attempts"]) for task in tasks] == [1, 2, 3, 1, 1, 1, 1]


def test_a_map_of_format_1_keeps_its_rows_and_its_rejects(project):
    unpack("1-workers", project)
    assert "1 row failed" in project.outlast("status", "--dir", "run").text
    project.outlast("merge", "--dir", "run", "--output", "merged.jsonl")
    assert [json.loads(line)["n"] for line in project.read("merged.jsonl").splitlines()] == [1, 2, 4, 5, 10]
    assert "ZeroDivisionError" in project.read("run/rejects/invert.jsonl")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="to another Python, the sample's function is other code")
def test_named_calls_of_format_1_give_their_results_and_only_the_failed_one_is_made_again(project):
    unpack("1-workers", project)
    (project.path / "calls/requests").mkdir()
    project.touch("mended")
    assert project.python(project.read("calls.py")).stdout == "[1, 80000, 9]\n"
    assert project.read("made.txt") == "3\n"


@pytest.mark.parametrize("sample", ["1-sources", "2", "3"])
def test_a_stored_success_is_stale_only_if_what_it_recorded_has_changed(project, sample):
    """Format 1 did not follow imports, so there an edit of the module goes unseen."""

    def ran():
        before = project.counts("ran")
        project.run("--dir", "run")
        return sorted(project.counts("ran") - before)

    unpack(sample, project)
    project.env["SIZE"] = "small"
    assert ran() == []
    project.write("model.py", "WIDTH = 200")
    assert ran() == ([] if sample == "1-sources" else ["train[n=1]", "train[n=2]"])
    project.write("train.py", "print('mended')")
    assert ran() == ["train[n=1]", "train[n=2]"]
    project.write("data/2.txt", "other rows")
    assert ran() == ["count[n=2]"] and ran() == []


def test_a_batch_script_of_format_1_keeps_its_ids_and_follows_its_variables(project):
    unpack("1-sources", project)
    (project.path / "job/requests").mkdir(exist_ok=True)
    for size, count in (("small", 0), ("large", 1)):
        project.env["SIZE"] = size
        project.outlast("run", "job.sbatch", "--dir", "job")
        assert len(project.marks("ran")) == count
    assert [task["params"] for task in project.json("status", "--tasks", "--dir", "job")["tasks"]] == [
        {"export": "ALL,LR=1"}
    ]


@pytest.mark.parametrize("sample", ["2", "3"])
def test_a_run_folder_with_stale_and_kept_results_opens_whole(project, sample):
    unpack(sample, project)
    rows = project.json("results", "--dir", "run")["results"]
    assert [(row["id"], row.get("kept")) for row in rows if row["state"] == "succeeded"] == [
        ("train[n=1]", None), ("train[n=2]", None), ("count[n=1]", True), ("count[n=2]", None)
    ]  # fmt: skip
    assert "started afresh, since model.py has changed" in project.outlast("why", "train[n=1]", "--dir", "run").stdout
