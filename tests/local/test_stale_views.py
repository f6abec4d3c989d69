"""A run folder as another NFS client may see it for a moment. These are stand-ins; `tests/nfs` has the real thing."""

import threading
import time

import pytest
from testbed import until

from outlast.base.errors import OutlastError
from outlast.store import journal
from outlast.store.replay import read_state

RECIPE = "stages: {t: {matrix: {i: [1, 2, 3]}, run: mark done}}"


def test_a_newest_segment_that_is_hidden_is_not_disowned(project, monkeypatch):
    project.recipe(RECIPE)
    project.run("--only", "i=1")
    project.run()
    newest = project.path / ".outlast/r/journal/2.jsonl"
    hidden = newest.rename(project.path / "hidden")
    assert "cannot be seen from here" in project.run(code=2).stderr
    monkeypatch.setattr(journal, "SHOWS_WITHIN", 0)
    with pytest.raises(OutlastError, match="cannot be seen"):  # as a coordinator that takes over reads it
        read_state(project.folder, up_to=2)
    hidden.rename(newest)
    project.run()
    project.assert_each_done_once(3)


@pytest.mark.parametrize("line", [0, 2, -1])
def test_zeros_in_the_journal_are_read_again_and_are_damage_only_if_they_stay(project, monkeypatch, line):
    project.recipe(RECIPE)
    project.run()
    path = project.path / ".outlast/r/journal/1.jsonl"
    whole = path.read_bytes()
    lines = whole.splitlines(keepends=True)
    lines[line] = lines[line][:10] + bytes(len(lines[line]) - 20) + lines[line][-10:]
    path.write_bytes(b"".join(lines))

    def fill_in(_seconds):
        with open(path, "r+b") as file:
            file.write(whole)

    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", fill_in)
        state, reader = read_state(project.folder, up_to=1)
    assert reader.position.offset == len(whole) and state.ending
    if line >= 0:
        path.write_bytes(b"".join(lines))
        monkeypatch.setattr(journal, "SHOWS_WITHIN", 0)
        with pytest.raises(OutlastError, match="is damaged"):
            read_state(project.folder)


def test_an_executor_outlasts_a_disk_that_is_full_for_a_moment(project, flaky):
    def mend_once_it_has_been_met():
        until(lambda: (project.path / "ready").exists())
        with flaky.failing("ENOSPC"):
            project.touch("full")
            until(lambda: (project.path / "submitted").exists())
            time.sleep(2)  # the length of the fault

    fault = threading.Thread(target=mend_once_it_has_been_met)
    fault.start()
    project.python("""
        import os, outlast
        with outlast.Executor(reuse=True) as executor:
            assert executor.submit(abs, -1).result() == 1
            os.system("touch ready; await full")
            futures = [executor.submit(abs, -number) for number in range(20)]
            os.system("touch submitted")
            futures.append(executor.submit(len, bytes(3_000_000)))
            assert [each.result() for each in futures] == [*range(20), 3_000_000]
    """)
    fault.join()
