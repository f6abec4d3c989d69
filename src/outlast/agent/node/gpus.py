"""Reading what nvidia-smi and dcgmi print."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..signatures import NODE_XIDS, xid_pattern

BASIC_FIELDS = ["index", "uuid", "utilization.gpu", "memory.used"]
# Not every driver knows these, and one unknown field fails the whole query.
HEALTH_FIELDS = [
    "ecc.errors.uncorrected.volatile.total",
    "remapped_rows.pending",
    "remapped_rows.failure",
    "retired_pages.pending",
    "gpu_recovery_action",
]
UNKNOWN_FIELD, NOT_FOUND, OFF_THE_BUS = 2, 6, 15
NODE_EXITS = {9: "no NVIDIA driver is loaded", 12: "NVML is missing", 18: "the driver and its library differ"}
GPU_EXITS = {
    NOT_FOUND: "the GPU was not found",
    8: "its power cables are not attached",
    10: "its interrupts do not arrive",
    14: "its infoROM is corrupt",
    OFF_THE_BUS: "the GPU has fallen off the bus",
}
NO_WATCHES = 253  # from `dcgmi health -c`
_FAULT_VALUES = ("[GPU is lost]", "[GPU requires reset]", "[Unknown Error]")
_WELL_VALUES = ("0", "No", "None", "N/A", "")


class GpuReading(NamedTuple):
    """One GPU's row from nvidia-smi."""

    names: tuple[str, ...]  # its index and its UUID
    utilisation: float | None
    memory_mb: float | None
    fault: str | None

    @property
    def uuid(self) -> str:
        return self.names[1]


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
            return f"{field} is {value}"
    return None


PROCESS_MEMORY = ["nvidia-smi", "--query-compute-apps=gpu_uuid,pid,used_memory", "--format=csv"]
PROCESS_UTILISATION = ["nvidia-smi", "pmon", "-c", "1"]  # it samples for a second


def parse_process_memory(output: str) -> dict[tuple[str, int], float | None]:
    """In MB, by the GPU's UUID and the process's id."""
    rows = re.findall(r"(?m)^ *((?:GPU|MIG)-[^,\s]+), *(\d+), *(.*)$", output)
    return {(uuid, int(pid)): _number(memory) for uuid, pid, memory in rows}


def parse_process_utilisation(output: str) -> dict[tuple[str, int], float]:
    """In per cent, by the GPU's index and the process's id. A process with no sample in that second shows a dash."""
    lines = [line.lstrip("# ").split() for line in output.splitlines()]
    header = next((line for line in lines if {"gpu", "pid", "sm"} <= set(line)), [])
    rows = [dict(zip(header, line)) for line in lines]
    return {
        (row["gpu"], int(row["pid"])): _number(row["sm"]) or 0 for row in rows if "sm" in row and row["pid"].isdigit()
    }


def parse_mig_parents(listing: str) -> dict[str, str]:
    """Each MIG slice's GPU, both by UUID, from `nvidia-smi -L`."""
    parents, parent = {}, ""
    for uuid in re.findall(r"\(UUID: ([^)\s]+)\)", listing):
        if uuid.startswith("MIG-"):
            parents[uuid] = parent
        else:
            parent = uuid
    return parents


class DcgmIncident(NamedTuple):
    """A warning or a failure from `dcgmi health`."""

    gpu: str | None  # DCGM's number; empty for another kind of device, and None if it names none
    level: str
    text: str

    @property
    def is_fault(self) -> bool:
        """Healthy PCIe cards report links that are down, and most Xids are the application's own."""
        if re.search(r"(?i)\bXid\b\D{0,30}\d", self.text):
            return re.search(xid_pattern(NODE_XIDS), self.text) is not None
        return self.level == "Failure" and not re.search(r"(?i)link\b.*\bdown\b", self.text)


def parse_dcgm_health(output: str) -> list[DcgmIncident]:
    """`dcgmi health -c` exits 0 whatever it finds, so only its table tells. A long text goes on over several rows."""
    overall = re.search(r"Overall Health\W+(Warning|Failure)", output)
    if not overall:
        return []
    sections = [DcgmIncident(None, overall[1], "")]
    is_of_gpus = True
    for label, cell in re.findall(r"(?m)^\|([^|\n]*)\|([^|\n]*)", output[overall.end() :]):
        name, text, last = label.strip(" ->"), cell.strip(), sections[-1]
        gpu = last.gpu
        if number := re.fullmatch(r"(?:GPU(?: ID)?:? *)?(\d+)", name):
            gpu = number[1] if is_of_gpus else ""
        elif name and "->" not in label:
            is_of_gpus, gpu = name.startswith("GPU"), None
        if text in ("Healthy", "Warning", "Failure"):
            sections.append(DcgmIncident(gpu, text, ""))
        elif name:
            sections.append(DcgmIncident(gpu, last.level, text))
        else:
            sections[-1] = last._replace(text=f"{last.text} {text}".strip())
    return [each._replace(gpu=_gpu_in(each.text)) if each.gpu is None else each for each in sections if each.text]


def _gpu_in(text: str) -> str | None:
    found = re.search(r"\bGPU (\d+)", text)
    return found[1] if found else None


def dcgm_id(discovery: str, uuid: str | None) -> str | None:
    """DCGM's number for a GPU, from the table that `dcgmi discovery -l` prints."""
    if not uuid or uuid not in discovery:
        return None
    numbers = re.findall(r"(?m)^\| *(\d+) *\|", discovery.partition(uuid)[0])
    return str(numbers[-1]) if numbers else None
