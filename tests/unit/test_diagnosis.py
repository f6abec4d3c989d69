"""How the causes of failures are told."""

import pytest

from outlast.agent.node import cgroups
from outlast.agent.runner import diagnosis
from outlast.core.faults import retry
from outlast.protocol.causes import Cause
from outlast.protocol.outcomes import Diagnosis, Outcome
from outlast.recipe.importers.megatron import FLAKY
from outlast.worker.serving import breaks_the_gpu_context


@pytest.mark.parametrize(
    ("line", "cause", "hint"),
    [
        ("NVRM: Xid (PCI:0000:05:00): 79, pid=1, GPU has fallen off the bus.", "node_fault", None),
        ("NVRM: Xid (0000:05:00): 48, DBE", "node_fault", None),
        ("NVRM: Xid (PCI:0000:05:00): 13, Graphics Exception", "error", None),
        ("NVRM: Xid (PCI:0000:05:00): 94, Contained", "transient", None),
        ("torch.OutOfMemoryError: CUDA out of memory.", "error", None),
        ("MemoryError", "oom", None),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=1.0", "oom", None),
        ("torch.distributed.DistNetworkError: Connection reset by peer", "transient", None),
        ("CUDA error: an illegal memory access was encountered", "error", "either"),
        ("No CUDA GPUs are available", "error", None),
        ("OSError: [Errno 122] Disk quota exceeded", "error", "final"),
    ],
)
def test_signatures(line, cause, hint):
    found = diagnosis.by_signature(1, f"noise\n{line}\nmore\n".encode(), has_gpus=False)
    assert (found.cause, found.hint) == (cause, hint)


@pytest.mark.parametrize(
    "line",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB",
        "torch.OutOfMemoryError: XPU out of memory. Tried to allocate 2.00 GiB",
        "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 1,600,000,000 bytes",
        "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 19.59GiB.",
    ],
)
def test_a_full_gpu_is_named_whatever_the_framework(line):
    found = diagnosis.by_signature(1, line.encode(), has_gpus=True)
    assert found.cause == "error" and "GPU memory" in found.why


def test_megatron_retries_when_the_driver_is_out_of_memory():
    log = b"RuntimeError: CUDA error: out of memory\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
    assert diagnosis.by_signature(1, log, has_gpus=True, flaky=FLAKY).hint == "flaky"


@pytest.mark.parametrize(
    ("error", "spoils"),
    [
        ("RuntimeError: CUDA error: device-side assert triggered", True),
        ("RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered", True),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", False),
    ],
)
def test_which_errors_cost_a_process_its_gpu(error, spoils):
    assert breaks_the_gpu_context(error) == spoils


def test_the_kernels_kill_counter_is_read(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/memory.events").write_text("oom 5\noom_kill 2\n")
    (tmp_path / "membership").write_text("0::/job\n")
    assert cgroups.OomCounter(str(tmp_path), str(tmp_path / "membership")).read() == 2


@pytest.mark.parametrize(
    ("line", "has_gpus", "words"),
    [
        ("RuntimeError: No CUDA GPUs are available", False, "unless its `resources` have `gpus`"),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate request for 1.00GiB", True, "out of GPU memory"),
    ],
)
def test_a_tasks_own_trouble_with_gpus_is_named(line, has_gpus, words):
    found = diagnosis.by_signature(1, line.encode(), has_gpus)
    assert found.cause is Cause.ERROR and words in found.why


@pytest.mark.parametrize("line", ["Tried to allocate 2.00 MiB", "loss is -2.5e-3 at 1,024", "version 1.2.3, lr 1e-4"])
def test_a_parameter_that_is_part_of_a_number_in_the_log_makes_no_other_failure(line):
    outcome = Outcome(Diagnosis(Cause.ERROR), 1, 0, 0, tail=[line])
    assert len({retry.fingerprint(outcome, {"i": value}, "n1") for value in ("1", "2", "3", "7", "1e-4", "2.5")}) == 1
