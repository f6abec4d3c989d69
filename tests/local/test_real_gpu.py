"""On this machine's first NVIDIA GPU, with PyTorch. `make examples` runs these, and skips them where there is none."""

import json
import shutil
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.example, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU")]
PROGRAM = """
    import os, sys, time, torch, outlast

    def busy(seconds):
        x, until = torch.rand(8192, 8192, device="cuda"), time.monotonic() + seconds
        while time.monotonic() < until:
            (x @ x).sum().item()

    def most_of_it():
        return torch.empty(int(torch.cuda.mem_get_info()[1] * 0.8), dtype=torch.uint8, device="cuda")

    exec(sys.argv[1])
"""


def ask_smi(field):
    return subprocess.check_output(
        ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader", "-i", "0"], text=True
    ).strip()


@pytest.fixture
def gpu(project):
    project.write("gpu.py", PROGRAM)
    project.env["CUDA_VISIBLE_DEVICES"] = "0"

    def stage(code, gpus=1, **keys):
        return {
            "run": f"{sys.executable} gpu.py '{code}'",
            "resources": {"gpus": gpus} | keys.pop("resources", {}),
        } | keys

    def run(code=0, **stages):
        project.recipe(json.dumps({"stages": stages}))
        done = project.run(code=code)
        status = project.status()
        assert not (status["quarantined_gpus"] or status["quarantined"]), done.text
        assert "nvidia-smi" not in done.text
        return project.tasks()

    project.stage, project.run_stages = stage, run
    return project


@pytest.mark.parametrize("named", ["not", "by index", "by UUID", "by a UUID's beginning"])
def test_a_task_has_the_gpu_that_it_asked_for_and_its_use_is_measured(gpu, named):
    del gpu.env["CUDA_VISIBLE_DEVICES"]
    if name := {"by index": "0", "by UUID": ask_smi("uuid"), "by a UUID's beginning": ask_smi("uuid")[:12]}.get(named):
        gpu.env["CUDA_VISIBLE_DEVICES"] = name
    count = "outlast.record(seen=torch.cuda.device_count())"
    tasks = gpu.run_stages(
        one=gpu.stage(f"{count}; kept = most_of_it(); busy(12)", resources={"mem": "3G"}), none=gpu.stage(count, gpus=0)
    )
    assert [tasks[name]["metrics"]["seen"] for name in ("one", "none")] == [1, 0]
    print(gpu.outlast("stats").text)
    used = next(row for row in gpu.json("stats")["per_shard"] if row["id"] == "one")
    assert used["gpu_util_pct"] > 30
    assert used["gpu_memory_mb"] > 0.8 * int(ask_smi("memory.total").split()[0])


def test_a_programs_own_cuda_errors_are_named_and_never_blamed_on_the_gpu(gpu):
    out_of_range = 'torch.ones(1, device="cuda")[torch.tensor([9], device="cuda")].item()'
    gpu.run_stages(
        code=1,
        full=gpu.stage("kept = most_of_it(); most_of_it()"),
        index=gpu.stage(out_of_range),
        forgot=gpu.stage("busy(0)", gpus=0),
        sound=gpu.stage("busy(1)"),
    )
    for name in ("full", "index", "forgot"):
        print(gpu.outlast("why", name, code=None).text)
    assert gpu.causes() == {"full": ["error"], "index": ["error"], "forgot": ["error"], "sound": [None]}
    assert "GPU memory" in gpu.outlast("why", "full", code=None).text


def test_a_hung_task_gives_its_gpu_memory_to_its_next_attempt(gpu):
    code = 'kept = most_of_it(); print("up", flush=True); os.environ["OUTLAST_ATTEMPT"] == "1" and busy(600)'
    gpu.run_stages(t=gpu.stage(code, stall="15s"))
    assert gpu.causes() == {"t": ["hang", None]}


def test_four_tasks_share_a_gpu_at_once(gpu):
    code = 'kept = torch.ones(1, device="cuda"); os.system("mark up; await go"); busy(1)'
    gpu.recipe(json.dumps({"stages": {"t": gpu.stage(code, gpus=0.25, matrix={"i": [1, 2, 3, 4]})}}))
    gpu.run("--detach", "--cpus", "4")
    gpu.await_marks("up", 4)
    gpu.touch("go")
    gpu.outlast("wait")


def test_nccl_starts_under_per_gpu_and_under_bare_torchrun(gpu):
    code = 'import torch.distributed as d; d.init_process_group("nccl"); d.all_reduce(torch.ones(1, device="cuda")); d.destroy_process_group()'
    under_torchrun = gpu.stage(code)
    under_torchrun["run"] = under_torchrun["run"].replace(
        " gpu.py", " -m torch.distributed.run --nproc-per-node=gpu gpu.py"
    )
    gpu.run_stages(per_gpu=gpu.stage(code, launch="per_gpu"), torchrun=under_torchrun)
    assert gpu.causes() == {"per_gpu": [None], "torchrun": [None]}


def test_a_worker_keeps_its_model_on_the_gpu_until_other_work_needs_that(gpu):
    gpu.python("""
        import os, torch, outlast

        def load():
            global MODEL
            MODEL = torch.ones(int(torch.cuda.mem_get_info()[1] * 0.8), dtype=torch.uint8, device="cuda")

        def look(place):
            return os.getpid(), MODEL[torch.tensor([place], device="cuda")].item()

        with outlast.Executor(reuse=True, gpus=1, initializer=load) as executor:
            ((first, one),) = set(executor.map(look, range(50)))
            assert "device-side assert" in str(executor.submit(look, 1 << 50).exception())
            second, _ = executor.submit(look, 0).result()
            third, _ = executor.using(cpus=2).submit(look, 0).result()  # whose worker fits only once that one is gone
        assert one == 1 and len({first, second, third}) == 3
    """)


def test_a_row_that_spoils_the_gpu_for_its_process_is_the_only_reject(gpu):
    gpu.write("rows.jsonl", "".join(f'{{"at": {1 << 50 if at == 70 else at}}}\n' for at in range(200)))
    gpu.write(
        "model.py",
        """
        import torch

        class Model:
            def __init__(self):
                self.table = torch.ones(int(torch.cuda.mem_get_info()[1] * 0.8), dtype=torch.uint8, device="cuda")

            def __call__(self, rows):
                found = self.table[torch.tensor([row["at"] for row in rows], device="cuda")].cpu()
                return [row | {"value": value} for row, value in zip(rows, found)]
        """,
    )
    shards = {"input": "rows.jsonl", "count": 4, "merge": "out.jsonl", "keeps_rows": True}
    gpu.run_stages(t={"shards": shards, "map": {"call": "model:Model", "max_rejects": 1}, "resources": {"gpus": 1}})
    assert [json.loads(line) for line in gpu.read("out.jsonl").splitlines()] == [
        {"at": at, "value": 1} for at in range(200) if at != 70
    ]
    assert "device-side assert" in json.loads(gpu.read(".outlast/r/rejects/t.jsonl"))["error"]
