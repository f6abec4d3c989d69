"""Recipes around the stand-in server."""

import json
import shlex
import sys
from pathlib import Path

SERVER = Path(__file__).parents[1] / "slot_server.py"


def service(flags=""):
    return {
        "run": f"mark served; exec {shlex.join([sys.executable, str(SERVER)])} --log requests-$$.log {flags}",
        "ready": "/health",
    }


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_chat(project, texts, shards=None, chat=None, stage=None, flags="", **map_keys):
    """Row by row from in.jsonl to out.jsonl."""
    project.write("in.jsonl", as_lines({"id": place, "text": text} for place, text in enumerate(texts)))
    own = {
        "shards": {"input": "in.jsonl", "merge": "out.jsonl"} | (shards or {"count": 1}),
        "service": service(flags),
        "map": {"chat": {"prompt": "{{ text }}", "into": "answer"} | (chat or {})} | map_keys,
    }
    project.recipe(json.dumps({"stages": {"ask": own | (stage or {})}}))


def output(project, name="out.jsonl"):
    return [json.loads(line) for line in project.read(name).splitlines()]


def requests(project):
    """(began, ended, status, prompt) of each."""
    return [json.loads(line) for path in project.path.glob("requests-*.log") for line in path.read_text().splitlines()]


def rejects(project):
    return output(project, ".outlast/r/rejects/ask.jsonl")


def assert_answered(project, texts, but_for=()):
    expected = [{"id": at, "text": text, "answer": text.upper()} for at, text in enumerate(texts) if at not in but_for]
    assert output(project) == expected
