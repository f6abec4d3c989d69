"""A snapshot says what the journal says, and one that cannot be trusted costs only time."""

import enum
import io
import json
import os
import pickle
import random
from array import array
from collections import deque

import pytest
from fake_site import stage
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st
from subjects.engine_properties import play

from outlast.base.compact import idlist, paged
from outlast.base.compact.idlist import IdList
from outlast.base.compact.paged import PageCache, Paged
from outlast.base.io import records
from outlast.core.scheduling.ready import TaskLine
from outlast.protocol import facts
from outlast.rundir.folder import FORMAT, RunFolder
from outlast.store import archive, snapshot
from outlast.store.history import History
from outlast.store.replay import read_state
from outlast.store.unpickling import load_records


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(idlist, "PAGE", 4)
    monkeypatch.setattr(paged, "PAGE", 4)
    monkeypatch.setattr(paged, "MOST_RECENT", 5)


def spelt_out(value, seen):
    """Plain data that is equal for equal states, down to which of their entities are one and the same."""
    if isinstance(value, str | bytes | bytearray | int | float | array | enum.Enum | None):
        return value
    if isinstance(value, dict | Paged):
        return [(spelt_out(key, seen), spelt_out(each, seen)) for key, each in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, list | tuple | deque | IdList):
        return [spelt_out(each, seen) for each in value]
    if type(value).__eq__ is object.__eq__ and seen.setdefault(value, count := len(seen)) != count:
        return seen[value]
    names = getattr(value, "__slots__", None) or vars(value)
    return {name: spelt_out(getattr(value, name), seen) for name in names if name != "_needing"}


def story(folder):
    history = History(folder)
    attempts = [history.attempts(task) for task in range(len(history.state.ids))]
    told = history.milestones, history.health_notes, history.sessions, history.latest_failures()
    return spelt_out([history.state, read_state(folder)[0], attempts, *told], {})


def story_of_the_journal_alone(folder):
    os.rename(folder.snapshot, aside := folder.snapshot + "-aside")
    try:
        return story(folder)
    finally:
        os.replace(aside, folder.snapshot)


def assert_the_snapshot_serves(folder):
    """In place of all of the journal before it."""
    assert read_state(folder)[1].bytes_read < sum(each.stat().st_size for each in os.scandir(folder.journal))
    assert story(folder) == story_of_the_journal_alone(folder)


def write_with_snapshots(path, batches, chance):
    folder = RunFolder.create(str(path))
    records.append_to(f"{folder.leases}/latest", b".")
    for place, batch in enumerate(batches):
        records.append_to(folder.segment(1), records.encode(batch))
        if place == len(batches) // 2 or chance.random() < 3 / len(batches):
            archive.update(folder)
    return folder


@pytest.mark.usefixtures("small_pages")
def test_snapshots_at_any_line_of_any_run_change_nothing(tmp_path):
    header = facts.LeaseOpened(FORMAT, 1, facts.Position(), 0).to_json()
    for seed in range(12):
        batches = [[header], *([json.loads(line)] for line in play(seed).journal)]
        assert_the_snapshot_serves(write_with_snapshots(tmp_path / str(seed), batches, random.Random(seed)))


@pytest.mark.usefixtures("small_pages")
@pytest.mark.parametrize("sample", ["1", "1-interrupted"])
def test_and_so_of_what_the_first_release_wrote(sample, tmp_path):
    batches = records.Tail(str(ROOT / "tests/samples" / sample / "run/journal/1.jsonl")).read_all()
    assert_the_snapshot_serves(write_with_snapshots(tmp_path / "run", batches, random.Random(0)))


@pytest.mark.usefixtures("small_pages")
def test_coordinators_that_start_from_snapshots_see_a_run_through_an_outage_and_a_bad_node(fake):
    fake.start(stage(tasks=120, retries=1))
    fake.wait(20)
    is_out = fake.for_a_while(40)
    fake.cause_of = lambda _, __, node: "transient" if is_out() else "error" if node == "n2" else None
    for _ in range(3):
        fake.wait(25)
        archive.update(fake.folder)
        fake.wait(3)
        assert_the_snapshot_serves(fake.folder)
        fake.kill_coordinator()
        fake.seat_coordinator()
    assert fake.finish().counts.succeeded == 120
    attempts = History(fake.folder).latest_failures()
    assert any(each.is_excused for each in attempts) and any(each.is_refunded for each in attempts)
    assert_the_snapshot_serves(fake.folder)


@pytest.fixture
def finished(fake, small_pages):
    fake.cause_of = lambda task_id, attempt, _: "error" if attempt == 1 and "7" in task_id else None
    fake.run(stage(tasks=30, retries=1))
    archive.update(fake.folder)
    return fake.folder


def test_damage_anywhere_in_a_snapshot_changes_nothing(finished):
    whole, truth = records.read_file(finished.snapshot), story(finished)
    for place in [*range(0, 600, 50), *range(4096, len(whole), len(whole) // 40)]:
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            records.replace_file(finished.snapshot, damaged)
            assert story(finished) == truth, place
    records.replace_file(finished.snapshot, whole[:4100] + bytes(50) + whole[4150:])
    archive.update(finished)
    assert snapshot.SnapshotFile(finished).timeline().ended[0]


def test_a_snapshot_that_is_ahead_of_its_journal_is_passed_over(finished):
    with open(finished.segment(1), "r+b") as segment:
        lines = segment.readlines()
        segment.truncate(sum(map(len, lines[: len(lines) // 2])))
    assert not History(finished).state.ending and story(finished) == story_of_the_journal_alone(finished)
    records.append_to(finished.segment(1), records.encode([facts.Noted("x" * 50_000).to_json()]))
    assert story(finished) == story_of_the_journal_alone(finished)


def test_a_snapshot_of_lines_that_a_later_coordinator_has_disowned_is_passed_over(finished):
    with open(finished.segment(1), "rb") as segment:
        accepted = facts.Position(1, sum(map(len, segment.readlines()[:-4])))
    records.append_to(finished.segment(2), records.encode([facts.LeaseOpened(FORMAT, 2, accepted, 0).to_json()]))
    records.append_to(f"{finished.leases}/latest", b".")
    assert story(finished) == story_of_the_journal_alone(finished)
    assert read_state(finished)[1].bytes_read > accepted.offset


def test_a_snapshot_that_other_code_wrote_is_passed_over(finished, monkeypatch):
    assert not read_state(finished)[1].bytes_read
    monkeypatch.setattr(snapshot, "code_checksum", lambda: 0)
    assert read_state(finished)[1].bytes_read


def test_a_process_whose_code_was_replaced_under_it_leaves_no_snapshot(finished, monkeypatch):
    os.unlink(finished.snapshot)
    monkeypatch.setattr(snapshot, "LOADED_AT", 0)
    snapshot.code_checksum.cache_clear()
    with pytest.raises(snapshot.SnapshotError, match="replaced"):
        archive.update(finished)
    assert not os.path.exists(finished.snapshot)


def test_pages_that_are_read_out_of_order_are_not_unpacked_again_and_again():
    def unpacked(order):
        cache, pages = PageCache(), []
        for page in order:
            cache.get(page, lambda number: pages.append(number) or [number])
        return len(pages)

    in_order = [page for page in range(1000) for _ in range(100)]
    assert unpacked(in_order * 3) == 3000  # so it has stayed small
    assert unpacked(random.Random(0).sample(in_order, len(in_order))) < 5000


@pytest.mark.parametrize("thing", [os.getcwd, RunFolder, json.JSONDecoder, records.replace_file])
def test_a_snapshot_can_hold_nothing_but_records(thing):
    with pytest.raises(pickle.UnpicklingError, match="not one of a run's records"):
        load_records(io.BytesIO(pickle.dumps(thing)))


IDS = st.lists(st.text(st.characters(exclude_characters="\0", exclude_categories=()), max_size=3), max_size=12)


@given(st.lists(IDS, max_size=4), st.text(max_size=1), st.integers(0, 20), st.integers(0, 20))
def test_an_id_list_is_a_list(parts, text, start, stop):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(idlist, "PAGE", 4)
        ids, plain = IdList(), []
        for place, part in enumerate(parts):
            ids.extend(IdList(part) if place % 2 == 0 else part)
            plain += part
        assert list(ids) == plain == [ids[place] for place in range(-len(ids), 0)]
        assert list(ids.between(start, stop)) == plain[start:stop] == ids[start:stop]
        assert list(ids.holding(text)) == [place for place, each in enumerate(plain) if text in each]


@given(
    st.lists(
        st.tuples(st.integers(0, 30), st.none() | st.dictionaries(st.text(max_size=2), st.integers())), max_size=80
    )
)
def test_a_paged_mapping_is_a_dict(changes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paged, "PAGE", 4)
        patch.setattr(paged, "MOST_RECENT", 3)
        own, plain = Paged(), {}
        for task, value in changes:
            if value is None:
                assert own.pop(task, None) == plain.pop(task, None)
            else:
                own[task] = plain[task] = value
            assert list(own.items()) == sorted(plain.items()) and len(own) == len(plain)
        assert pickle.loads(pickle.dumps(own)) == plain


@given(st.lists(st.tuples(st.sampled_from(["append", "appendleft", "popleft"]), st.integers(0, 99))))
def test_a_task_line_is_a_deque(moves):
    own, plain = TaskLine(), deque()
    for move, task in moves:
        if move != "popleft":
            getattr(own, move)(task), getattr(plain, move)(task)
        elif plain:
            assert own.popleft() == plain.popleft()
        assert list(own) == list(plain) and len(own) == len(plain)
