"""From a script to the user's files that it runs: the programs and settings that it names, and what those import."""

from __future__ import annotations

import functools
import glob
import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from . import files, python, shell, variables
from .files import FileVersion
from .lookups import Lookups
from .shell import UNKNOWN, Role, Word

_PROGRAMS = "py|sh|bash|zsh|sbatch|slurm|[Rr]|jl|m|pl|rb|js|lua|jar|ipynb|sql|awk|smk|nf|c|cc|cpp|cu|f90|go|rs|java"
_SETTINGS = "ya?ml|toml|ini|cfg|conf|json|jsonnet|gin|env|properties"
_IMAGES = "sif|simg|sqsh"
_COUNTS = re.compile(rf"[^\n]*\.({_PROGRAMS}|{_SETTINGS}|{_IMAGES})")
_IS_SETTINGS, _IS_IMAGE = re.compile(rf".*\.({_SETTINGS})"), re.compile(rf".*\.({_IMAGES})")
_IS_SHELL = re.compile(r".*\.(sh|bash|zsh|sbatch|slurm|env)|.*/\.?[^./]+")
_MAY_BE_A_BINARY = re.compile(r"\./[^/]+|(.*/)?(bin|build)/(.*/)?[^./]+")
_VARIABLE = re.compile(r"\$(?:\{([A-Za-z_]\w*|\d)(?:\[[^]}]*\]|:?[-=]([^{}]*))?\}|([A-Za-z_]\w*|\d)|\{[^}]*\}|[@*]?)")
_BUILTINS = frozenset(("echo", "printf", "test", "[", "[[", "true", "false", ":", "exit", "set", "read", "wait", "fi"))
_MOST_READINGS = 256  # of one word whose variables have several values


class TaskPlace(NamedTuple):
    """Where an attempt runs, and what its variables hold."""

    project: str  # the recipe's folder
    workdir: str
    run_folder: str  # whose files are outlast's and the tasks' own
    values: Mapping[str, str]


class Scan:
    """Reads each file afresh, and keeps it as it was read."""

    def __init__(
        self, place: TaskPlace, outputs: Iterable[str] = (), note: Callable[[str], None] | None = None
    ) -> None:
        """`outputs` never count. `note` is told of each path before that is used, in case its mount hangs."""
        self._place, self._note = place, note
        self._assigned: dict[str, list[str]] = {}  # by the scripts
        self._outputs = {os.path.normpath(os.path.join(place.workdir, path)) for path in outputs}
        self._unread: deque[tuple[FileVersion, list[str], list[str]]] = deque()
        self.code: dict[str, FileVersion] = {}  # by path
        self.settings: dict[str, FileVersion] = {}
        self.absent: list[str] = []  # settings files that are named, and not there yet
        self.variables: set[str] = set()
        self.lookups = Lookups()
        self.considered: set[str] = set()  # every path that might have counted

    def add_script(self, text: str) -> None:
        self._follow_shell(text, self._place.workdir, [self._place.workdir])
        while self._unread:
            file, folders, roots = self._unread.popleft()
            if file.is_python:
                self._follow_python(file, folders, roots)
            elif _IS_SHELL.fullmatch(file.path) and b"\0" not in file.content:
                self._follow_shell(file.content.decode(errors="replace"), os.path.dirname(file.path), folders)
            elif file.path in self.settings:
                self.variables.update(variables.read_by_python(file.content.decode(errors="replace")))
        for path in self._outputs:
            self.code.pop(path, None)
            self.settings.pop(path, None)

    # Shell scripts

    def _follow_shell(self, text: str, home: str, folders: list[str]) -> None:
        """`home` holds the script. `folders` are where relative names are looked for, the working folder first."""
        script, outer = shell.parse(text), []
        self.variables.update(script.variables)
        for word in script.words:
            if word.role is Role.SUBSHELL_START:
                outer.append(folders)
            elif word.role is Role.SUBSHELL_END:
                folders = outer.pop() if outer else folders
            elif word.role is Role.VALUE:
                known = self._assigned.get(word.variable, [])
                self._assigned[word.variable] = [*self._readings(word.text), *known][:_MOST_READINGS]
            elif word.role is Role.FOLDER:
                folders = [*self._paths(self._readings(word.text)[0], home, folders)[:1], *folders]
            else:
                self._follow_word(word, home, folders)
        for name in script.imports:
            self._import(name, folders, self._roots(folders[:1], folders))

    def _follow_word(self, word: Word, home: str, folders: list[str]) -> None:
        for text in self._readings(word.text):
            if word.role is Role.OUTPUT:
                self._outputs.update(self._paths(text, home, folders)[:1])
            elif word.role in (Role.MODULE, Role.INSTALLED_MODULE):
                roots = self._roots(folders[:1] if word.role is Role.MODULE else [], folders)
                self._import(f"{text}.__main__", folders, roots)
            elif word.role is Role.FILE or _COUNTS.fullmatch(text):
                self._add_named(text, home, folders)
            elif _MAY_BE_A_BINARY.fullmatch(text) or (word.role is Role.COMMAND and "/" in text):
                self._add_executable(self._paths(text, home, folders), folders)
            elif word.role is Role.COMMAND and text not in _BUILTINS:
                self._add_executable((os.path.join(each, text) for each in self._own_path(home, folders)), folders)
            if " " in text and _VARIABLE.fullmatch(word.text):  # a parameter may hold a whole command
                for part in filter(_COUNTS.fullmatch, text.split()):
                    self._add_named(part, home, folders)

    def _readings(self, text: str) -> list[str]:
        """What the word may be once its variables are replaced, the latest assignment first."""
        if "$" not in text:
            return [text]
        choices: list[list[str]] = []
        end = 0
        for found in _VARIABLE.finditer(text):
            choices += [text[end : found.start()]], self._values(found[1] or found[3] or "", found[2])
            end = found.end()
        choices.append([text[end:]])
        return list(map("".join, itertools.islice(itertools.product(*choices), _MOST_READINGS)))

    def _values(self, name: str, default: str | None) -> list[str]:
        if name in self._assigned:
            return self._assigned[name]
        if value := self._place.values.get(name):
            return [value]
        if default is not None:
            return self._readings(default)
        return [self._place.run_folder if name.startswith("OUTLAST_") else UNKNOWN]

    def _paths(self, text: str, home: str, folders: list[str]) -> list[str]:
        """Where that name may be. An unknown folder at its start is most often the script's own, or the project."""
        if text.startswith(UNKNOWN):
            text, folders = "." + text.removeprefix(UNKNOWN), [home, *folders, self._place.project]
        if UNKNOWN in text or "\0" in text:
            return []
        if text.startswith("~/"):
            text = self._place.values.get("HOME", "") + text[1:]
        return list(dict.fromkeys(os.path.normpath(os.path.join(folder, text)) for folder in folders))

    def _before_looking_at(self, path: str) -> None:
        self.considered.add(path)
        if self._note:
            self._note(path)

    def _listed_in(self, variable: str) -> list[str]:
        lists = self._assigned.get(variable, [self._place.values.get(variable, "")])
        return [entry for entry in lists[0].split(":") if entry and entry != UNKNOWN]

    def _own_path(self, home: str, folders: list[str]) -> list[str]:
        """The project's folders on the PATH."""
        own = _within(tuple(self._listed_in("PATH")), self._place.project)
        return [path for entry in own for path in self._paths(entry, home, folders)[:1]]

    def _add_named(self, text: str, home: str, folders: list[str]) -> None:
        paths = self._paths(text, home, folders)
        if paths and "*" in text and not text.endswith(".json"):  # those would be results more often than settings
            self._before_looking_at(paths[0])
            for path in self.lookups.matches(paths[0])[:_MOST_READINGS]:
                self._add(path, folders)
        elif not any(self._add(path, folders) for path in paths):
            self.absent += filter(_IS_SETTINGS.fullmatch, paths[:1])

    def _add_executable(self, paths: Iterable[str], folders: list[str]) -> None:
        for path in paths:
            self._before_looking_at(path)
            if self.lookups.is_executable(path) and self._add(path, folders):
                return

    def _add(self, path: str, folders: list[str], roots: list[str] | None = None) -> bool:
        """Whether the search for this file is over, since it is there."""
        if path in self.code or path in self.settings or path in self._outputs:
            self.considered.add(path)
            return True
        self._before_looking_at(path)
        if not self._is_the_users(path):
            return self.lookups.is_file(path)
        if (file := self.lookups.read(path)) is None:
            return False
        (self.settings if _IS_SETTINGS.fullmatch(path) else self.code)[path] = file
        own = os.path.dirname(self.lookups.real_path(path)) if file.is_python and not roots else ""
        self._unread.append((file, folders, roots or (self._roots([own], folders) if own else [])))
        return True

    def _is_the_users(self, path: str) -> bool:
        """A file such as ~/.bashrc belongs to the login, and not to the project."""
        place, (folder, name) = self._place, os.path.split(path)
        if files.is_within(path, place.run_folder) or (name.startswith(".") and folder == place.values.get("HOME")):
            return False
        return bool(_IS_IMAGE.fullmatch(path)) or not files.is_installed(path, place.project)

    # Python modules

    def _roots(self, first: list[str], folders: list[str]) -> list[str]:
        """Where to look for imports: as Python does, and then where an editable install of the project would be."""
        project = self._place.project
        listed = [path for entry in self._listed_in("PYTHONPATH") for path in self._paths(entry, project, folders)[:1]]
        above = [parent for folder in first for parent in _parents(folder, project)]
        return list(dict.fromkeys([*first, *listed, *above, project, os.path.join(project, "src")]))

    def _follow_python(self, file: FileVersion, folders: list[str], roots: list[str]) -> None:
        module, home = file.module, os.path.dirname(file.path)
        self.variables.update(module.variables)
        bases = [home, os.path.dirname(home), *folders]
        added = [path for text in module.folders for path in self._paths(text, home, bases)]
        self.considered.update(added)
        roots = list(dict.fromkeys([*roots, *filter(self.lookups.is_folder, added)]))
        for name in module.imports:
            absolute = name.lstrip(".")
            if levels := len(name) - len(absolute):
                package = os.path.normpath(os.path.join(home, *[".."] * (levels - 1)))
                self._add_package(package, absolute.split("."), folders, roots)
            else:
                self._import(name, folders, roots)
        for text in module.programs:
            any(self._add(path, folders) for path in self._paths(text, home, [*folders, home]))

    def _import(self, name: str, folders: list[str], roots: list[str]) -> None:
        top, *rest = name.split(".")
        for root in roots if top and "/" not in name else ():
            self._before_looking_at(path := os.path.join(root, top))
            if self.lookups.is_folder(path) and self._add_package(path, rest, folders, roots):
                return
            if self._add(f"{path}.py", folders, roots):
                return

    def _add_package(self, folder: str, parts: list[str], folders: list[str], roots: list[str]) -> bool:
        """Adds the package, and each module on the way down these parts of a name. Returns whether there was any."""
        is_found = self._add(os.path.join(folder, "__init__.py"), folders, roots)
        if parts == [python.ALL]:
            modules = self.lookups.matches(os.path.join(glob.escape(folder), "*.py"))
            return sum(self._add(path, folders, roots) for path in modules) > 0
        if not parts:
            return is_found
        path = os.path.join(folder, parts[0])
        if self.lookups.is_folder(path) and self._add_package(path, parts[1:], folders, roots):
            return True
        return self._add(f"{path}.py", folders, roots) or is_found


@functools.lru_cache(64)
def _within(entries: tuple[str, ...], project: str) -> list[str]:
    """Those that are relative or in the project, and are no part of an installed environment."""
    own = (each for each in entries if not each.startswith("/") or files.is_within(f"{each}/", project))
    return [each for each in own if not files.is_installed(os.path.join(project, each, "program"), project)]


def _parents(folder: str, project: str) -> Iterator[str]:
    while files.is_within(folder := os.path.dirname(folder), project) and folder != project:
        yield folder
