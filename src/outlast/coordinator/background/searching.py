"""Asking the sampler and the pruner. That takes longer the more trials there are, and so is done in the background."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from ...base.background import Workers
from ...core import events
from ...core.events import Event
from ...core.search.questions import Questions
from ...core.state.run import RunState
from ...protocol.search import Question

if TYPE_CHECKING:
    from ...search.study import Study


class Searcher:
    """One round of questions at a time, so only one thread ever uses the studies."""

    def __init__(self, run_id: str, state: RunState, handle: Callable[[Event], None], workers: Workers) -> None:
        self._run_id, self._state, self._handle, self._workers = run_id, state, handle, workers
        self._questions = Questions(state)
        self._studies: dict[tuple[str, str], Study] = {}
        self._answers: Future[list[Event]] | None = None
        self._plan = state.plan  # that the questions were about
        self._has_a_search = state.plan.has_a_search

    def step(self) -> None:
        state = self._state
        if self._answers and self._answers.done():
            answers, self._answers = self._answers.result(), None
            for event in answers if self._plan is state.plan else ():
                self._handle(event)
        if self._answers:
            return
        if self._plan is not state.plan:
            self._plan, self._has_a_search = state.plan, state.plan.has_a_search
        if self._has_a_search and (questions := self._questions.take()):
            self._answers = self._workers.start(lambda: list(map(self._answer, questions)))

    def _answer(self, question: Question) -> Event:
        key, search = (question.stage, question.combination), question.search
        try:
            from ...search.study import Study

            if key not in self._studies or self._studies[key].search != search:
                self._studies[key] = Study(search, self._run_id if search.seed is None else str(search.seed))
            return events.SearchAnswered(self._studies[key].answer(question))
        except Exception as error:  # the running trials must not go down with it
            self._studies.pop(key, None)
            why = f"Optuna failed with {type(error).__name__}: {error}. Check the `search` extra, and run again."
            return events.SearchFailed(question.stage, why)
