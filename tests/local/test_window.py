"""`map.concurrency`, `map.timeout` and `outlast.Reject`."""

import json
import random
import textwrap

import pytest
from harness import kill, oldest_python
from subjects.serving import as_lines, output, rejects
from testbed import command_line, until

HEAD = """\
import asyncio, os, threading, time, outlast

def note(row):
    with open("calls", "a") as file:
        print(row["id"], file=file)

class Refusal(Exception):
    def __init__(self, status):
        self.status = status
"""


def write(project, code, rows=40, shards=None, stage=None, **map_keys):
    project.write("in.jsonl", as_lines({"id": at} for at in range(rows)))
    project.write("work.py", HEAD + textwrap.dedent(code))
    keys = {
        "shards": {"input": "in.jsonl", "merge": "out.jsonl"} | (shards or {"count": 1}),
        "map": {"call": "work:work", "batch": 1, "concurrency": 8} | map_keys,
    }
    project.recipe(json.dumps({"stages": {"ask": keys | (stage or {})}}))


def ids(project):
    return [row["id"] for row in output(project)]


def calls(project):
    return list(map(int, project.read("calls").split())) if (project.path / "calls").exists() else []


@pytest.mark.parametrize(("kind", "wait"), [("async def", "await asyncio.sleep"), ("def", "time.sleep")])
def test_the_window_is_full_and_no_wider_and_does_not_wait_at_the_end_of_a_shard(project, kind, wait):
    """Row 0 ends only once the last row has, which is three shards further on."""
    code = f"""
        inside, ended = set(), set()

        {kind} work(rows):
            inside.add(at := rows[0]["id"])
            assert len(inside) <= 8
            while len(inside | ended) < 8 or (at == 0 and 39 not in ended):
                {wait}(0.01)
            ended.add(at), inside.remove(at)
            outlast.record(output_tokens=at)
            return rows
    """
    write(project, code, shards={"count": 4})
    project.run("-j", 1)
    assert ids(project) == list(range(40)) and all(causes == [None] for causes in project.causes().values())
    stats = project.json("stats")
    assert [each["output_tokens"] for each in stats["per_shard"]] == [45, 145, 245, 345]
    assert stats["aggregate"]["sum_inference_runtime_seconds"] <= stats["aggregate"]["wall_clock_runtime_seconds"] + 0.5


def test_a_function_that_reads_its_shards_variables_gets_one_shard_at_a_time(project):
    code = """
        async def work(rows):
            await asyncio.sleep(0.5 if rows[0]["id"] % 10 == 9 else 0)
            return [rows[0] | {"shard": os.environ["OUTLAST_SHARD"]}]
    """
    write(project, code, shards={"count": 4})
    project.run("-j", 1)
    assert [row["shard"] for row in output(project)] == [str(at // 10) for at in range(40)]


def test_a_kill_repeats_only_what_was_in_flight(project):
    code = """
        async def work(rows):
            note(rows[0])
            while rows[0]["id"] in (2, 5) and "go" not in os.listdir():
                await asyncio.sleep(0.05)
            return rows
    """
    write(project, code, rows=200, stage={"retries": 1})
    project.run("--detach")
    until(lambda: (project.status()["stages"][0].get("rows") or {}).get("done") == 198, "the other rows", every=0.3)
    (worker,) = [each for each in project.leftovers() if "worker.map.main" in command_line(each)]
    kill(worker)
    until(lambda: len(calls(project)) > 200, "the next attempt")
    project.touch("go")
    project.outlast("wait")
    assert ids(project) == list(range(200)) and sorted(calls(project)[200:]) == [2, 5]


def test_a_shard_that_passes_its_time_does_not_take_the_next_one_down(project):
    code = """
        async def work(rows):
            await asyncio.sleep(999 if rows[0]["id"] == 0 or (rows[0]["id"] == 39 and not os.path.exists("seen") and not open("seen", "w").close()) else 0.2)
            return rows
    """
    write(project, code, shards={"count": 2}, stage={"resources": {"time": "6s"}})
    project.run("-j", 1, code=1)
    assert project.causes() == {"ask[shard=0]": ["timeout"], "ask[shard=1]": ["preempted", None]}


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize(
    ("fault", "batch"),
    [("raise ValueError('bad')", 4), ("os._exit(9)", 4), ("raise Refusal(500)", 4), ("time.sleep(99)", 1)],
)
def test_a_row_that_fails_by_itself_is_a_reject(project, fault, batch, concurrency):
    code = f"""
        def work(rows):
            if any(row["id"] == 13 for row in rows):
                {fault}
            return rows
    """
    write(project, code, batch=batch, concurrency=concurrency, max_rejects=1, **{"timeout": "1s"} if batch == 1 else {})
    project.run()
    assert ids(project) == [at for at in range(40) if at != 13] and [each["number"] for each in rejects(project)] == [
        14
    ]


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize(("batch", "verb"), [(1, "raise"), (8, "return")])
def test_a_reject_costs_no_search_and_no_second_attempt(project, batch, verb, concurrency):
    code = f"""
        def one(row):
            note(row)
            if row["id"] % 8 in (0, 3):
                {verb} outlast.Reject("too long")
            return row

        def work(rows):
            return [one(row) for row in rows]
    """
    write(project, code, shards={"count": 1, "keeps_rows": True}, batch=batch, concurrency=concurrency, max_rejects=10)
    project.run()
    assert ids(project) == [at for at in range(40) if at % 8 not in (0, 3)] and len(calls(project)) == 40
    assert {each["error"] for each in rejects(project)} == {"too long"} and project.causes() == {"ask[shard=0]": [None]}


@pytest.mark.parametrize("seed", range(3))
def test_a_server_that_fails_by_chance_or_for_a_while_gets_no_row_rejected(project, seed):
    code = f"""
        import random
        chance, began = random.Random({seed}), time.monotonic()

        async def work(rows):
            await asyncio.sleep(chance.random() / 200)
            if chance.random() < 0.2 or 0.3 < time.monotonic() - began < 1.5:
                raise chance.choice([Refusal(500), Refusal(503), Refusal(429), ConnectionResetError()])
            return rows
    """
    keys = random.Random(seed)
    write(
        project,
        code,
        300,
        {"rows": keys.choice([20, 150])},
        batch=keys.choice([1, 1, 3]),
        concurrency=16,
        max_rejects=50,
    )
    project.run("-j", 1)
    assert ids(project) == list(range(300))


def test_a_function_that_fails_for_every_row_fails_its_shard(project):
    write(project, "def work(rows):\n    note(rows[0]); raise KeyError('text')", rows=500, max_rejects=500)
    assert "KeyError: 'text'" in project.run(code=1).text


def test_the_worker_runs_on_the_oldest_python(project):
    write(project, "async def work(rows):\n    return rows", shards={"count": 2})
    project.tool("python", f'#!/bin/sh\nexec {oldest_python()} "$@"\n')
    project.run("-j", 1)
    assert ids(project) == list(range(40))


def test_rows_that_were_saved_are_never_used_for_an_input_that_has_shifted(project):
    code = """
        def work(rows):
            return [outlast.Reject("no") if row["id"] == int(os.environ["BAD"]) and "mended" not in os.listdir() else row for row in rows]
    """
    write(project, code, rows=6, max_rejects=1, stage={"env": {"BAD": 1}})
    stages = json.loads(project.read("r.yaml"))["stages"]
    stages["b"] = stages["ask"] | {"shards": {"from": "ask", "merge": "b.jsonl"}, "env": {"BAD": 3}}
    project.recipe(json.dumps({"stages": stages}))
    project.run()
    project.touch("mended")
    project.outlast("retry", "--rejects", "--stale", "keep")
    assert [row["id"] for row in output(project, "b.jsonl")] == list(range(6))
