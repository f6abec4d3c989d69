"""What the tests of map share between layers."""

import json

MODULE = """
import os, time, outlast

class Model:
    def __init__(self):
        os.system("mark load")

    def __call__(self, rows):
        for row in rows:
            i = row["i"]
            BODY
        outlast.record(output_tokens=2 * len(rows))
        return [row | {"by": os.environ.get("model")} for row in rows]
"""


def prepare(project, body="pass", rows=100, shards=4, keys=None, **map_keys):
    project.write("rows.jsonl", "".join(json.dumps({"i": i}) + "\n" for i in range(rows)))
    project.write("model.py", MODULE.replace("BODY", body.replace("\n", "\n            ")))
    stage = {"shards": {"input": "rows.jsonl", "count": shards, "merge": "out.jsonl", "keeps_rows": True}}
    project.recipe(
        json.dumps({"stages": {"t": stage | {"map": {"call": "model:Model", "batch": 8} | map_keys} | (keys or {})}})
    )


def rows_in(project, name):
    return [json.loads(line) for line in project.read(name).splitlines()]


def merged(project):
    return [row["i"] for row in rows_in(project, "out.jsonl")]
