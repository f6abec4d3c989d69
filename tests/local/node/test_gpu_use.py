"""What each task makes of its GPU. nvidia-smi is a stand-in here."""

import json

import gpu_tools
import pytest
from testbed import until

USE = 'echo "$CUDA_VISIBLE_DEVICES $load $mb" > using.$$'


@pytest.fixture(autouse=True)
def _one_gpu(project):
    gpu_tools.install(project)
    project.env["CUDA_VISIBLE_DEVICES"] = "0"


def stage(load, mb, gpus, script=f"{USE}; await go"):
    return {"env": {"load": str(load), "mb": str(mb)}, "resources": {"gpus": gpus}, "run": script}


def live(project):
    return {each["id"]: (each["gpu_util_pct"], each["gpu_memory_mb"]) for each in project.status()["gpus"]}


def test_tasks_that_share_a_gpu_are_each_credited_with_their_own_use(project):
    stages = {"busy": stage(70, 9000, 0.3), "light": stage(10, 500, 0.3), "none": stage(0, 0, 0.3, "await go")}
    project.recipe(json.dumps({"stages": stages}))
    project.run("-j", 3, "--detach")
    expected = {"busy": (70, 9000), "light": (10, 500), "none": (0, 0)}
    until(lambda: live(project) == expected, "each task's own use")
    assert "GPU 70%" in project.outlast("status", code=3).stdout
    project.touch("go")
    project.outlast("wait")
    rows = project.json("stats")["per_shard"]
    assert {row["id"]: row["gpu_memory_mb"] for row in rows} == {"busy": 9000, "light": 500, "none": None}
    assert max(row["gpu_util_pct"] for row in rows if row["id"] != "busy") <= 10


def test_a_gpu_that_is_held_and_idle_is_pointed_out_and_is_not_useful(project):
    project.recipe(json.dumps({"stages": {"t": stage(0, 300, 1)}}))
    project.run("--detach")
    until(lambda: "t has left its GPU on" in project.outlast("status", code=3).stdout, "the idle GPU to be named")
    project.touch("go")
    project.outlast("wait")
    split = project.json("stats")["time"]["gpu"]
    assert split["idle_seconds"] >= split["idle_in_tasks_seconds"] > 10 > split["useful_seconds"]
    assert "held a GPU and left it idle" in project.outlast("stats").stdout


@pytest.mark.parametrize(
    "error", ["torch.OutOfMemoryError: CUDA out of memory.", "RuntimeError: CUDA error: out of memory"]
)
def test_the_neighbour_of_a_memory_hog_gets_the_gpu_to_itself_at_no_cost(project, error):
    starves = f'mark "with $OUTLAST_GPUS"; [ $OUTLAST_GPUS = 1 ] || {{ await go; echo "{error}"; exit 1; }}'
    stages = {
        "hog": stage(90, 79_000, 0.25, f"{USE}; await over"),
        "neighbour": stage(0, 0, 0.25, starves),
        "too_large": stage(0, 0, 0.25, f'echo "{error}"; exit 1'),
    }
    project.recipe(json.dumps({"stages": stages}))
    project.run("-j", 3, "--detach")
    until(lambda: "hog" in live(project) and live(project)["hog"][1], "the hog to be measured")
    project.touch("go")
    until(lambda: project.causes()["neighbour"] == ["error"])
    project.touch("over")
    project.outlast("wait", code=1)
    assert project.causes() == {"hog": [None], "neighbour": ["error", None], "too_large": ["error", "error"]}
    assert [len(project.marks(f"with {share}")) for share in (0.25, 1)] == [1, 1]
    why = project.outlast("why", "neighbour", code=None).stdout
    assert "of which hog had 77.1" in why and "GPU to itself, at no cost" in why, why
