"""Starting a run, following it to its end, and cancelling it."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Optional

from ..base.backoff import WHEN_WORK_WAITS
from ..base.errors import NotFinishedError, OutlastError
from ..base.io import bell, call_log
from ..base.io.records import Json
from ..base.process import procs
from ..base.structs import struct
from ..protocol.causes import EndKind
from ..protocol.codec import Record
from ..protocol.plan import Filter, Plan
from ..protocol.requests import CancelRequest, EditRequest, KeepOpenRequest
from ..protocol.summary import EXIT_REFUSED, Summary
from ..rundir import lease
from ..rundir.folder import RunFolder
from ..rundir.lease import LeaseState
from ..store import inbox, registry
from . import review, steering
from .freezing import Snapshot, freeze
from .launch import discard, launch
from .liveness import Liveness
from .watcher import RunWatcher

_FIRST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE = 0.01, 0.1, 2.0  # seconds between polls of a run
_PAUSE_GROWTH = 1.05  # at each poll, from the first pause to the usual one
_SHOW_LIFE_EVERY = 5.0

Rest = Callable[[float], None]  # passes up to so many seconds


@struct
class Following(Record):
    """What a command needs in order to follow the same session from another process."""

    folder: str
    session: str
    is_ours: bool
    stops_on_exit: bool
    after: str | None = None  # the session that was live when it was asked for, and that it may be waiting for
    selection: Filter | None = None  # after --now, the tasks whose outcome is this command's


class Session:
    """One `run`. It starts the work, or attaches to a live run that is doing the same work."""

    def __init__(
        self,
        path: str,
        plan: Json,
        say: Callable[[str], None],
        stops_on_exit: bool = False,
        code: Sequence[Snapshot] = (),
        ask: review.Ask = review.refuse_to_guess,
    ) -> None:
        try:
            self.folder = RunFolder.create(path)
            self.folder.settle()
        except OSError as error:
            raise OutlastError(
                f"{path} cannot be used as a run folder ({error.strerror}). Name another with --dir."
            ) from None
        if not (plan["is_ad_hoc"] or plan["drill"]):
            registry.remember(self.folder)
            plan["environment"] = review.environment_of(self.folder)
        for snapshot in code:
            freeze(snapshot, self.folder)
        call_log.save_to(self.folder.calls_log)
        self._plan, self._say, self._code, self._ask = plan, say, code, ask
        self._awaited: str | None = None  # the live session whose end this one waits for
        self._liveness = Liveness(self.folder)
        self._has_begun = False  # a summary has shown this session
        self._attached_to: str | None = None  # the live session that this one watches, instead of starting its own
        self.id: str = plan["session"]
        self.is_ours = False  # this command started the run; Ctrl-C stops it only then
        self.changes: list[str] | None = None  # what --now has changed in a live run, as lines to show
        self._selection: Filter | None = None  # of that edit
        self._first_lease = 0  # the number of the lease that our own coordinator took
        self._last_stranger: tuple[str, LeaseState] | None = None  # the other session that `_own_ending` last saw
        self._stops_on_exit, self._shown_life_at = stops_on_exit, time.monotonic()
        if stops_on_exit:
            plan["request"]["owner"] = {"session": self.id, "process": procs.identity(os.getpid())}

    def outlive_this_process(self) -> None:
        """For --stop-on-exit from a laptop, which may connect again: only silence then shows that it has gone."""
        if self._stops_on_exit:
            self._plan["request"]["owner"]["process"]["space"] = ""

    def following(self) -> Following:
        """Before `start`, it is as if that had started the run."""
        last, is_ours = self._liveness.saved_summary(), self._attached_to is None
        after = last.session if last and last.is_live else None
        session = self._attached_to or self.id
        return Following(self.folder.path, session, is_ours, self._stops_on_exit, after, self._selection)

    @classmethod
    def rejoin(cls, following: Following, say: Callable[[str], None]) -> Optional["Session"]:
        """None if that session has never begun. Otherwise there is no need to `start`."""
        from ..store.replay import replay_session

        folder = RunFolder.open(following.folder)
        if (state := replay_session(folder, following.session)) is None:
            _refuse_if_cancelled(Liveness(folder).summary(), following.after)
            return None
        session = cls(following.folder, state.plan.to_json(), say, following.stops_on_exit)
        session._attached_to, session._selection = following.session, following.selection
        session.is_ours = following.is_ours
        return session

    def start(self, may_wait: bool = True, now: bool = False) -> None:
        """With `now`, a live run is edited, and not waited for."""
        while True:
            state = self._liveness.lease_state()
            if self._awaited:
                _refuse_if_cancelled(self._liveness.summary(state), self._awaited)
            # A new plan would stop the attempts that an edit leaves alone.
            is_to_edit = now and state is LeaseState.VACANT and self._may_be_at_work(state)
            if state is not LeaseState.LIVE and not is_to_edit:
                after = self._liveness.lease
                if after:
                    self._review(is_an_edit=False)
                self.is_ours, self._first_lease = True, after + 1
                if launch(self.folder.path, after, self._plan):
                    return
                self.is_ours = False
            discard()
            live = self._liveness.summary(LeaseState.LIVE)
            if (
                steering.is_steerable(live)
                and (state is LeaseState.LIVE or is_to_edit)
                and live.session != self._awaited
            ):
                if self._join(live, now):
                    return
                if not now:
                    self._announce_wait(live, may_wait)
            time.sleep(0.5 if self._awaited else 0.02)

    def _review(self, is_an_edit: bool) -> None:
        """A program's tasks are compared as it adds them. A drill or an ad-hoc run has no earlier results."""
        if not (self._plan["held_open"] or self._plan["drill"] or self._plan["is_ad_hoc"]):
            self._plan = review.reviewed(self.folder, self._plan, self._code, is_an_edit, self._ask, self._say)

    def _may_be_at_work(self, state: LeaseState) -> bool:
        """SSH hosts work on without a coordinator, though the run then counts as stopped."""
        summary = self._liveness.summary(state)
        is_abandoned = summary.reason is None and summary.nodes and self._plan["site"]["backend"] == "ssh"
        return steering.is_steerable(summary) or bool(is_abandoned)

    def _join(self, live: Summary, now: bool) -> bool:
        """Watch the live run if it does the same work, or with `now` edit it. Returns whether that has happened."""
        if not now and live.request.get("digest") != self._plan["request"]["digest"]:
            return False
        if not now and review.has_been_edited(self.folder, self._plan):
            return False
        if self._stops_on_exit:
            raise OutlastError(
                f"--stop-on-exit: {live.name} was started by another command, so this one cannot stop it on exit. "
                "Leave the flag out to watch it, or stop it with `outlast cancel`."
            )
        if not now:
            self._say(
                f"{live.name} is already running on {live.site}; watching it. --on, -j and --keep-going stay as "
                "they were. With --now, its limits would change and its failed tasks run again."
            )
        else:
            self._review(is_an_edit=True)
            request = EditRequest(live.session, steering.new_id(), Plan.from_json(self._plan))
            if (changes := steering.ask(self.folder, request, self._say)) is None:
                return False
            self.changes, self._selection = changes, self._plan["only"] or self._plan["retry"]
        self._attached_to = live.session
        return True

    def _announce_wait(self, live: Summary, may_wait: bool) -> None:
        is_same_request = live.request.get("digest") == self._plan["request"]["digest"]
        differs = "files or variables that have changed since" if is_same_request else "another recipe or other flags"
        if not may_wait:
            raise OutlastError(
                f"{self.folder.shown} is running with {differs}. Add --now to change it as it "
                "runs; or wait for it with `outlast wait`, or stop it with `outlast cancel`, then run again."
            )
        self._awaited = live.session
        self._say(
            f"{live.name} is running with {differs}. This starts when it ends. With --now, it would change as it runs."
        )

    def follow(self, rest: Rest | None = None) -> Iterator[Summary]:
        """Summaries, until the last. A coordinator that dies is replaced from here, if no node gets there first."""
        with _resting(self.folder) as own_rest:
            yield from self._follow(rest or own_rest)

    def _follow(self, rest: Rest) -> Iterator[Summary]:
        watcher = RunWatcher(self.folder, self._say, self._liveness.excuse)
        watcher.outage = self._plan["site"]["outage"]
        pauses = _Pauses()
        while True:
            state, summary = watcher.look(self._look)
            self._show_life()
            if state is LeaseState.VACANT:
                watcher.look(self._replace_coordinator)
            elif summary and (own := self._own_ending(summary, state)):
                yield own
                return
            elif summary and (summary.session == self.id or self._is_following):
                self._has_begun |= summary.session == self.id
                yield summary
                if state is LeaseState.ENDED:
                    return
            elif state is LeaseState.ENDED:
                last_word = lease.read(self.folder.leases, self._liveness.lease)
                if last_word and last_word.failed:
                    raise OutlastError(last_word.message)
                self.start()  # our coordinator died before it wrote the plan down
            rest(pauses.after(summary))

    @property
    def _is_following(self) -> bool:
        """Whether the session to follow is known to be in the journal, so that no coordinator needs our plan."""
        return self._has_begun or bool(self._attached_to)

    def _own_ending(self, latest: Summary, state: LeaseState) -> Summary | None:
        """How our session ended, if a later `run` has replaced its summary while this command was suspended."""
        session = self._attached_to or self.id
        if latest.session in (session, "") or (latest.session, state) == self._last_stranger:
            return None
        self._last_stranger = latest.session, state
        may_have_run = self._is_following or self._liveness.lease > self._first_lease
        return _ending_of(self.folder, session) if may_have_run else None

    def _show_life(self) -> None:
        """For --stop-on-exit: tell a coordinator on another host, which cannot see this process, that it lives."""
        if self._stops_on_exit and time.monotonic() - self._shown_life_at > _SHOW_LIFE_EVERY:
            self._shown_life_at = time.monotonic()
            with contextlib.suppress(OSError):
                inbox.send(self.folder, KeepOpenRequest(self.id))

    def _look(self) -> tuple[LeaseState, Summary | None]:
        liveness = self._liveness
        state = liveness.lease_state()
        if state is LeaseState.ENDED:
            return state, liveness.summary(state)
        saved = liveness.saved_summary()
        return state, liveness.with_trouble(saved) if saved and saved.is_live else None

    def _replace_coordinator(self) -> None:
        if self._liveness.lease_state() is LeaseState.VACANT:
            plan = None if self._is_following else self._plan
            launch(self.folder.path, self._liveness.lease, plan)

    def exit_code(self, last: Summary) -> int:
        """That of the tasks which this command chose. After --now, the run has others too."""
        only = self._selection
        if not only or last.is_live or last.exit_code_of_selection == EXIT_REFUSED:
            return last.exit_code_of_selection
        from ..core.graph.selection import select_with_needs
        from ..core.views.conclusion import conclude
        from ..store.replay import replay

        state = RunWatcher(self.folder, self._say, self._liveness.excuse).look(lambda: replay(self.folder))
        return conclude(state, select_with_needs(state, only)).exit_code

    def wait_until_under_way(self) -> Summary:
        """For --detach: stay until bad input or a refusal would have shown."""
        for summary in self.follow():
            if not summary.is_live or summary.is_under_way:
                break
        return summary


def watch(folder: RunFolder, say: Callable[[str], None]) -> Iterator[Summary]:
    """Like `Session.follow`, but it only reads, and so starts no coordinator."""
    liveness = Liveness(folder)
    watcher = RunWatcher(folder, say, liveness.excuse)
    session, pauses = "", _Pauses()
    with _resting(folder) as rest:
        while True:
            summary = watcher.look(liveness.summary)
            if session not in ("", summary.session):  # a later `run` has come while this command was suspended
                summary = _ending_of(folder, session) or summary
            yield summary
            watcher.outage = summary.outage
            if summary.reason is None:
                session = summary.session
            if not summary.is_live:
                return
            rest(pauses.after(summary))


def cancel(folder: RunFolder, only: Filter | None = None, session: str | None = None) -> Iterator[Summary]:
    """Summaries until the run, or the chosen tasks, have been told to stop and the run's jobs are gone.

    It is meant for the run as it is now, or for `session`, which may not have begun yet; never for a later one.
    """
    if not os.access(folder.requests, os.W_OK):
        raise OutlastError(f"You may not write to {folder.shown}, so only its owner can cancel it.")
    liveness = Liveness(folder)
    has_checked = liveness.lease_state() is not LeaseState.ENDED
    path = inbox.send(folder, CancelRequest(only, liveness.lease, of=session))
    pauses = _Pauses()
    try:
        while True:
            state = liveness.lease_state()
            if state is LeaseState.VACANT or not has_checked:
                # Even for an ended run, a coordinator looks once more for jobs that were left.
                has_checked = True
                launch(folder.path, liveness.lease, None)
                continue
            yield (summary := liveness.summary(state))
            session = session or summary.session
            is_replaced = summary.session not in ("", session) and summary.reason is None  # by a later `run`
            # A coordinator removes the request once it has acted on it.
            if state is LeaseState.ENDED or ((only or is_replaced) and not os.path.exists(path)):
                return
            time.sleep(pauses.after(None))
    finally:
        if liveness.lease_state() is LeaseState.ENDED:
            inbox.remove(path)


def raise_if_refused(summary: Summary) -> None:
    if summary.exit_code_of_selection == EXIT_REFUSED:
        raise OutlastError(*summary.problems)


def stop(folder: RunFolder) -> Summary:
    """Cancel the run unless it has ended, and return its last summary."""
    liveness = Liveness(folder)
    if liveness.lease_state() is not LeaseState.ENDED:
        for _ in cancel(folder):
            pass
    return liveness.summary()


def _refuse_if_cancelled(last: Summary, awaited: str | None) -> None:
    """Or what the user has just cancelled would be running again within seconds."""
    if last.session == awaited and last.reason is EndKind.CANCELLED:
        raise NotFinishedError(
            f"{last.name} was cancelled while this waited for it, so this does not start. Run it again."
        )


def _ending_of(folder: RunFolder, session: str) -> Summary | None:
    """The last summary of an earlier session, from the journal; or None if that has no ending there."""
    from ..core.views.summary import summarise
    from ..store.replay import replay_session

    state = replay_session(folder, session)
    return summarise(state, is_live=False).with_rejects_in(folder.rejects) if state and state.ending else None


@contextlib.contextmanager
def _resting(folder: RunFolder) -> Iterator[Rest]:
    """A rest that is cut short when a coordinator on this host gives up its lease."""
    with contextlib.closing(bell.Bell(folder.id, bell.FOLLOWER)) as own:
        yield own.wait


class _Pauses:
    """Between polls of a run. They grow while its summary stays the same."""

    def __init__(self) -> None:
        self._usual = _FIRST_PAUSE
        self._last: Summary | None = None
        self._changed_at = time.monotonic()

    def after(self, summary: Summary | None) -> float:
        now = time.monotonic()
        if summary is None or summary != self._last or summary.reason:
            self._last, self._changed_at = summary, now
        self._usual = min(self._usual * _PAUSE_GROWTH, _USUAL_PAUSE)
        return max(self._usual, min((now - self._changed_at) * WHEN_WORK_WAITS, _LONGEST_PAUSE))
