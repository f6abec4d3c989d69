"""The examples, and the frameworks and containers that are too large for `make test`, on the real cluster.

`make examples` runs these.
"""

import itertools
import json
import re
import shutil
import subprocess
import sys
import textwrap
import urllib.request
from collections import Counter

import pytest
from harness import ROOT, from_conda_forge, kill
from pyarrow import parquet
from subjects.containers import make_image
from testbed import until

from outlast.base.process import procs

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


def test_a_language_model_loads_once_loses_a_node_meets_a_poison_row_and_merges_the_rest(site):
    copy_example(site, "llm")
    site.define(quick={"lost_after": "30s", "options": ["--mem=3900M"], "nodes": 2})
    site.outlast("run", "llm.yaml", "--on", "quick", "--detach")
    saved = until(
        lambda: list(site.path.glob(".outlast/llm/tasks/*/saved-rows.1")), "saved rows", timeout=600, every=0.1
    )
    shard = f"answer[{re.search(r'shard=[0-9]+', str(saved[0]))[0]}]"
    site.cluster.crash(site.tasks()[shard]["attempts"][0]["node"])
    print(site.outlast("wait", timeout=1200).text)
    texts, answers, rejects = (
        [json.loads(line) for line in site.read(name).splitlines()]
        for name in ("texts.jsonl", "answers.jsonl", ".outlast/llm/rejects/answer.jsonl")
    )
    assert [row["module"] for row in answers] == [row["module"] for row in texts if row["text"]] and len(answers) == 95
    assert [each["row"] for each in rejects] == [texts[70]] and "TypeError" in rejects[0]["error"]
    assert site.causes()[shard][0] == "node_lost" and site.tasks()[shard]["metrics"]["rows_resumed"] > 0
    loads = Counter(
        path.parent.name
        for path in site.path.glob(".outlast/llm/agents/*/*.log")
        for _ in re.findall("loaded google", path.read_text())
    )
    assert set(loads.values()) == {1}, loads  # a node has memory for one worker
    total = site.json("stats")["aggregate"]
    assert [total[f"total_{key}"] for key in ("input_tokens", "output_tokens")] == [
        sum(row[key] for row in answers) for key in ("input_tokens", "output_tokens")
    ]
    print(site.outlast("stats").stdout, loads, site.causes(), answers[:3])
    site.assert_clean()


def test_llama_cpp_answers_in_a_schema_is_killed_once_and_asks_for_its_key(project):
    shutil.copytree(ROOT / "examples/llm", project.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".outlast"))
    (project.path / "bin/llama-server").symlink_to(from_conda_forge("llama", "llama.cpp=*=cpu*") / "bin/llama-server")
    print(shown := project.outlast("run", "served.yaml", "--limit", 3, timeout=900).stdout)
    assert shown.count('"answer": {"topic": ') == 3
    project.outlast("run", "served.yaml", "--detach")
    until(lambda: list(project.path.glob("answers/*.parquet")), "the first shard", timeout=900, every=0.2)
    (server,) = [each for each in project.leftovers() if each.name == "llama-server"]
    request = urllib.request.Request(f"{procs.variable(server.pid, 'OUTLAST_SERVICE_URL')}/v1/chat/completions", b"{}")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    kill(server)
    print(project.outlast("wait", timeout=1200).text)
    texts = [json.loads(line) for line in project.read("texts.jsonl").splitlines()]
    parts = (parquet.read_table(project.path / f"answers/part-{shard}.parquet") for shard in range(6))
    answers = [row for part in parts for row in part.to_pylist()]
    assert [row["module"] for row in answers] == [row["module"] for row in texts if row["text"]]
    assert any("transient" in causes for causes in project.causes().values())
    assert project.json("stats")["aggregate"]["total_output_tokens"] > len(answers)
    print(project.outlast("stats").stdout, answers[:3])


def test_optuna_prunes_trials_while_they_run(site):
    copy_example(site, "optuna")
    said = subprocess.check_output(["python", "search.py", "quick"], cwd=site.path, env=site.env, text=True)
    print(said)
    pruned = re.findall(r"trial (\d+) pruned", said)
    causes = site.causes()
    assert any(causes[f"command[name={number}]"] == ["pruned"] for number in pruned) and "best rate" in said
    site.assert_clean()


LIGHTNING = """
    import os, lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, _):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    nodes = int(os.environ.get("NNODES", 1))
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, num_nodes=nodes, strategy="ddp", max_steps=2, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 1)))
    os.system(f"mark '{trainer.global_rank} of {trainer.world_size}'")
"""
ALL_REDUCE = """
    import os, torch, torch.distributed as group
    group.init_process_group("gloo")
    group.all_reduce(total := torch.ones(1))
    os.system(f"mark '{group.get_rank()} of {int(total)}'")
"""


def ranks_of(site, world):
    """How often each task had each rank."""
    counts = [site.counts(f"{rank} of {world}") for rank in range(world)]
    assert all(each == counts[0] for each in counts)
    return counts[0]


def one_by_one(stages):
    """Two cores cannot import PyTorch many times at once."""
    for before, name in itertools.pairwise(stages):
        stages[name]["needs"] = [before]
    return json.dumps({"stages": stages})


def test_lightning_trains_with_and_without_srun(site):
    site.define(quick={"lost_after": "60s", "options": ["--mem=3900M"], "stages": {"twice": {"mode": "pool"}}})
    site.env["GLOO_SOCKET_IFNAME"] = "lo"
    site.write("fit.py", LIGHTNING)
    alone, wide, srun = {"cpus": 2}, {"cpus": 2, "nodes": 2}, "srun --ntasks-per-node=2 python fit.py"
    stages = {
        "plain": {"run": "python fit.py", "resources": alone},
        "twice": {"run": srun, "resources": alone, "matrix": {"i": [1, 2]}},
        "wide": {"run": "python fit.py", "resources": wide},
        "head": {"run": srun, "resources": wide, "launch": "head"},
    }
    site.recipe(one_by_one(stages))
    site.run("--on", "quick", timeout=900)
    assert ranks_of(site, 2) == {"plain": 1, "twice[i=1]": 1, "twice[i=2]": 1}
    assert ranks_of(site, 4) == {"wide": 1, "head": 1}


def test_lightning_trains_on_two_devices_in_each_job_of_a_hydra_sweep(project):
    project.env["GLOO_SOCKET_IFNAME"] = "lo"
    job = textwrap.indent(textwrap.dedent(LIGHTNING), "    ")
    main = 'if __name__ == "__main__":\n    main()\n'
    project.write("app.py", f"import hydra\n@hydra.main(version_base=None)\ndef main(config):{job}\n{main}")
    command = [sys.executable, "app.py", "-m", "+x=1,2", "hydra/launcher=outlast", "hydra.launcher.cpus=2"]
    subprocess.run(command, cwd=project.path, env=project.env, check=True, timeout=900)
    assert list(ranks_of(project, 2).values()) == [1, 1]


REQUEUES_ITSELF = """
    import os, time, lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def on_train_start(self):
            os.system(f"mark 'from step {min(self.global_step, 1)}'; echo $SLURM_JOB_ID >> ids")

        def training_step(self, batch, _):
            time.sleep(0.2)
            self.trainer.should_stop = "SLURM_RESTART_COUNT" in os.environ
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1000, enable_progress_bar=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
"""


def test_lightning_saves_at_its_warning_requeues_itself_and_resumes(site):
    site.write("fit.py", REQUEUES_ITSELF)
    options = "--mem=3900M --ntasks-per-node=1 --time=60 --signal=SIGUSR1@120"
    site.write("fit.sbatch", f"#!/bin/bash\n#SBATCH {options}\nsrun python fit.py\n")
    site.outlast("run", "fit.sbatch", "--detach")
    site.await_marks("from step 0")
    (job,) = site.cluster.own_jobs()
    site.cluster.slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    # A requeued job keeps its limit, so a second attempt that is slow to start would be warned again.
    until(lambda: "Restarts=1" in site.cluster.slurm("scontrol", "show", "job", job), "the requeue", 200, every=0.5)
    site.cluster.slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    site.outlast("wait", timeout=600)
    assert site.causes() == {"fit": ["timeout", None]} and len(site.marks("from step 1")) == 1
    assert site.read("ids").split() == [job, job]


def test_bare_torchrun_spans_its_nodes_and_runs_twice_on_one(site):
    site.define(quick={"lost_after": "60s", "options": ["--mem=3900M"]})
    site.env["GLOO_SOCKET_IFNAME"] = "lo"
    site.write("sum.py", ALL_REDUCE)
    stages = {
        "twice": {"run": "torchrun --nproc-per-node=2 sum.py", "matrix": {"i": [1, 2]}},
        "wide": {"run": "torchrun sum.py", "resources": {"nodes": 2}},
        "head": {"run": "srun torchrun sum.py", "resources": {"nodes": 2}, "launch": "head"},
    }
    site.recipe(one_by_one(stages))
    site.run("--on", "quick", timeout=900)
    assert ranks_of(site, 2) == {"twice[i=1]": 1, "twice[i=2]": 1, "wide": 1, "head": 1}


@pytest.mark.parametrize("on", ["local", "quick"])
def test_apptainer_with_a_clean_environment_gets_the_tasks_variables(site, tmp_path, on):
    make_image(tmp_path / "image")
    setup = {"setup": f"PATH={from_conda_forge('apptainer', 'apptainer')}/bin:$PATH"}  # Debian has none
    site.define(quick=setup, local=setup | {"backend": "local"})
    site.env |= {"TOKEN": 'a "$(secret)"', "STRAY": "from the host"}
    site.write("words.txt", "a\nb\n")
    stage = {
        "matrix": {"lr": ["1e-4", "it's $(date) `id`"]},
        "env": {"KEY": "$TOKEN"},
        "shards": {"input": "words.txt", "count": 1},
        "wrap": ["apptainer", "exec", "--userns", "--cleanenv", "--bind", str(site.path), str(tmp_path / "image")],
        "run": 'test ! -e /usr; echo "$lr|$KEY|$STRAY|$(< "$OUTLAST_INPUT")" > "$OUTLAST_OUTPUT"',
    }
    site.recipe(json.dumps({"stages": {"t": stage}}))
    site.run("--on", on)
    outputs = sorted(path.read_text() for path in site.path.glob(".outlast/r/outputs/**/*") if path.is_file())
    assert outputs == [f'{lr}|a "$(secret)"||a\nb\n' for lr in stage["matrix"]["lr"]]
