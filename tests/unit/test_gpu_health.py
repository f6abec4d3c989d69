"""Sick GPUs. nvidia-smi and DCGM are stand-ins here."""

import pytest
from harness import ROOT

from outlast.agent.node import gpus


def test_captured_nvidia_smi_output_is_read():
    paths = sorted((ROOT.parent / "shared/gpu/nvidia-smi").glob("*.csv"))
    if not paths:
        pytest.skip("the captured files are not beside this checkout")
    for path in paths:
        idle, loaded = gpus.parse_readings(path.read_text())
        assert idle.fault is None and loaded.fault is None and loaded.memory_mb >= idle.memory_mb
        assert (loaded.utilisation is None) == ("mig" in path.name)
