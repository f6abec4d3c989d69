"""The variables that tell a task which GPUs are its own, whichever vendor made those."""

from __future__ import annotations

import os

from ...protocol.programs import GPU_VARIABLES

_NONE = ("", "-1", "NoDevFiles")
_CUDA, _ROCR = GPU_VARIABLES[:2]
_AFTER_ROCR = (_CUDA, "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")  # AMD's runtime counts these within that list
_AMD_DRIVER = "/dev/kfd"


def named_gpus() -> list[str] | None:
    """Those that our own environment names. None if it names none, not even by an empty list."""
    return next((_ids_in(name) for name in GPU_VARIABLES if name in os.environ), None)


def _ids_in(variable: str) -> list[str]:
    return [gpu.strip() for gpu in os.environ[variable].split(",") if gpu.strip() not in _NONE]


class Devices:
    """Narrows each variable that we were given, as the scheduler would have for a job of the task's size."""

    def __init__(self) -> None:
        self._ours = named_gpus() or []
        given = {name: _ids_in(name) for name in GPU_VARIABLES if name in os.environ}
        self._lists = {name: ids for name, ids in given.items() if len(ids) == len(self._ours)}
        is_amd = _ROCR in self._lists and os.path.exists(_AMD_DRIVER)
        self.counted_from_0 = [name for name in _AFTER_ROCR if is_amd and name in self._lists]
        self.names = list(self._lists) or [_CUDA]  # that every task gets
        self._without = dict.fromkeys([_CUDA, *self._lists], "")

    def variables(self, gpus: list[str]) -> dict[str, str]:
        if not gpus:
            return self._without
        if not self._lists:  # they were found by nvidia-smi
            return {_CUDA: ",".join(gpus)}
        places = [self._ours.index(gpu) for gpu in gpus]
        narrowed = {name: ",".join(ids[place] for place in places) for name, ids in self._lists.items()}
        return narrowed | dict.fromkeys(self.counted_from_0, ",".join(map(str, range(len(gpus)))))
