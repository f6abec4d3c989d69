"""The coordinator's loop: hear, decide, write the journal, and only then act."""

from __future__ import annotations

import contextlib
import os
import shutil

from ..backends.gateway import Context, Gateway
from ..base.io import bell
from ..base.process import procs
from ..base.text import last_lines
from ..core import decisions, events
from ..core.decisions import ChannelCommand
from ..core.engine import Engine
from ..core.events import Event
from ..core.provision.sites import topology_for
from ..core.state.run import RunState
from ..protocol import backend
from ..protocol.backend import BackendCommand
from ..protocol.causes import EndKind
from ..protocol.facts import (
    AttemptFailed,
    AttemptsSucceeded,
    Fact,
    FailuresFinal,
    OutputsPublished,
    RunEnded,
    TasksReset,
)
from ..protocol.messages import Heartbeat, Quit
from ..protocol.steering import PlanRevised, RequestAnswered
from ..rundir.lease import Lease
from ..store import journal
from . import disk
from .background.archiving import Archiver
from .background.cleanup import OldWork
from .background.edits import Edits
from .background.expansion import Expander
from .background.exporting import Exporter
from .background.final_check import FinalCheck
from .background.merging import Merger
from .background.notifying import Notifier
from .background.publishing import Publisher
from .background.rejects import RejectsFiles
from .background.searching import Searcher
from .channels import AgentChannels
from .control import ControlRequests
from .dispatch import Dispatch
from .pacing import WHILE_ENDING, Agenda, Pacing, Throttle
from .storage import FolderLostError, Storage
from .subscribers import BadNodes, LiveMetricsFile, SummaryFile

HOUSEKEEPING_EVERY = 0.5
CHECK_EVERY = 10.0  # that the folder and the lease are still ours, while nothing is done that would show it
PROBE_EVERY = 1.0  # of the run folder, while an agent may be unable to write to it
PROVISION_EVERY, PROVISION_SHARE = 0.02, 0.05  # at most, and of our time
CONSOLE_LINES = 4
VALIDATE = "OUTLAST_VALIDATE"  # set by the tests, to have the engine checked as it runs
VALIDATE_SHARE = 0.1
_NEWS_TO_A_PROGRAM = (AttemptsSucceeded, AttemptFailed, FailuresFinal, OutputsPublished)


class DeposedError(Exception):
    """A newer lease exists."""


class Coordinator:
    """Feeds the engine and carries out its decisions, for as long as it holds the lease. It decides nothing itself.

    Nothing is sent to an agent or a site before the facts behind it are synced and the lease has been checked.
    """

    def __init__(
        self,
        context: Context,
        lease: Lease,
        storage: Storage,
        state: RunState,
        writer: journal.Writer,
        gateway: Gateway,
    ) -> None:
        folder, clock, workers = context.folder, context.clock, context.workers
        self._folder, self._lease, self._state, self._writer = folder, lease, state, writer
        self._storage, self._workers, self._is_hosted = storage, workers, context.host is not None
        self.engine = engine = Engine(state, topology_for(state.plan.site, gateway.inventory()), context.host)
        self._backend = gateway.connect(context)
        self._pacing = Pacing(state, clock, workers)
        self._channels = AgentChannels(folder, lease.number, clock, state.plan.site.beat)
        self._dispatch = Dispatch(folder, engine, gateway, self._channels, storage)
        self._expander = Expander(folder, engine, self._handle, workers, gateway.cache_seconds)
        self._edits = Edits(folder, engine, self._handle, workers, self._expander)
        self._requests = ControlRequests(folder, engine, self._handle, self._channels, self._pacing, self._edits)
        self._publisher = Publisher(folder, state, self._handle, gateway.cache_seconds)
        self._exporter = Exporter(context, state, self._handle, lambda: self._commit(sync=True), self._check_lease)
        self._merger = Merger(folder, engine, self._handle, workers, self._exporter)
        self._has_checked_targets = False
        self._old_work = OldWork(folder, state, self._handle, workers, clock, lambda: self._commit(sync=True))
        self._final_check = FinalCheck(context, state, self._handle)
        self._searcher = Searcher(folder.id, state, self._handle, workers)
        self._agenda = Agenda(engine, clock)
        self._summary = SummaryFile(folder, engine, clock, self._check_folder_and_lease, self._final_check.waiting_for)
        self._live_metrics = LiveMetricsFile(folder, engine, clock, self._check_folder_and_lease)
        self._rejects = RejectsFiles(folder, state, clock)
        self._bad_nodes = BadNodes(engine, gateway.memory_key)
        self._archiver = Archiver(folder, writer, clock)
        self.notifier = Notifier(context, engine)
        self._housekeeping = Throttle(clock, HOUSEKEEPING_EVERY)
        self._checking = Throttle(clock, CHECK_EVERY)
        self._probing = Throttle(clock, PROBE_EVERY)
        self._provisioning = Throttle(clock, PROVISION_EVERY, PROVISION_SHARE)
        self._validating = Throttle(clock, 0, VALIDATE_SHARE) if os.environ.get(VALIDATE) else None
        # Decided, and not yet written or carried out.
        self._facts: list[Fact] = []
        self._for_agents: list[ChannelCommand] = []
        self._for_backend: list[BackendCommand] = []
        self.has_handed_over = self.is_done = self._was_rung = self._has_unsecured_facts = False
        self._handle(events.TakeCharge())
        self._queue_messages()  # which opens the agents' mail, so that the first step hears it before it decides
        if not state.ending:
            for event in self._bad_nodes.recall():
                self._handle(event)

    def run(self) -> None:
        """Until the run has ended and nothing of it is left, or has been handed over. Raises DeposedError."""
        try:
            self.step()
            while not self.is_done:
                self._pacing.rest()
                self.step()
            # One that is in a job would hold that job meanwhile.
            is_worth_waiting = not (self.has_handed_over or self._is_hosted or self._storage.is_lost)
            while is_worth_waiting and not self._archiver.finish(self._state.plan.held_open):
                self._workers.wait(WHILE_ENDING)
        finally:
            self._archiver.abandon()

    def end(self, kind: EndKind, message: str = "") -> None:
        """Have the next steps shut the run down."""
        self._handle(events.End(kind, message))

    def answer_the_bell(self) -> None:
        """From any thread."""
        self._was_rung = True
        self._workers.wake()

    def leave(self) -> None:
        self._backend.leave()

    def step(self) -> None:
        try:
            has_observed = self._listen()
            if not self._state.ending:
                self._work()
            if not self._state.ending:
                self._commit(sync=has_observed or self.has_handed_over)
                self._keep_house()
        except FolderLostError as lost:
            self._give_up_on_the_folder(lost)
        if self._state.ending:
            self.has_handed_over = False
            self._shut_down()
        self.is_done |= self.has_handed_over

    def save_the_rest(self) -> None:
        """What the journal could not take while the run ended."""
        self._writer.sync()

    def _give_up_on_the_folder(self, lost: FolderLostError) -> None:
        self._channels.follow_folder()
        self.end(EndKind.STOPPED, str(lost))

    def _handle(self, event: Event) -> None:
        answer = self.engine.handle(event, self._pacing.now())
        self._facts += answer.facts
        self._for_backend += answer.backend
        for command in answer.commands:
            if isinstance(command, decisions.GiveUp):
                self._give_up(command)
            elif isinstance(command, decisions.HandOver):
                self.has_handed_over = True
            else:
                self._for_agents.append(command)

    def _give_up(self, command: decisions.GiveUp) -> None:
        console = self._folder.agent(command.agent.id).console_text()
        said = "".join(f"\n  {line}" for line in last_lines(console, CONSOLE_LINES))
        self.end(EndKind.REFUSED, f"{command.problem}{said}\n{command.remedy}")

    def _listen(self) -> bool:
        """To users, agents and the backend. Whether the backend had anything to say."""
        observations = self._backend.observe()
        if was_rung := self._was_rung:  # cleared only if set, or a ring between the two lines would be lost
            self._was_rung = False
        try:
            if not self._state.ending:
                self._requests.serve(self._expander.is_ready, was_rung, self._storage)
            began = self._pacing.now().steady
            from_everyone = bool(observations) or (was_rung and self._state.plan.site.is_local)
            has_news = self._read_mail(from_everyone) or self._requests.has_served
            self._pacing.listened(has_news, began)
        finally:  # the backend tells nothing twice
            for observation in observations:
                self._handle(events.Observed(observation))
        self._probing.run(self._probe_if_in_doubt)
        self._handle(events.MailChecked(began))
        return bool(observations)

    def _probe_if_in_doubt(self) -> None:
        if not self._state.ending and self.engine.doubts_the_folder:
            self._storage.probe()  # or its fault would be taken for the agents'

    def _read_mail(self, from_everyone: bool) -> bool:
        """Whether there was more than heartbeats."""
        has_news = is_full = False
        is_work_waiting = self._state.plan.held_open or any(self.engine.queues.in_order())
        for heard in self._channels.receive(from_everyone, is_work_waiting):
            has_news = has_news or not all(isinstance(message, Heartbeat) for message in heard.messages)
            if has_news and not self._state.ending:
                self._storage.make_sure()
            is_full |= disk.screen(self._folder, heard)
            self._handle(heard)
        if self._channels.has_met_an_error and not self._state.ending:
            self._storage.make_sure()
        if is_full and not self._state.ending:
            self._storage.probe()
        return has_news

    def _work(self) -> None:
        if self._publisher.is_due(self._pacing.now().steady):
            self._publish()
        if self.has_handed_over:
            return
        # Before any stage is listed, since only then can a task that reads a target start.
        self._has_checked_targets = self._has_checked_targets or self._merger.has_checked_targets(is_final=False)
        if self._has_checked_targets:
            self._do_file_work()
        if not self._expander.is_ready:
            return
        self._handle(events.Tick())
        self._searcher.step()
        is_idle = not (self.engine.has_work or self._requests.is_held_open)
        if is_idle and self._is_file_work_over() and self._has_checked_results():
            self._storage.retry(self._rejects.write)
            self._handle(events.Finish())
        self._provisioning.run(lambda: self._handle(events.Provision()))

    def _has_checked_results(self) -> bool:
        return self._merger.has_checked_targets(is_final=True) and self._final_check.is_over()

    def _publish(self) -> None:
        self._storage.retry(self._publisher.look)
        self._commit(sync=True)
        self._storage.retry(lambda: self._publisher.move(self._pacing.now().steady))

    def _is_file_work_over(self) -> bool:
        """Only after a pass that changes nothing, since a tick, a merge or a listing can each make another due."""
        recorded, was_busy = len(self._facts), self._has_file_work()
        self._do_file_work(on_every_stage=not was_busy)
        return len(self._facts) == recorded and not (was_busy or self._has_file_work())

    def _has_file_work(self) -> bool:
        is_busy = self._expander.is_busy or self._exporter.is_busy or self._merger.is_busy or self._old_work.is_busy
        return bool(is_busy or self._edits.paths or self._state.unpublished)

    def _do_file_work(self, on_every_stage: bool = False) -> None:
        if self._expander.prepare():
            stages = self._agenda.take(on_every_stage)
            self._expander.step(stages)
            self._exporter.step(is_urgent=on_every_stage)
            self._merger.step(stages)
            self._old_work.step(stages, is_urgent=on_every_stage)

    def _commit(self, sync: bool = False) -> None:
        facts, self._facts = self._facts, []
        if any(isinstance(fact, TasksReset | PlanRevised) for fact in facts):
            self._dispatch.forget_needs()
        if facts:
            self._has_unsecured_facts = True
            self._writer.add(facts)
            self._storage.retry(self._writer.flush)
            self._summary.expect_change(is_awaited=any(isinstance(fact, RequestAnswered | RunEnded) for fact in facts))
        self._queue_messages()
        will_act = self._channels.has_unsent or self._for_backend or self._backend.has_plans
        if sync or will_act or self._requests.has_served:
            self._storage.retry(self._send)
        self._execute()
        if self._state.plan.held_open and any(isinstance(fact, _NEWS_TO_A_PROGRAM) for fact in facts):
            bell.ring(self._folder.id, bell.PROGRAM)
        if facts and self._validating:
            self._validating.run(self.engine.validate)

    def _send(self) -> None:
        self._writer.sync()
        self._storage.make_sure()
        # The next coordinator announces itself before it reads the journal, so it sees this batch or we see it.
        self._check_lease()
        self._requests.acknowledge()
        self._channels.flush(self._backend.mail_was_sent)

    def _queue_messages(self) -> None:
        commands, self._for_agents = self._for_agents, []
        for command in commands:
            self._dispatch.carry_out(command, self._pacing.now().wall)

    def _execute(self) -> None:
        commands, self._for_backend = self._for_backend, []
        if self._state.ending:  # their intent may not even have reached the journal
            commands = [each for each in commands if not isinstance(each, backend.StartAgent | backend.SubmitJobs)]
        self._backend.execute(commands)

    def _shut_down(self) -> None:
        self._handle(events.Tick())
        try:
            self._commit(sync=True)
        except OSError:
            self._channels.follow_folder()
            self._release_without_the_journal()
        with contextlib.suppress(OSError):  # or a new `run` would attach to this one
            self._summary.refresh(self._writer.position)
        if all([self._exporter.abandon(), self._merger.abandon()]) and self.engine.is_over:
            self._close()

    def _release_without_the_journal(self) -> None:
        """Nodes are given back even when nothing can be written."""
        self._handle(events.End(EndKind.STOPPED, hurry=True))
        sending = (each for each in self._for_agents if isinstance(each, decisions.SendMessage))
        self._for_agents = [each for each in sending if isinstance(each.message, Quit)]
        with contextlib.suppress(OSError):
            self._check_lease()
        with contextlib.suppress(OSError):
            self._queue_messages()
            self._channels.flush(self._backend.mail_was_sent)
        with contextlib.suppress(OSError):
            self._execute()

    def _check_lease(self) -> None:
        if not self._lease.is_held():
            raise DeposedError

    def _check_folder_and_lease(self) -> None:
        self._storage.make_sure()
        self._check_lease()

    def _keep_house(self) -> None:
        self._checking.run(lambda: self._storage.retry(self._check_folder_and_lease))
        self._housekeeping.run(lambda: self._storage.retry(self._secure))
        self._storage.retry(lambda: self._summary.refresh(self._writer.position))
        self._storage.retry(self._live_metrics.refresh)
        self._storage.retry(self._rejects.refresh)

    def _secure(self) -> None:
        if self._has_unsecured_facts:
            self._check_folder_and_lease()
            self._writer.sync()
            self._has_unsecured_facts = False
        self._bad_nodes.save()
        self._archiver.step()
        if (asker := self._state.plan.request.get("asker")) and procs.is_alive(asker) is False:
            self.end(EndKind.CANCELLED)  # nobody else would ever look at an ad-hoc run, or stop it
        self.notifier.step()

    def _close(self) -> None:
        with contextlib.suppress(OSError):
            if self._state.unpublished:
                self._publish()
            self._commit(sync=True)
            shutil.rmtree(self._folder.cache, ignore_errors=True)
            self._rejects.write()
        self._bad_nodes.save()
        with contextlib.suppress(OSError):
            self._summary.write(self._writer.position, is_live=False)
        self.notifier.step(is_over=True)
        if self._validating:
            self.engine.validate()
        self.is_done = True
