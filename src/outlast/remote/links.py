"""What a project on a laptop remembers of its runs on login nodes, so that later commands find them."""

import dataclasses
import hashlib
import os
from dataclasses import field
from typing import Optional

from ..base.errors import OutlastError
from ..base.io import records
from ..base.io.records import Json
from ..base.structs import struct
from ..protocol.codec import Record
from ..provenance.files import is_within
from ..rundir.folder import DEFAULT_PARENT, TRIAL_SUFFIX, RunFolder

NOTES = os.path.join(DEFAULT_PARENT, ".remote")  # no run's name begins with a dot


@struct
class Login(Record):
    """How a site is reached."""

    site_name: str
    host: str
    dir: str
    python: str
    pass_env: list[str]


@struct
class RunLink(Record):
    """One run on a login node. Its paths are from the project's root."""

    project: str  # what the login node knows the project by. It stays when the folder is moved
    root: str
    login: Login
    folder: str
    cwd: str
    used_at: float
    request: Json = field(default_factory=dict)  # what `retry` needs to send the same files
    given_dir: str | None = None  # the site's `dir`, as it is written
    default_dir: str | None = None  # under the home folder, where it has none
    site_files: list[str] = field(default_factory=list)  # in which the site may be defined


class Project:
    """The folder that is copied to the site's `dir`."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.links = sorted(self._read_links(), key=lambda link: -link.used_at)
        self.name = self.links[0].project if self.links else root

    @classmethod
    def around(cls, folder: str) -> Optional["Project"]:
        """The nearest that has been sent before, within this git repository."""
        while not _has_links(folder):
            if os.path.exists(os.path.join(folder, ".git")) or holds_the_home_folder(os.path.dirname(folder)):
                return None
            folder = os.path.dirname(folder)
        return cls(folder)

    def name_of(self, path: str) -> str:
        """From the root. A path that is outside stays whole."""
        path = os.path.abspath(path)
        return os.path.relpath(path, self.root) if path == self.root or is_within(path, self.root) else path

    def make_notes(self) -> str:
        notes = os.path.join(self.root, NOTES)
        if not os.path.isdir(os.path.join(notes, "runs")):
            records.make_folders(os.path.join(notes, "runs"))
            records.replace_file(os.path.join(notes, ".gitignore"), b"*\n")
        return notes

    def save(self, link: RunLink) -> None:
        name = hashlib.sha256(os.fsencode(f"{link.login.site_name}\0{link.folder}")).hexdigest()[:16]
        records.replace_file(os.path.join(self.make_notes(), "runs", name), records.encode(link.to_json()), 0o600)

    def link_of(self, path: str) -> RunLink | None:
        """Of the run in this folder, unless that has been run on this machine since."""
        link = next((link for link in self.links if link.folder == self.name_of(path)), None)
        return link if link and link.used_at > _last_used(path) else None

    def _read_links(self) -> list[RunLink]:
        """Those that came along in a copy of the folder are the original's."""
        folder = os.path.join(self.root, NOTES, "runs")
        names = [name for name in os.listdir(folder) if name[0] != "."] if os.path.isdir(folder) else []
        links = [RunLink.from_json(data) for name in names for data in records.Tail(os.path.join(folder, name)).read()]
        return [link for link in links if not _has_links(link.root) or os.path.samefile(link.root, self.root)]


def holds_the_home_folder(folder: str) -> bool:
    return is_within(os.path.join(os.path.realpath(os.path.expanduser("~")), ""), folder)


def _has_links(folder: str) -> bool:
    runs = os.path.join(folder, NOTES, "runs")
    return os.path.isdir(runs) and os.stat(runs).st_uid == os.getuid() and bool(os.listdir(runs))


def choose_link(project: Project, given: str | None) -> RunLink | None:
    """The run that a command with this --dir means, or None for one on this machine. The one that ran last wins."""
    if given is None:
        return _newest(project)
    site_name, _, name = given.rpartition(":")
    if on_the_site := [link for link in project.links if link.login.site_name == site_name]:
        folder = name if os.sep in name else os.path.join(DEFAULT_PARENT, name)
        unknown = dataclasses.replace(on_the_site[0], folder=folder, request={})
        return next((link for link in on_the_site if _answers_to(project, link, name)), unknown)
    for link in project.links:
        if is_within(given, link.login.dir):  # as --json prints it
            return choose_link(project, f"{link.login.site_name}:{os.path.relpath(given, link.login.dir)}")
        if _answers_to(project, link, given) and link.used_at > _last_used(os.path.join(project.root, link.folder)):
            return link
    return None


def login_for(project: Project, link: RunLink) -> Login:
    """As it was, unless the site now names another way to the same `dir`, as after its login node has died."""
    files = [path for name in link.site_files if os.path.exists(path := os.path.join(project.root, name))]
    if all(os.stat(path).st_mtime < link.used_at for path in files):
        return link.login
    from .starting import login_as_edited

    return login_as_edited(project, link)


def _newest(project: Project) -> RunLink | None:
    here = os.path.join(os.getcwd(), "")
    in_reach = [link for link in project.links if is_within(here, os.path.normpath(f"{project.root}/{link.cwd}"))]
    trials = {link.folder + TRIAL_SUFFIX for link in in_reach}  # which never hide their real runs
    in_reach = [link for link in in_reach if link.folder not in trials]
    try:
        local = _last_used(RunFolder.newest().path)
    except OutlastError:
        local = 0.0
    return in_reach[0] if in_reach and in_reach[0].used_at > local else None


def _answers_to(project: Project, link: RunLink, given: str) -> bool:
    recipes = [*link.request.get("recipes", ()), link.request.get("commands") or ""]
    if given in map(os.path.basename, [link.folder, *recipes]):
        return True
    return project.name_of(given) in (link.folder, *recipes)


def _last_used(run_folder: str) -> float:
    leases = RunFolder(run_folder).leases
    return os.stat(leases).st_mtime if os.path.isdir(leases) else 0.0
