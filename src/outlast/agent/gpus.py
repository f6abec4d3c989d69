"""Reading what nvidia-smi and dcgmi print."""

from __future__ import annotations

import re
from typing import NamedTuple

from .signatures import NODE_XIDS, xid_pattern

BASIC_FIELDS = ["index", "uuid", "utilization.gpu", "memory.used"]
# Not every driver knows these, and one unknown field fails the whole query.
HEALTH_FIELDS = [
    "ecc.errors.uncorrected.volatile.total",
    "remapped_rows.pending",
    "remapped_rows.failure",
    "retired_pages.pending",
    "gpu_recovery_action",
]
UNKNOWN_FIELD = 2
FAULTY_EXITS = {9: "no NVIDIA driver is loaded", 12: "NVML is missing", 15: "a GPU has fallen off the bus"}
_FAULT_VALUES = ("[GPU is lost]", "[GPU requires reset]", "[Unknown Error]")
_WELL_VALUES = ("0", "No", "None", "N/A", "")


class GpuReading(NamedTuple):
    """One GPU's row from nvidia-smi."""

    names: tuple[str, ...]  # its index and its UUID
    utilisation: float | None
    memory_mb: float | None
    fault: str | None


def query(fields: list[str]) -> list[str]:
    return ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv"]


def parse_readings(output: str) -> list[GpuReading]:
    rows = [[cell.strip() for cell in line.split(",")] for line in output.splitlines() if "," in line]
    header = next(([cell.partition(" [")[0] for cell in row] for row in rows if "index" in row), [])
    readings = []
    for row in rows:
        if len(row) == len(header) and "index" not in row:
            values = dict(zip(header, row))
            names = (values["index"], values.get("uuid", ""))
            load = _number(values.get("utilization.gpu")), _number(values.get("memory.used"))
            readings.append(GpuReading(names, *load, _fault(values)))
    return readings


def _number(text: str | None) -> float | None:
    found = re.match(r"\d+(\.\d+)?", text or "")
    return float(found[0]) if found else None


def _fault(values: dict[str, str]) -> str | None:
    for field, value in values.items():
        is_gap = value.startswith("[")
        if value in _FAULT_VALUES or (field in HEALTH_FIELDS and not is_gap and value not in _WELL_VALUES):
            return f"GPU {values['index']}: {field} is {value}"
    return None


class DcgmReport(NamedTuple):
    """A warning or a failure from `dcgmi health`."""

    is_fault: bool
    text: str


def parse_dcgm_health(output: str) -> DcgmReport | None:
    """None when healthy. `dcgmi health -c` exits 0 whatever it finds, so only its table tells."""
    overall = re.search(r"Overall Health\W+(Healthy|Warning|Failure)", output)
    if not overall or overall[1] == "Healthy":
        return None
    cells = [line.strip("| ").rpartition("|")[2].strip() for line in output[overall.end() :].splitlines()]
    detail = " ".join(cell for cell in cells if re.search(r"\w", cell) and cell not in ("Warning", "Failure"))
    is_fault = overall[1] == "Failure" or re.search(xid_pattern(NODE_XIDS), detail) is not None
    return DcgmReport(is_fault, f"dcgmi health says {overall[1]}: {detail[:400]}")


def dcgm_id(discovery: str, uuid: str | None) -> str | None:
    """DCGM's number for a GPU, from the table that `dcgmi discovery -l` prints."""
    if not uuid or uuid not in discovery:
        return None
    numbers = re.findall(r"(?m)^\| *(\d+) *\|", discovery.partition(uuid)[0])
    return str(numbers[-1]) if numbers else None
