"""A corpus in S3 through a served model, on the real cluster. The model server is a stand-in."""

import io
import json

import pyarrow
import pyarrow.parquet
from subjects.serving import rejects, requests, service
from testbed import until

BAD = {40: "status=400", 310: "status=500", 700: None}


def test_a_corpus_outlasts_a_server_crash_a_lost_node_and_bad_rows(site, s3):
    texts = [BAD.get(at, f"row {at} sleep=0.05") for at in range(1200)]
    texts[60] += " fault=crash"
    texts[180] += " await=go"
    for part in range(3):
        table = pyarrow.table({"id": range(part * 400, part * 400 + 400), "text": texts[part * 400 : part * 400 + 400]})
        pyarrow.parquet.write_table(table, buffer := io.BytesIO())
        s3.put(f"corpus/{part}.parquet", buffer.getvalue())
    stage = {
        "shards": {
            "input": f"{s3.url}/corpus/*.parquet",
            "rows": 150,
            "output": f"{s3.url}/answers/part-$shard.parquet",
        },
        "resources": {"gpus": 2},
        "service": service("--slots 8"),
        "map": {"chat": {"prompt": "{{ text }}", "into": "answer"}, "concurrency": 16, "max_rejects": 1},
    }
    site.recipe(json.dumps({"stages": {"ask": stage}}))
    site.define(quick={"nodes": 2})
    site.run("--on", "quick", "--detach")
    until(lambda: len(s3.names("answers")) == 7, "all but the shard that waits", timeout=200, every=0.5)
    site.cluster.crash(site.tasks()["ask[shard=1]"]["attempts"][-1]["node"])
    site.touch("go")
    site.outlast("wait")
    parts = (io.BytesIO(s3.get(f"answers/part-{shard}.parquet")) for shard in range(8))
    rows = [row for part in parts for row in pyarrow.parquet.read_table(part).to_pylist()]
    assert rows == [{"id": at, "text": text, "answer": text.upper()} for at, text in enumerate(texts) if at not in BAD]
    assert [each["row"]["id"] for each in rejects(site)] == list(BAD) and len(s3.names("answers")) == 8
    causes = {cause for own in site.causes().values() for cause in own}
    assert {"transient", "node_lost"} <= causes and not site.status()["quarantined"]
    assert len(requests(site)) < 1200 + 100
    site.assert_clean()


def test_a_service_that_starts_nowhere_is_tried_on_a_second_node_and_blames_neither(site):
    broken = {"run": "mark served; echo no such model; exit 1"}
    site.recipe(
        json.dumps(
            {"stages": {"t": {"run": "true", "shards": {"count": 60}, "service": broken, "resources": {"gpus": 2}}}}
        )
    )
    assert "no such model" in site.run("--on", "quick", code=1).text
    assert len({node for _, node, _ in site.marks("served")}) >= 2 and len(site.marks("served")) < 30
    assert not site.status()["quarantined"]
    site.assert_clean()


def test_a_service_that_cannot_start_on_one_node_does_not_stop_the_run(site):
    picky = service() | {"run": f"[ $OUTLAST_NODE != n1 ]; {service()['run']}"}
    site.recipe(
        json.dumps(
            {"stages": {"t": {"run": "mark done", "shards": {"count": 12}, "service": picky, "resources": {"gpus": 2}}}}
        )
    )
    site.run("--on", "quick")
    site.assert_each_done_once(12)
