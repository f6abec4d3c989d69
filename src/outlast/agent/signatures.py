"""Log lines that hint at why an attempt failed. A hint earns a retry, but never blames a node by itself."""

from __future__ import annotations

from typing import NamedTuple

from ..protocol.causes import Cause, Hint

# After this line a job hangs instead of exiting.
HANGS_AFTER = b"Watchdog caught collective operation timeout"
DISK_FULL = "No space left on device"
# What our own programs print, that start a task.
CANNOT_START = "outlast: could not start the task on its shard"
CHANGED, GONE = "has changed since it was split into shards", "is gone, or is not what its shard wrote"
_GPU_IS_FULL = "it ran out of GPU memory, which more `mem` cannot fix"
_TORCH_OOM = r"(?:CUDA|HIP|XPU) out of memory|cupy\.cuda\.memory\.OutOfMemoryError"
_XLA_OOM = r"RESOURCE_EXHAUSTED: (?:Out of memory while trying|Failed to allocate request)|OOM when allocating tensor"
# With those that a library or the driver raises when it cannot even start.
GPU_MEMORY_ERRORS = (
    rf"{_TORCH_OOM}|{_XLA_OOM}|(?:CUDA|HIP) error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED"
)
_NO_GPU = r"No CUDA GPUs are available|CUDA driver initialization failed"

# From NVIDIA's Xid catalog.
NODE_XIDS = (46, 48, 54, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158)
PASSING_XIDS = (94,)
DISPUTED_XIDS = (109, *range(144, 151))


def xid_pattern(numbers: tuple[int, ...]) -> str:
    return rf"(?i:\bXid)(?: \((?:PCI:)?[0-9A-Fa-f:.]+\):| error)? (?:{'|'.join(map(str, numbers))})\b"


class Signature(NamedTuple):
    """A pattern in the log of a failed attempt, and what it points to."""

    pattern: str
    cause: Cause
    meaning: str
    hint: Hint | None = None
    needs_gpus: bool | None = None  # whether it is only for tasks with GPUs, or only for those without


# The first that matches wins.
SIGNATURES = (
    Signature(rf"{CANNOT_START}.* (?:{CHANGED}|{GONE})", Cause.ERROR, "its input has changed", Hint.FINAL),
    Signature(r"Disk quota exceeded", Cause.ERROR, "the disk quota is used up", Hint.FINAL),
    Signature(r"uncorrectable (?:ECC|NVLink) error", Cause.NODE_FAULT, "its log shows a GPU hardware error"),
    Signature(r"GPU has fallen off the bus", Cause.NODE_FAULT, "its log shows a lost GPU"),
    Signature(xid_pattern(NODE_XIDS), Cause.NODE_FAULT, "its log shows a hardware Xid"),
    Signature(r"has violated policy manager values", Cause.NODE_FAULT, "its log shows a DCGM violation"),
    Signature(_NO_GPU, Cause.NODE_FAULT, "it could not use the GPUs that it was given", needs_gpus=True),
    Signature(
        rf"{_NO_GPU}|RuntimeError: .*no CUDA-capable device is detected",
        Cause.ERROR,
        "it wants a GPU, and a task sees none unless its `resources` have `gpus`",
        needs_gpus=False,
    ),
    # Not the driver's "CUDA error: out of memory", which another process can cause, and which Megatron retries.
    Signature(_TORCH_OOM, Cause.ERROR, _GPU_IS_FULL),
    # JAX says the same of the host's memory.
    Signature(_XLA_OOM, Cause.ERROR, _GPU_IS_FULL, needs_gpus=True),
    Signature(
        r"conda init.* before .*conda activate|not been properly configured to use 'conda activate'",
        Cause.ERROR,
        'a script needs `eval "$(conda shell.bash hook)"` before `conda activate`, and no `conda init`',
    ),
    Signature(
        r"(?m): module: command not found$", Cause.ERROR, "`setup` must first `source` the file that defines `module`"
    ),
    Signature(r"oom[-_]kill event|Exceeded job memory limit", Cause.OOM, "Slurm killed it for its memory"),
    Signature(r"\b(?:_Array)?MemoryError\b|std::bad_alloc", Cause.OOM, "it could not get more memory"),
    Signature(xid_pattern(PASSING_XIDS), Cause.TRANSIENT, "its log shows a contained GPU memory error"),
    Signature(
        HANGS_AFTER.decode() + r"|Some NCCL operations have failed or timed out|DistNetworkError"
        r"|Connection (?:reset|closed) by peer|Address already in use|The server socket has failed to listen"
        r"|Read timed out|Temporary failure in name resolution|We couldn't connect to 'https://huggingface\.co'"
        r"|Stale file handle|Transport endpoint is not connected|Could not resolve host|Network is unreachable"
        r"|Temporary failure resolving|its store does not answer",
        Cause.TRANSIENT,
        "its log points to the network or a peer",
    ),
    Signature(
        r"illegal memory access|[Ii]llegal instruction|unspecified launch failure|Segmentation fault"
        r"|double free or corruption|found NaN in|" + f"{DISK_FULL}|{xid_pattern(DISPUTED_XIDS)}",
        Cause.ERROR,
        "its log shows an error that either the code or the node can cause",
        Hint.EITHER,
    ),
)
