"""How to start an attempt."""

from __future__ import annotations

from typing import NamedTuple

from ..schedulers.slurm.batch.job import ScriptJob
from .containers import Container


class Start(NamedTuple):
    """One process to start. Its program is always bash, and it enters its folder by itself."""

    argv: list[str]
    env: dict[str, str]
    container: Container | None = None


class Launch(NamedTuple):
    """The processes of one attempt on this node."""

    starts: list[Start]
    folder: str
    script: str = ""  # a file that only this attempt needs
    job: ScriptJob | None = None  # of a batch script

    @property
    def containers(self) -> list[Container]:
        return [start.container for start in self.starts if start.container]
