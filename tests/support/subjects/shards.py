"""What the tests of shards share between layers."""

import gzip
import json

from outlast.agent.staging.splits import extract
from outlast.shards.split import ranges as splitting
from outlast.shards.split.finding import Input

COPY = 'cp "$OUTLAST_INPUT" "$OUTLAST_OUTPUT"'


def shards_of(folder, files, count=None, rows=None):
    for name, data in files.items():
        (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    shards = []
    keys = {"count": count} if count else {"rows": rows}
    for split in splitting.split(Input([str(folder / name) for name in files]), keys, 1000).splits:
        extract(split, str(folder / "shard"))
        shards.append((folder / "shard").read_bytes())
    return shards


def sharded(project, run=COPY, **shards):
    project.recipe(json.dumps({"stages": {"t": {"shards": shards, "run": run}}}))
