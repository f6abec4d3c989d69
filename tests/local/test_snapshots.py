"""A snapshot says what the journal says, and one that cannot be trusted costs only time."""

import json
import os
import shutil

from harness import lines_run

from bench.scale import run_with_stand_in
from outlast.protocol import facts
from outlast.store import journal
from outlast.store.history import History
from outlast.store.replay import read_state


def test_a_large_run_leaves_a_snapshot_and_a_reader_makes_a_lost_one_again(project):
    project.env["OUTLAST_VALIDATE"] = ""
    run_with_stand_in(project, facts.NAMED_AT_ONCE + 5000)
    folder, commands = project.folder, ["why i=70000", "logs i=70000", "why", "results --min loss --top 3 --json"]

    def said():
        return [project.outlast(*command.split()).stdout for command in commands]

    assert read_state(folder)[1].bytes_read < journal.WORTH_A_SNAPSHOT
    assert lines_run(lambda: (history := History(folder)).attempts(history.find("i=70000"))) < 100_000
    before = said()
    losses = sorted((task * 7919 + 13) % 1_000_003 / 1e6 for task in range(1, facts.NAMED_AT_ONCE + 5000))
    assert before[1] == "t[i=70000]\n"
    assert [row["metrics"]["loss"] for row in json.loads(before[3])["results"]] == losses[:3]
    os.unlink(folder.snapshot)
    assert said() == before and os.path.exists(folder.snapshot)
    shutil.copytree(folder.path, project.path / "copy")
    project.outlast("run", next(project.path.glob("r*.yaml")), "--dir", "copy")
    assert project.outlast("logs", "i=1", "--dir", "copy").stdout == "1\n"
