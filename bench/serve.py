"""`map.chat` against a stand-in server with 64 slots, beside an asyncio window written by hand and DataTrove.

In `serve`, the slots stand empty while the last slow answers come in, which no client can help. Where answers come at
once, the server shares the two cores with the client.
"""

import contextlib
import json
import random
import socket
import subprocess
import sys

from subjects.serving import SERVER, as_lines, requests
from testbed import until

from bench.shards import peaks
from bench.timing import in_turns, timed

SLOTS, WINDOW = 64, 256

BY_HAND = f"""
    import asyncio, json, sys, aiohttp

    async def main():
        rows, answers = enumerate(map(json.loads, open("in.jsonl"))), {{}}
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def ask_in_turn():
                for place, row in rows:
                    request = {{"model": "stand-in", "messages": [{{"role": "user", "content": row["text"]}}]}}
                    async with session.post(sys.argv[1] + "/v1/chat/completions", json=request) as response:
                        answers[place] = row | {{"answer": (await response.json())["choices"][0]["message"]["content"]}}

            await asyncio.gather(*(ask_in_turn() for _ in range({WINDOW})))
        with open("by-hand.jsonl", "w") as out:
            out.writelines(json.dumps(answers[place]) + "\\n" for place in sorted(answers))

    asyncio.run(main())
"""
DATATROVE = f"""
    import sys
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.inference.run_inference import InferenceConfig, InferenceRunner
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    async def ask(document, generate):
        return await generate({{"messages": [{{"role": "user", "content": document.text}}]}})

    config = InferenceConfig("endpoint", "stand-in", endpoint_url=sys.argv[1], max_concurrent_generations={WINDOW})
    writer = JsonlWriter("trove/out", "${{rank}}-${{chunk_index}}.jsonl", compression=None)
    runner = InferenceRunner(ask, config, writer, checkpoints_local_dir="trove/saved")
    LocalPipelineExecutor([JsonlReader(".", glob_pattern="in.jsonl"), runner], logging_dir="trove/logs").run()
"""


@contextlib.contextmanager
def server(project, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen(
        [sys.executable, SERVER, f"--port={port}", f"--slots={SLOTS}", *flags],
        cwd=project.path,
        stdout=subprocess.DEVNULL,
    ) as process:
        try:
            until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0, "the server")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def prepare(project, url, texts, shards, merge="out.jsonl"):
    """Returns each contender's command."""
    project.write("in.jsonl", as_lines({"id": str(place), "text": text} for place, text in enumerate(texts)))
    chat = {"prompt": "{{ text }}", "into": "answer", "url": url}
    stage = {
        "shards": {"input": "in.jsonl", "count": shards, "merge": merge},
        "map": {"chat": chat, "concurrency": WINDOW},
    }
    project.recipe(json.dumps({"stages": {"t": stage}}))
    project.write("by_hand.py", BY_HAND)
    project.write("trove.py", DATATROVE)
    return {
        "an asyncio window": f"python by_hand.py {url}",
        "outlast": "outlast run r.yaml -j 1",
        "DataTrove": f"python trove.py {url}",
    }


def fullness(project):
    chance = random.Random(0)
    texts = [f"row {place} sleep={min(chance.lognormvariate(-1.6, 1), 5):.3f}" for place in range(8000)]
    print(
        f"  8,000 rows in 16 shards, whose answers take from 4 ms to 5 s; {SLOTS} slots, from the first request to the last"
    )
    for name in ("an asyncio window", "outlast", "DataTrove"):
        timed(project, "rm -rf .outlast trove requests-*")
        with server(project, "--log=requests-1.log") as url:
            seconds = timed(project, prepare(project, url, texts, 16)[name])
        began, ended, _, _ = zip(*requests(project), strict=True)
        share = (sum(ended) - sum(began)) / (SLOTS * (max(ended) - min(began)))
        print(f"  {name:<34}{share:8.1%} full, {len(began):,} requests, {seconds:.1f} s in all", flush=True)
    timed(project, "cmp out.jsonl by-hand.jsonl")


def serve(project):
    """a corpus through a stand-in model server"""
    project.env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OPENAI_API_KEY": "dummy"}
    fullness(project)
    with server(project) as url:
        print("  5,000 rows in 16 shards, answered at once")
        in_turns(
            project, prepare(project, url, [f"row {place}" for place in range(5000)], 16), 1, "rm -rf .outlast trove"
        )
        print("  40,000 of them")
        scripts = prepare(project, url, [f"row {place}" for place in range(40_000)], 16)
        del scripts["DataTrove"]  # it would take minutes
        in_turns(project, scripts, 3)
        timed(project, "cmp out.jsonl by-hand.jsonl")
        print("  memory, with one shard whose first row is answered last")
        for count in (10_000, 100_000):
            timed(project, "rm -rf .outlast has-*")
            prepare(
                project,
                url,
                ["await=has-ended", *(f"row {place} " * 20 for place in range(count - 2)), "touch=has-ended"],
                1,
            )
            together, largest = peaks(project, 1)
            print(f"  {count:>9,} rows: {together:.0f} MB together, {largest:.0f} MB the largest", flush=True)
