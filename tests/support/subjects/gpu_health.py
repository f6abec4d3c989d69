"""What the tests of gpu health share between layers."""

import json

import gpu_tools
from subjects.slurm import sweep


def on_gpus(project, devices, state, script='mark "on$CUDA_VISIBLE_DEVICES"', **site):
    gpu_tools.install(project)
    project.touch(f"gpu.{state}.all")
    project.env["CUDA_VISIBLE_DEVICES"] = devices
    sites = {"local": {"backend": "local", "health_timeout": "3s", **site}}
    project.recipe(json.dumps(json.loads(sweep(4, script, resources={"gpus": 1})) | {"sites": sites}))
