"""What one worker has read in its life. It may keep any of that in memory, so it all counts for later attempts."""

from __future__ import annotations

from ...protocol.provenance import SPOILED, Manifest
from ...protocol.worker import FilesRead
from ...provenance import files, variables

FILES_TO_A_MANIFEST = 32  # so that one more file makes only one small manifest anew


class WorkerReads:
    """Gathers a worker's reports into manifests."""

    def __init__(self) -> None:
        self._files: dict[str, str] = {}
        self._variables: set[str] = set()
        self._manifests: list[Manifest] | None = []
        self._written: set[str] = set()
        self._untold: list[str] = []
        self.is_incomplete = False

    def take(self, report: FilesRead) -> None:
        if report.starts_over:
            self._files, self._variables, self.is_incomplete = {}, set(), False
        for path, digest in report.files.items():
            self._files[path] = digest if self._files.get(path, digest) == digest else SPOILED
        self._variables.update(name for name in report.variables if not variables.is_incidental(name))
        self._written.update(report.written)
        self._untold += report.written
        self.is_incomplete |= report.is_incomplete
        self._manifests = None

    def take_written(self) -> list[str]:
        """The files that it has written since the last call."""
        untold, self._untold = self._untold, []
        return untold

    def manifests(self, project: str, own_variables: set[str]) -> list[Manifest]:
        """`own_variables` are set by the recipe, and so do not come from the user's environment."""
        if self._manifests is None:
            read = [
                (files.name_in(project, path), each) for path, each in self._files.items() if path not in self._written
            ]
            parts = (dict(read[at : at + FILES_TO_A_MANIFEST]) for at in range(0, len(read), FILES_TO_A_MANIFEST))
            self._manifests = [Manifest.of(part, {}, []) for part in parts]
            if names := sorted(self._variables - own_variables):
                self._manifests.append(Manifest.of({}, {}, names))
        return self._manifests
