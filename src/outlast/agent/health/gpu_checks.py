"""Asking nvidia-smi and DCGM about this agent's own GPUs. Another user's, on the same node, are not ours to judge."""

from __future__ import annotations

import shutil
from collections.abc import Generator
from typing import NamedTuple

from ...base.clock import Clock
from ...protocol.causes import HealthCheck
from ..helpers import NOT_STARTED, Answer, Call
from ..node import gpus
from ..node.gpus import DcgmIncident, GpuReading

DOUBT_SECONDS = 10.0  # for which nvidia-smi must fail on a GPU, where it does not say why
ONE_GPU_SECONDS = 15.0  # for its answer on one


class Symptom(NamedTuple):
    """What a health check found: of one GPU, or without `gpu` of the node."""

    check: HealthCheck
    why: str
    gpu: str | None = None
    is_fatal: bool = False  # to the attempt that has the GPU
    is_warning: bool = False  # it is only told of, and counts as no fault


Check = Generator[Call, Answer, list[Symptom]]


class GpuChecks:
    """Health checks of GPUs. `numbers` has the node's own number for each id that tasks see."""

    def __init__(self, numbers: dict[str, str], timeout: float, clock: Clock) -> None:
        self._numbers, self._timeout, self._clock = numbers, timeout, clock
        self._has_smi = bool(numbers and shutil.which("nvidia-smi"))
        self._has_dcgm = bool(numbers and shutil.which("dcgmi"))
        self._fields = gpus.BASIC_FIELDS + gpus.HEALTH_FIELDS
        self._parents: dict[str, str] = {}  # of MIG slices
        self._uuids: dict[str, str] = {}
        self.readings: dict[str, GpuReading] = {}  # of the GPUs that have answered the latest check
        self.doubted_since: dict[str, float] = {}  # GPUs on which nvidia-smi fails, but not yet for long

    @property
    def has_tools(self) -> bool:
        return self._has_smi or self._has_dcgm

    def nvidia_smi(self, own: list[str]) -> Check:
        self.doubted_since = {gpu: since for gpu, since in self.doubted_since.items() if gpu in own}
        self.readings = {}
        if not (self._has_smi and own):
            return []
        began, answer = self._clock.monotonic(), (yield from self._query_all())
        if answer.code in (gpus.UNKNOWN_FIELD, NOT_STARTED):  # which is no fault of the GPUs
            self.doubted_since = {}
            return []
        if answer.code in gpus.NODE_EXITS:
            self.doubted_since = {}
            return [Symptom(HealthCheck.NVIDIA_SMI, f"nvidia-smi exited {answer.code}: {gpus.NODE_EXITS[answer.code]}")]
        if not self._parents and any(gpu.startswith("MIG-") for gpu in own):
            self._parents = gpus.parse_mig_parents((yield Call(["nvidia-smi", "-L"], self._timeout)).output)
        symptoms = []
        for gpu in own:
            symptoms += yield from self._judge(gpu, answer, began)
        return symptoms

    def dcgm(self, own: list[str]) -> Check:
        if not (self._has_dcgm and own):
            return []
        check = Call(["dcgmi", "health", "-c"], self._timeout)
        answer = yield check
        if answer.code == gpus.NO_WATCHES:  # only then, since ours would replace the site's
            yield Call(["dcgmi", "health", "-s", "a"], self._timeout)
            answer = yield check
        if not (incidents := gpus.parse_dcgm_health(answer.output)):
            return []
        discovery = (yield Call(["dcgmi", "discovery", "-l"], self._timeout)).output
        ids = {gpu: gpus.dcgm_id(discovery, self._uuids.get(gpu)) or self._numbers[gpu] for gpu in own}
        return [symptom for incident in incidents for symptom in _symptoms_of(incident, ids)]

    def _query_all(self) -> Generator[Call, Answer, Answer]:
        """If the driver lacks one of the fields, find out one by one which it has, and keep to those."""
        answer = yield Call(gpus.query(self._fields), self._timeout)
        if answer.code == gpus.UNKNOWN_FIELD:
            self._fields = list(gpus.BASIC_FIELDS)
            for field in gpus.HEALTH_FIELDS:
                if (yield Call(gpus.query([field]), self._timeout)).code != gpus.UNKNOWN_FIELD:
                    self._fields.append(field)
            answer = yield Call(gpus.query(self._fields), self._timeout)
            self._has_smi = answer.code != gpus.UNKNOWN_FIELD
        return answer

    def _judge(self, gpu: str, answer: Answer, began: float) -> Check:
        name, timeout = self._parents.get(gpu, gpu), min(self._timeout, ONE_GPU_SECONDS)
        if name.startswith("MIG-"):  # there is no telling which row is its GPU's
            return []
        reading = _row_of(name, answer.output)
        if answer.code != 0 or reading is None:  # any GPU of the node can spoil the answer for all
            answer = yield Call([*gpus.query(self._fields), "-i", self._uuids.get(gpu) or name], timeout)
            reading = _row_of(name, answer.output)
        if reading is None or answer.code not in (0, gpus.OFF_THE_BUS):
            return self._judge_failure(gpu, answer.code, began, timeout)
        self.doubted_since.pop(gpu, None)
        self._uuids[gpu] = reading.uuid
        if name == gpu:
            self.readings[gpu] = reading
        why = f"nvidia-smi reports that {reading.fault}"
        return [Symptom(HealthCheck.NVIDIA_SMI, why, gpu, is_fatal=True)] if reading.fault else []

    def _judge_failure(self, gpu: str, code: int | None, began: float, timeout: float) -> list[Symptom]:
        is_sure = code == gpus.OFF_THE_BUS
        if not is_sure and self._clock.monotonic() - self.doubted_since.setdefault(gpu, began) < DOUBT_SECONDS:
            return []
        self.doubted_since.pop(gpu, None)
        if code is None:
            why = f"nvidia-smi did not answer within {timeout:g}s"
        elif code == 0:
            why = "nvidia-smi does not list it"
        else:
            why = f"nvidia-smi exited {code}" + (f": {gpus.GPU_EXITS[code]}" if code in gpus.GPU_EXITS else "")
        # After any other error, what is running on the GPU may well finish.
        return [Symptom(HealthCheck.NVIDIA_SMI, why, gpu, is_fatal=is_sure or code in (None, 0, gpus.NOT_FOUND))]


def _row_of(name: str, output: str) -> GpuReading | None:
    """CUDA takes the beginning of a UUID for the whole."""
    rows = gpus.parse_readings(output)
    return next((row for row in rows if name in row.names or (not name.isdigit() and row.uuid.startswith(name))), None)


def _symptoms_of(incident: DcgmIncident, ids: dict[str, str]) -> list[Symptom]:
    why = f"dcgmi health says {incident.level}: {incident.text[:400]}"
    if incident.gpu is None:
        return [Symptom(HealthCheck.DCGM, why, is_warning=not incident.is_fault)]
    ours = [gpu for gpu, number in ids.items() if number == incident.gpu]
    if ours and incident.is_fault:
        return [Symptom(HealthCheck.DCGM, why, gpu, is_fatal=True) for gpu in ours]
    return [Symptom(HealthCheck.DCGM, why, is_warning=True)] if ours or not incident.gpu else []
