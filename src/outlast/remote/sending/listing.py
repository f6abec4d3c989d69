"""The files of a project: those that git does not ignore, or else all in its folder."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ...base.errors import OutlastError
from ...base.text import last_lines
from ...recipe.code import ask_git
from ...rundir.folder import DEFAULT_PARENT

_NEVER_SENT = (DEFAULT_PARENT, ".git", "__pycache__")
# What shows a folder to be a Python environment, which is for this machine only, or a run.
_MARKS = (("pyvenv.cfg",), ("conda-meta",), ("run.json", "journal", "leases"))


def is_never_sent(folder: str) -> bool:
    if os.path.basename(folder) in _NEVER_SENT:
        return True
    return any(all(os.path.exists(os.path.join(folder, name)) for name in marks) for marks in _MARKS)


def project_paths(root: str) -> Iterator[str]:
    """Whole paths, of files, links and empty folders."""
    if not _is_in_git(root):
        return walk(root)
    listed = _git_names(root, "--cached", "--others", "--exclude-standard")
    # An ignored folder that is empty is most likely for tasks to write in. One with data must not seem to be there.
    untracked = (name for name in _git_names(root, "--others", "--directory") if name.endswith("/"))
    return _expand(root, listed, [name for name in untracked if _holds_no_file(os.path.join(root, name))])


def walk(folder: str, follows_links: bool = False, above: tuple[str, ...] = ()) -> Iterator[str]:
    """`follows_links` is for a folder that a recipe names, of which even what git ignores is wanted."""
    entries, real = list(os.scandir(folder)), os.path.realpath(folder)
    if real in above:  # a link leads back up
        return
    if not entries:
        yield folder
    for entry in entries:
        if not entry.is_dir(follow_symlinks=follows_links):
            yield entry.path
        elif is_never_sent(entry.path):
            continue
        elif not follows_links and os.path.exists(os.path.join(entry.path, ".git")):
            yield from project_paths(entry.path)
        else:
            yield from walk(entry.path, follows_links, (*above, real))


def _expand(root: str, names: list[str], empty_folders: list[str]) -> Iterator[str]:
    for name in names:
        path = os.path.join(root, name.rstrip("/"))
        if os.path.isdir(path) and not os.path.islink(path):  # a submodule, or another repository
            yield from project_paths(path) if os.path.exists(os.path.join(path, ".git")) else ()
        else:
            yield path
    yield from (os.path.normpath(top) for name in empty_folders for top, _, _ in os.walk(os.path.join(root, name)))


def _holds_no_file(folder: str) -> bool:
    return not any(files for _, _, files in os.walk(folder))


def _is_in_git(root: str) -> bool:
    """Not if the repository around it ignores it, as one for a home folder's settings does."""
    folder = root
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            return False
        folder = os.path.dirname(folder)
    return folder == root or ask_git(folder, "check-ignore", "-q", root).returncode != 0


def _git_names(root: str, *options: str) -> list[str]:
    answer = ask_git(root, "ls-files", "-z", *options)
    if answer.returncode:  # sending the whole folder instead could send secrets that git ignores
        said = " ".join(last_lines(answer.stderr, 1))
        raise OutlastError(
            f"git cannot list the files of {root} ({said}). Fix that, or name them in the recipe's `code`."
        )
    return [os.fsdecode(name) for name in answer.stdout.split(b"\0") if name]
