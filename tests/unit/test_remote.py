"""The channel to a login node, and the project's copy there, without ssh."""

import os
import shutil
import socket
import tempfile
import threading
from collections import deque
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.agent.staging.file_server import send_file
from outlast.base.errors import OutlastError
from outlast.base.io.channel import GREETING, Channel, ChannelClosedError
from outlast.protocol import remote
from outlast.recipe.load import Recipes
from outlast.recipe.sites import find_site
from outlast.remote.host.receiving import Receiver
from outlast.remote.sending.comparison import compare
from outlast.remote.sending.selection import select
from outlast.rundir.project_copy import NOTES, ProjectCopy


@given(st.binary(max_size=30), st.lists(st.tuples(st.text(max_size=5), st.binary(max_size=300), st.integers(0, 2))))
def test_messages_arrive_whole_after_any_chatter_and_between_pings(chatter, parts):
    ours, theirs = socket.socketpair()
    receiver = Channel(ours.detach(), os.open(os.devnull, os.O_WRONLY), remote.decode, patience=60)
    sender = Channel(-1, theirs.fileno(), remote.decode, patience=60)
    receiver.listen()

    def send():
        with theirs:
            sender.write(chatter + GREETING)
            for name, data, pings in parts:
                sender.write(b"\n" * pings)
                sender.send(remote.FilePart(name, True), data)

    threading.Thread(target=send).start()
    assert [receiver.receive() for _ in parts] == [(remote.FilePart(name, True), data) for name, data, _ in parts]
    with pytest.raises(ChannelClosedError):
        receiver.receive()


class Queue(deque):
    def send(self, message, payload=b""):
        self.append((message, payload))

    receive = deque.popleft


def send(here, there):
    selection, receiver = select(str(here), [], Recipes(), []), Receiver(ProjectCopy(str(there)), lambda name: False)
    held = receiver.held_files({name: file.stamp.size for name, file in selection.files.items()})
    changes, parts = compare(str(here), selection, held), Queue()
    assert not changes.conflicts
    for file in changes.put:
        if file.kind is remote.FileKind.LINK:
            parts.send(remote.FilePart(file.path, True), os.fsencode(os.readlink(here / file.path)))
        else:
            send_file(parts, str(here / file.path), file.path)
    update = remote.Update(changes.put, changes.deleted, changes.same, sorted(selection.folders), [], None)
    receiver.update(update, parts, "prepared")
    return len(changes.put) + len(changes.deleted)


def contents(root):
    paths = (path for path in root.rglob("*") if ".outlast" not in path.parts and (path.is_symlink() or path.is_file()))
    return {
        path.relative_to(root): os.readlink(path) if path.is_symlink() else (path.read_text(), os.access(path, os.X_OK))
        for path in paths
    }


def edit(root, name, kind, text):
    """Whatever is in its way goes, so that a file, a link and a folder take each other's places."""
    path = root / name
    for each in (*reversed(path.parents), path):
        if root in each.parents and (each.is_symlink() or each.is_file()):
            each.unlink()
    shutil.rmtree(path, ignore_errors=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "link":
        path.symlink_to(text)
    elif kind == "folder":
        path.mkdir()
    elif kind != "gone":
        path.write_text(text)
        path.chmod(0o755 if kind == "program" else 0o644)


NAMES = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
EDITS = st.tuples(
    NAMES, st.sampled_from(["file", "program", "link", "folder", "gone"]), st.sampled_from(["a", "b", "a/b"])
)


@settings(max_examples=300)
@given(st.lists(st.lists(EDITS, max_size=4), max_size=4))
def test_after_any_edits_the_copy_is_the_project_and_keeps_its_own_files(rounds):
    with tempfile.TemporaryDirectory() as folder:
        here, there = Path(folder, "here"), Path(folder, "there")
        here.mkdir()
        (there / NOTES).mkdir(parents=True)
        (there / "own").write_text("theirs")
        for edits in rounds:
            for each in edits:
                edit(here, *each)
            send(here, there)
            assert contents(there) == contents(here) | {Path("own"): ("theirs", False)}
            assert send(here, there) == 0


@pytest.mark.parametrize(
    "host", ["hpc", "me@hpc.example.org", "me@10.0.0.1", "me@::1", "ssh://me@hpc:2222", "me@corp@hpc"]
)
def test_a_login_is_a_host_as_ssh_names_it(host):
    assert find_site(f"slurm:{host}", {}).login == host


@pytest.mark.parametrize("host", ["", "-oProxyCommand=x", "me@hpc:2222", "hpc:/scratch", "hpc -p 22"])
def test_what_is_no_host_is_refused(host):
    with pytest.raises(OutlastError, match="is not a host"):
        find_site(f"slurm:{host}", {})
