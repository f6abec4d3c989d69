"""`map.chat`, against a stand-in for the model server."""

import json
import socket
import subprocess
import sys

import pyarrow.parquet
import pytest
from subjects.serving import SERVER, as_lines, assert_answered, output, rejects, requests, write_chat
from testbed import until


def test_rows_come_back_in_order_with_their_tokens_and_those_cut_off_are_reported(project):
    texts = [f"{{{{ 7 * 7 }}}} é {at} sleep={at % 5 / 100}" + " cut=1" * (at < 3) for at in range(200)]
    write_chat(project, texts, {"count": 4})
    assert "3 answers were cut off" in project.run("-j", 1).text
    assert_answered(project, texts)
    total = project.json("stats")["aggregate"]
    assert [total[f"total_{key}"] for key in ("input_tokens", "output_tokens", "answers_cut_off")] == [600, 400, 3]


def test_the_request_has_the_system_message_typed_params_and_the_only_model(project):
    write_chat(project, ["echo=1"])
    text = project.read("r.yaml").replace(
        '"into"',
        'system: "Be $x {{ t }}", params: {max_tokens: 5, top_p: 1e-1, stop: ["5"], logprobs: false, temperature: $t}, "into"',
    )
    project.recipe(text.replace('"shards"', 'matrix: {t: [0.5]}, "shards"'))
    project.run()
    assert json.loads(output(project)[0]["answer"]) == {
        "model": "stand-in",
        "messages": [{"role": "system", "content": "Be $x 0.5"}, {"role": "user", "content": "echo=1"}],
        **{"max_tokens": 5, "top_p": 0.1, "stop": ["5"], "logprobs": False, "temperature": 0.5},
    }


def test_an_answer_that_meets_the_schema_is_stored_parsed_and_any_other_is_a_reject(project):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    texts = ['say={"n":1}', 'say={"n":"x"}', 'say={"n" cut=1', 'say={"n":4}']
    write_chat(project, texts, {"count": 1, "merge": "out.parquet"}, {"schema": schema}, max_rejects=2)
    project.run()
    assert pyarrow.parquet.read_table(project.path / "out.parquet")["answer"].to_pylist() == [{"n": 1}, {"n": 4}]
    first, second = (each["error"] for each in rejects(project))
    assert "does not meet the `schema`" in first and "was cut off" in second


def test_a_bad_row_costs_only_itself(project):
    bad = {7: "status=400", 30: "status=500", 31: None}
    texts = [bad.get(at, f"row {at}") for at in range(128)]
    write_chat(project, texts, max_rejects=3)
    project.run()
    assert_answered(project, texts, but_for=bad)
    assert [(each["number"], each["row"]["text"]) for each in rejects(project)] == [
        (at + 1, text) for at, text in bad.items()
    ]
    assert len(requests(project)) < 128 + 20


def test_past_max_rejects_the_shard_fails_and_names_the_row(project):
    write_chat(project, ["a", "b", "status=500"])
    assert "row 3 of its shard fails by itself, and `max_rejects` is 0" in project.run(code=1).text


def test_a_run_in_which_the_server_refuses_every_row_is_no_success(project):
    write_chat(project, ["a"] * 200, {"count": 5}, {"params": {"user": "status=400"}}, max_rejects=500, concurrency=4)
    assert "It refuses any prompt" in project.run("-j", 1, code=1).text
    assert project.status()["counts"]["failed"] == 1


def test_a_first_shard_may_have_only_bad_rows(project):
    write_chat(project, texts := ["status=400", "a"], {"rows": 1}, max_rejects=1)
    project.run("-j", 1)
    assert_answered(project, texts, but_for=[0])


def test_time_in_the_servers_queue_is_blamed_on_no_row(project):
    texts = [f"{at} sleep=0.2" for at in range(80)]
    write_chat(project, texts, flags="--slots 4", concurrency=48, timeout="1s", max_rejects=80)
    project.run()
    assert_answered(project, texts)


def test_the_window_narrows_to_what_the_server_takes(project):
    texts = [f"{at} sleep=0.02" for at in range(1000)]
    write_chat(project, texts, flags="--slots 8 --refuse", concurrency=64)
    project.run()
    assert_answered(project, texts)
    assert 0 < sum(status == 429 for _, _, status, _ in requests(project)) < 400


@pytest.mark.parametrize(
    ("chat", "keys", "said"),
    [
        ({"prompt": "{{ txet }}"}, {}, 'Did you mean "text"'),
        ({"system": "{% if %}"}, {}, "line 1 of this template cannot be read"),
        ({"schema": {"type": "thing"}}, {}, "`schema` is not a JSON Schema"),
        ({"params": {"stream": True}}, {}, "sets `stream` itself"),
        ({"url": "localhost:8000"}, {}, "is not a URL"),
        ({"url": "$NOT_SET"}, {}, "$NOT_SET, which is not set"),
        ({"schema": {"$ref": "#/$defs/x"}}, {}, "which it does not define"),
        ({"model": "$modle"}, {}, "$modle is not a parameter"),
        ({}, {"batch": 8}, "Remove `batch`"),
        ({}, {"call": "a:b"}, "exactly one of `call` and `chat`"),
        ({}, {"stage": {"service": None}}, "`chat` needs a server"),
    ],
)
def test_bad_input_is_refused_before_a_server_starts(project, chat, keys, said):
    write_chat(project, ["a"], chat=chat, **keys)
    error = project.run(code=2).stderr
    assert said in error and error.startswith("r.yaml:1: ") and not project.marks("served")


def test_a_server_with_several_models_fails_its_stage_once(project):
    write_chat(project, ["a"] * 9, {"count": 9}, flags="--models one two")
    assert "has one and two. Give `chat` a `model`" in project.run("-j", 1, code=1).text.replace(
        "one, two", "one and two"
    )
    assert project.status()["counts"]["failed"] == 1


@pytest.fixture
def url(project):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, SERVER, f"--port={port}", "--key=right-key"]) as server:
        until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0, "the server")
        yield f"http://127.0.0.1:{port}/v1"
        server.kill()


def test_another_url_gets_the_users_key_and_one_that_it_refuses_is_one_clear_error(project, url):
    write_chat(project, ["a"], chat={"url": url}, stage={"service": None})
    project.env["OPENAI_API_KEY"] = "wrong-key"
    error = project.run(code=2).stderr
    assert "Check the key in $OPENAI_API_KEY" in error and "wrong-key" not in error
    project.env["OPENAI_API_KEY"] = "right-key\r"
    project.run()
    assert_answered(project, ["a"])
    assert not any(b"right-key" in path.read_bytes() for path in project.path.glob(".outlast/**/*") if path.is_file())


def test_a_trial_shows_its_rows_and_leaves_the_real_run_and_its_files_alone(project):
    write_chat(project, [f"row {at}" for at in range(50)], {"count": 5, "output": "parts/$shard.jsonl"})
    recipe = json.loads(project.read("r.yaml"))
    recipe["stages"]["after"] = {"run": "mark after", "needs": ["ask"]}
    project.recipe(json.dumps(recipe))
    done = project.run("--limit", 3)
    assert as_lines({"id": at, "text": f"row {at}", "answer": f"ROW {at}"} for at in range(3)) in done.stdout
    assert "leaves out after" in done.stderr and len(requests(project)) == 3 and not project.marks("after")
    assert not {"out.jsonl", "parts"} & {path.name for path in project.path.iterdir()}
    assert [path.name for path in project.path.glob(".outlast/*/")] == ["r-trial"]
    project.run("-j", 1)
    assert len(output(project)) == 50
    project.run("--limit", 2)
    assert project.status()["name"] == "r"
    assert "holds a real run" in project.run("--limit", 3, "--dir", ".outlast/r", code=2).stderr


def test_retry_rejects_asks_only_about_those_even_after_an_edit_and_merges_again(project):
    texts = [None if at in (3, 17) else f"row {at}" for at in range(30)]
    write_chat(project, texts, {"count": 3, "output": "parts/$shard.jsonl"}, max_rejects=1)
    recipe = json.loads(project.read("r.yaml"))
    recipe["stages"]["count"] = {"run": "wc -l < out.jsonl > count", "needs": ["ask"]}
    project.recipe(json.dumps(recipe))
    project.run("-j", 1)
    assert project.read("count") == "28\n"
    project.recipe(project.read("r.yaml").replace("{{ text }}", "{{ text or 'none' }}"))
    project.outlast("retry", "--rejects")
    assert [row["answer"] for row in output(project)] == [(text or "none").upper() for text in texts]
    assert (
        len(requests(project)) == 30 and project.read("count") == "30\n" and len(output(project, "parts/0.jsonl")) == 10
    )
    assert not (project.path / ".outlast/r/rejects/ask.jsonl").exists()
    assert "nothing to retry" in project.outlast("retry", "--rejects").text
