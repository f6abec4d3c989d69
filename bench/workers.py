"""Warm workers beside dask, the standard library and a loop written by hand.

In `calls` the program, the coordinator, the agent and two workers share the cores, and every call goes through four.

Of the 2 s that `map` adds to the idle loop, about 0.6 s is starting and stopping outlast's processes, and 0.6 s is
checking every line before the first shard starts. The rest is passing each batch to the function's own process, and
the files of each shard.

With the large column, the function waits 1.6 ms between batches, in which its rows are copied, and 55 ms between
shards. Starting takes 1.1 s, and the merge, which encodes the Parquet again, 1.4 s.
"""

import json
import os
import statistics
import subprocess

import testbed

from bench.embeddings import embeddings
from bench.timing import in_turns, on_cluster

CALLS, ROUND_TRIPS, ROWS = 20_000, 500, 200_000

# The same program for each: `python calls.py PEER MODE`.
PROGRAM = f"""
    import statistics, sys, time

    def increment(x):
        return x + 1

    def executor_for(peer):
        if peer == "dask":
            from distributed import Client
            return Client(n_workers=2, threads_per_worker=1, dashboard_address=None)
        if peer == "stdlib":
            from concurrent.futures import ProcessPoolExecutor
            return ProcessPoolExecutor(2)
        import outlast
        return outlast.Executor(on=peer, dir=".outlast/calls", reuse=True)

    if __name__ == "__main__":
        peer, mode = sys.argv[1:]
        with executor_for(peer) as executor:
            if mode == "one":
                times = []
                for i in range({ROUND_TRIPS}):
                    began = time.perf_counter()
                    assert executor.submit(increment, i).result() == i + 1
                    times.append(time.perf_counter() - began)
                print(statistics.median(times))
            else:
                futures = executor.map(increment, range({CALLS})) if mode == "map" else [executor.submit(increment, i) for i in range({CALLS})]
                results = executor.gather(futures) if peer == "dask" else [each.result() for each in futures]
                assert results == list(range(1, {CALLS} + 1))
"""
TWO_WORKERS = {"two": {"backend": "local", "cpus": 2}, "cluster": {"backend": "slurm", "nodes": 1, "cpus": 2}}


def _prepare_calls(project):
    project.write("calls.py", PROGRAM)
    project.write("config/outlast/sites.yaml", json.dumps({"sites": TWO_WORKERS}))


def calls(project):
    """20,000 tiny Python calls on two workers, start and stop included; then one at a time"""
    _prepare_calls(project)
    peers = {"outlast": "two", "ProcessPoolExecutor": "stdlib", "dask.distributed": "dask"}
    scripts = {name: f"python calls.py {peer} submit" for name, peer in peers.items()}
    in_turns(project, scripts | {"dask.distributed, with its `map`": "python calls.py dask map"}, 3)
    subprocess.run(["bash", "-c", scripts["outlast"]], cwd=project.path, env=project.env, check=True)
    print(f"  outlast left {len(list(project.path.glob('.outlast/**/*')))} files and folders")
    trips = {name: [] for name in peers}
    for _ in range(3):
        for name, peer in peers.items():
            command = ["python", "calls.py", peer, "one"]
            trips[name].append(float(subprocess.check_output(command, cwd=project.path, env=project.env)))
    for name, seconds in trips.items():
        ratio = statistics.median(seconds) / statistics.median(trips["outlast"])
        print(f"  a round trip: {name:<20}{statistics.median(seconds) * 1e3:8.2f} ms {ratio:6.2f} x", flush=True)
    if reason := testbed.why_unavailable():
        print(f"  the cluster is skipped: {reason}")
        return
    with on_cluster() as (_, stale):
        _prepare_calls(stale)
        stale.env["XDG_CONFIG_HOME"] = project.env["XDG_CONFIG_HOME"]
        there = {"outlast on the cluster": "python calls.py cluster submit"}
        in_turns(
            stale,
            {"outlast": f"cd {project.path}; {scripts['outlast']}"} | there,
            3,
            f"rm -rf .outlast {project.path}/.outlast",
        )


MODEL = """
    import hashlib, os, time

    class Model:
        def __init__(self):
            time.sleep(2)
            self.rounds = int(os.environ["ROUNDS"])

        def __call__(self, rows):
            return [row | {"score": hashlib.pbkdf2_hmac("sha256", row["text"].encode(), b"", self.rounds)[0] if self.rounds else len(row["text"])} for row in rows]
"""
BY_HAND = """
    import itertools, json, multiprocessing, shutil
    from model import Model

    def half(number):
        model = Model()
        with open("rows.jsonl") as source, open(f"half-{number}", "w") as out:
            lines = itertools.islice(source, number * ROWS // 2, (number + 1) * ROWS // 2)
            while batch := [json.loads(line) for line in itertools.islice(lines, 32)]:
                out.writelines(json.dumps(row) + "\\n" for row in model(batch))

    if __name__ == "__main__":
        with multiprocessing.Pool(2) as pool:
            pool.map(half, range(2), chunksize=1)
        with open("by-hand.jsonl", "wb") as out:
            for number in range(2):
                shutil.copyfileobj(open(f"half-{number}", "rb"), out)
"""


def map_rows(project):
    """`map` over 200,000 JSON Lines rows in 100 shards, with a 2 s load; then a large column of floats"""
    rows = ({"id": number, "text": os.urandom(40).hex()} for number in range(ROWS))
    project.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    project.write("model.py", MODEL)
    project.write("by_hand.py", BY_HAND.replace("ROWS", str(ROWS)))
    shards = {"input": "rows.jsonl", "count": 100, "merge": "out.jsonl"}
    project.recipe(json.dumps({"stages": {"t": {"shards": shards, "map": {"call": "model:Model"}}}}))
    for rounds in (0, 300):
        print(f"  with {rounds} rounds of hashing for each row")
        project.env["ROUNDS"] = str(rounds)
        in_turns(project, {"two processes, by hand": "python by_hand.py", "outlast": "outlast run r.yaml -j 2"}, 5)
        assert project.read("out.jsonl") == project.read("by-hand.jsonl")
    embeddings(project)
