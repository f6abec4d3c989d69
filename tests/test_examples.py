"""The examples that need PyTorch, on the real cluster. `make examples` runs these."""

import json
import shutil

import pytest
from harness import ROOT
from testbed import until

pytestmark = [pytest.mark.example, pytest.mark.timeout(1500)]


def copy_example(site, name):
    shutil.copytree(
        ROOT / "examples" / name, site.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".outlast", "*.jsonl")
    )
    site.define(quick={"lost_after": "30s", "options": ["--mem=3900M"]})
    site.env["GLOO_SOCKET_IFNAME"] = "lo"


def await_line(site, task, words):
    """Returns the node that printed it."""
    until(lambda: words in site.outlast("logs", task, code=None).stdout, words, timeout=600, every=0.5)
    return next(each for name, each in site.tasks().items() if task in name)["attempts"][-1]["node"]


def test_ddp_loses_a_node_and_ends_with_the_same_weights(site):
    copy_example(site, "ddp")
    site.outlast("run", "ddp.yaml", "--on", "quick", "--dir", "calm", timeout=600)
    site.outlast("run", "ddp.yaml", "--on", "quick", "--detach")
    site.cluster.crash(await_line(site, "train", "epoch 10 "))
    site.outlast("wait", timeout=600)
    assert site.causes() == {"train": ["node_lost", None]}
    assert "resumed from epoch" in site.outlast("logs", "train").stdout
    calm = site.json("status", "--tasks", "--dir", "calm")["tasks"][0]["metrics"]
    assert site.tasks()["train"]["metrics"] == calm and calm["training_accuracy"] > 0.98
    site.assert_clean()


def test_ddp_passes_the_default_drill_and_fails_it_without_its_checkpoint_loading(site):
    copy_example(site, "ddp")
    drill = [
        "drill",
        "ddp.yaml",
        "--on",
        "quick",
        "--ready",
        r"epoch \d+ loss",
        "--expect",
        "resumed from",
        "--timeout",
        "5m",
    ]
    site.env["EPOCHS"] = "400"
    print(shown := site.outlast(*drill, timeout=1200).stdout)
    assert shown.count("PASS") == 7
    site.env["EPOCHS"] = "20"
    site.write("train.py", site.read("train.py").replace("rank == 0 and CHECKPOINT.exists()", "False"))
    print(shown := site.outlast(*drill, "--fault", "kill-task", code=1, timeout=600).stdout)
    assert "check that it loads its checkpoint" in shown and "epoch 0 loss" in shown
    site.assert_clean()


def test_a_language_model_loses_a_node_and_merges_one_row_for_each(site):
    copy_example(site, "llm")
    site.outlast("run", "llm.yaml", "--on", "quick", "--detach")
    site.cluster.crash(await_line(site, "shard=0", "answered"))
    site.outlast("wait", timeout=1200)
    texts, answers = (
        [json.loads(line) for line in site.read(name).splitlines()] for name in ("texts.jsonl", "answers.jsonl")
    )
    assert [row["module"] for row in answers] == [row["module"] for row in texts] and len(texts) == 96
    assert site.causes()["answer[shard=0]"] == ["node_lost", None]
    total = site.json("stats")["aggregate"]
    assert [total[f"total_{key}"] for key in ("input_tokens", "output_tokens")] == [
        sum(row[key] for row in answers) for key in ("input_tokens", "output_tokens")
    ]
    print(site.outlast("stats").stdout, answers[:3])
    site.assert_clean()
