"""outlast is replaced on disk while a run is live."""

import json
import shutil

from harness import ROOT
from subjects.shards import COPY


def test_tasks_go_on_with_the_code_that_their_agent_started_with(project):
    installed = project.path.parent / "installed"
    shutil.copytree(ROOT / "src/outlast", installed / "outlast")
    project.env["PYTHONPATH"] = str(installed)
    project.write("in.jsonl", '{"n": 1}\n{"n": 2}\n')
    project.write("work.py", "from outlast import OutlastError, Pool\n\ndef same(rows):\n    return rows\n")
    shards = {"input": "in.jsonl", "count": 2, "keeps_rows": True}
    stages = {
        # An agent reads its code in the background. To cut a shard it waits until all is read.
        "gate": {"shards": {"input": "in.jsonl", "count": 2}, "run": "mark start; await go"},
        "script": {
            "needs": ["gate"],
            "shards": shards | {"merge": "a.jsonl"},
            "run": COPY,
            "stall": {"after": "1m", "progress": "x"},
        },
        "function": {"needs": ["gate"], "shards": shards | {"merge": "b.jsonl"}, "map": {"call": "work:same"}},
    }
    project.recipe(json.dumps({"stages": stages}))
    project.run("--detach")
    project.await_marks("start")
    programs = [
        "agent/staging/extract.py",
        "agent/staging/verify.py",
        "worker/map/main.py",
        "worker/map/host/main.py",
    ]
    for name in programs:
        with open(installed / "outlast" / name, "a") as file:
            file.write("\ndef main():\n    raise KeyError('of another release')\n")
    project.touch("go")
    project.outlast("wait")
    for name in ("a.jsonl", "b.jsonl"):
        assert list(map(json.loads, project.read(name).splitlines())) == [{"n": 1}, {"n": 2}]
