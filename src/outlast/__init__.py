"""Run many tasks on this machine, SSH hosts or Slurm, and finish them when things break.

The names in `__all__` are the whole public interface; every submodule is private.
"""

from __future__ import annotations

TYPE_CHECKING = False  # the agent and `status` import this package too, and must start fast
if TYPE_CHECKING:
    from .api.calls import TaskError
    from .api.executor import Executor
    from .api.pool import Pool
    from .api.run import Run, Task, open, run
    from .base.errors import OutlastError, Reject
    from .base.recording import record

__all__ = ["Executor", "OutlastError", "Pool", "Reject", "Run", "Task", "TaskError", "open", "record", "run"]

_HOMES = {"Executor": "api.executor", "TaskError": "api.calls", "Pool": "api.pool", "record": "base.recording"}
_HOMES |= {
    **dict.fromkeys(("OutlastError", "Reject"), "base.errors"),
    **dict.fromkeys(("Run", "Task", "open", "run"), "api.run"),
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'outlast' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
