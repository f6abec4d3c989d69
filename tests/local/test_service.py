"""A stage's `service`, with a stand-in for the model server."""

import json

import pytest
from subjects.serving import assert_answered, requests, service, write_chat

ASK = """\
#!/usr/bin/env python
import json, os, sys, urllib.request
body = json.dumps({"messages": [{"content": sys.argv[1]}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OUTLAST_SERVICE_KEY"]}
request = urllib.request.Request(os.environ["OUTLAST_SERVICE_URL"] + "/v1/chat/completions", body, key)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


def write_script(project, run, **keys):
    project.tool("ask", ASK)
    project.recipe(json.dumps({"stages": {"t": {"run": run, "service": service()} | keys}}))


def test_one_server_serves_the_scripts_of_each_combination_and_ends_with_the_run(project):
    shards = {"count": 3, "merge": "$model.txt"}
    write_script(project, 'ask "$model $shard" > "$OUTLAST_OUTPUT"', matrix={"model": ["a", "b"]}, shards=shards)
    project.env["http_proxy"] = "http://127.0.0.1:1"
    project.run("-j", 1)
    assert project.read("b.txt") == "B 0\nB 1\nB 2\n" and len(project.marks("served")) == 2
    project.assert_nothing_left()
    assert project.json("stats")["aggregate"]["sum_model_load_seconds"] > 0
    why = project.outlast("why", "model=a,shard=1").stdout
    assert "Its service's log" in why and "the model is loaded" in why


def test_a_script_that_exits_0_after_its_server_has_died_has_not_succeeded(project):
    write_script(project, "trap 'seq 100' EXIT; ask fault=crash > answer || echo error > answer")
    project.run()
    assert project.read("answer") == "FAULT=CRASH\n" and project.causes() == {"t": ["transient", None]}
    assert "the engine is dead" in project.outlast("why", "t").stdout


@pytest.mark.parametrize("fault", ["crash", "freeze"])
def test_a_server_that_is_lost_is_started_again_and_no_row_or_node_is_blamed(project, fault):
    texts = [f"row {at} sleep=0.02" + f" fault={fault}" * (at == 150) for at in range(300)]
    write_chat(project, texts, {"count": 2}, concurrency=8)
    project.run("-j", 1)
    assert_answered(project, texts)
    assert len(project.marks("served")) == 2 and len(requests(project)) <= 300 + 8
    assert not project.status()["quarantined"]


def test_its_start_does_not_count_towards_a_tasks_time_or_stall(project):
    slow = service() | {"run": f"sleep 4; {service()['run']}"}
    write_script(project, "ask a", service=slow, stall="3s", resources={"time": "3s"})
    project.run()


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"run": "mark served; echo no such model; exit 3"}, "ended with exit 3 before it was ready"),
        ({"run": "mark served; echo no such model; sleep 100 &"}, "must stay in the foreground"),
        ({"run": "mark served; echo no such model; sleep 100", "ready_timeout": "1s"}, "nothing listens on"),
    ],
)
def test_one_that_can_never_start_fails_its_stage_once_with_its_log(project, keys, said):
    write_chat(project, ["a"] * 40, {"count": 40}, stage={"service": keys})
    text = project.run("-j", 1, code=1).text
    assert said in text and "no such model" in text and "39 more tasks would fail" in text
    assert len(project.marks("served")) == 1


def test_one_that_cannot_start_for_one_combination_leaves_the_others_alone(project):
    picky = service() | {"run": f'[ "$model" = good ]; {service()["run"]}'}
    write_script(
        project, "ask a; mark done", service=picky, matrix={"model": ["bad", "worse", "good"]}, shards={"count": 3}
    )
    project.run("-j", 1, code=1)
    assert len(project.marks("done")) == 3 and project.status()["counts"]["failed"] == 2


def test_its_memory_is_the_tasks(project):
    hog = service() | {"run": f"python -c 'import time; b = bytearray(200 << 20); time.sleep(99)' & {service()['run']}"}
    write_script(project, "sleep 60", service=hog, resources={"mem": "150M"})
    project.run(code=1)
    assert project.causes() == {"t": ["oom"]}


def test_it_runs_in_the_stages_wrap_and_its_key_is_on_no_command_line_and_in_no_lasting_file(project):
    spy = 'ask a; echo "$OUTLAST_SERVICE_KEY" > key'
    project.tool("container", '#!/bin/bash\necho "$@" >> command-lines; exec env -i PATH="$PATH" MARKS="$MARKS" "$@"\n')
    write_script(project, spy, wrap=["container"], setup="mark setup")
    project.run()
    key = project.read("key").strip()
    assert len(key) >= 32 and key not in project.read("command-lines") and len(project.marks("setup")) == 2
    holders = [
        path for path in project.path.glob(".outlast/**/*") if path.is_file() and key.encode() in path.read_bytes()
    ]
    assert all(path.stat().st_mode & 0o077 == 0 for path in holders)


def test_an_edit_to_the_server_or_its_command_makes_results_stale(project):
    project.write("serve.sh", service()["run"])
    for command, runs in [("bash serve.sh", 1), ("bash serve.sh", 1), ("bash ./serve.sh", 2)]:
        write_script(project, "mark done", service={"run": command})
        project.run()
        assert len(project.marks("done")) == runs
    project.write("serve.sh", service("--slots 2")["run"])
    assert "serve.sh has changed" in project.run().text and len(project.marks("done")) == 3


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"resources": {"nodes": 2}}, "runs on one node"),
        ({"service": {"ready": "/health"}}, "`run` is missing"),
        ({"service": {"run": "x", "ready": "http://localhost/health"}}, "Write it like /health"),
    ],
)
def test_what_cannot_work_is_refused(project, keys, said):
    write_script(project, "true", **keys)
    assert said in project.run(code=2).stderr
