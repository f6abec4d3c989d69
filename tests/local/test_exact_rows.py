"""What goes into a sharded stage comes out: the same rows, types and numbers."""

import json
import os
import random

import pytest
from arrow_tables import assert_same, random_table
from subjects.exact_rows import read, write

COPY = 'cp -r "$OUTLAST_INPUT" "$OUTLAST_OUTPUT"'


@pytest.fixture(autouse=True)
def _without_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def test_generated_tables_through_real_workers_and_scripts(project):
    tables = {seed: write(project.path / f"{seed}.parquet", random_table(random.Random(seed), 30)) for seed in (1, 2)}
    project.write("steps.py", "def same(rows): return rows")
    stages = {
        name: {"matrix": {"n": [1, 2]}, "shards": {"input": "$n.parquet", "count": 3, "merge": f"{name}$n.parquet"}}
        | how
        for name, how in {"map": {"map": {"call": "steps:same", "batch": 5}}, "cp": {"run": COPY}}.items()
    }
    project.recipe(json.dumps({"stages": stages}))
    project.run()
    for seed, table in tables.items():
        for name in stages:
            assert_same(read(project.path / f"{name}{seed}.parquet"), table)
