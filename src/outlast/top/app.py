"""The screen and its keys. A key that changes a run types the command that a user would, so the two cannot differ."""

from __future__ import annotations

import dataclasses
import math
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from subprocess import DEVNULL, PIPE, STDOUT
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.message import Message
from textual.screen import ModalScreen
from textual.widgets import Static

from ..base.text import last_lines
from ..protocol.programs import python_command
from . import drawing
from .pictures import Page, Picture, View

LOOK_EVERY, _FAR = 1.0, 10**9
_HEADER_LINES, _ANSWER_LINES, _ANSWER_SECONDS = 4, 4, 15.0
_PAGES = {"t": Page.TASKS, "n": Page.NODES, "o": Page.RUNS, "l": Page.LOG, "m": Page.CURVES, "w": Page.WHY}
_MOVES = {"up": (-1, 0), "k": (-1, 0), "down": (1, 0), "j": (1, 0)}  # rows and pages
_MOVES |= {"pageup": (0, -1), "pagedown": (0, 1), "home": (-_FAR, 0), "end": (_FAR, 0)}
_KEYS = {
    Page.TASKS: "enter log  m curves  w why  / search  n nodes  o runs  ? more  q quit",
    Page.NODES: "t tasks  o runs  / search  ? more  q quit",
    Page.RUNS: "enter open  / search  esc back  ? more  q quit",
}
_KEYS_OF_A_TASK = "l log  m curves  w why  esc back  ? more  q quit"
_HELP = """\
t, n, o     the run's tasks, its nodes, and your other runs
enter, l    the selected task's log, which follows it as it grows
m, w        its curves, and why it failed or waits
/           search by a part of an id, a value, or a state such as failed

r, R        retry the task, or all that has failed
c, C        cancel the task, or the whole run
h           hold the run, so that nothing new starts, or release it
p           have the task start next

q           quit. The run goes on"""


class Dialog(ModalScreen[bool]):
    """Only `y` says yes."""

    CSS = """
    Dialog { align: center middle; }
    Dialog Static { width: 76; max-width: 100%; height: auto; border: round $accent; padding: 1; background: $surface; }
    """

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def compose(self) -> ComposeResult:
        yield Static(Text(self._text))

    def on_key(self, event: events.Key) -> None:
        event.stop()
        event.prevent_default()
        self.dismiss(event.key == "y")


class Top(App[Exception]):
    """`look` may block, and is called on one thread. If it raises, that is the app's result. `view` outlives it."""

    ENABLE_COMMAND_PALETTE = False
    CSS = """
    #header { height: auto; padding-bottom: 1; }
    #body { height: 1fr; scrollbar-size-vertical: 1; }
    #answer { height: auto; color: $warning; }
    #keys { height: 1; background: $panel; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", priority=True)]

    @dataclasses.dataclass
    class Looked(Message):
        """The picture of a view has come."""

        view: View
        picture: Picture

    def __init__(self, view: View, look: Callable[[View], Picture], dir_prefix: str = "") -> None:
        super().__init__()
        self.view, self.picture = view, Picture()
        self._look, self._dir_prefix = look, dir_prefix
        self._is_wanted, self._is_drawn = threading.Event(), threading.Event()
        self._header, self._content = Static(id="header"), Static()
        self._answer, self._keys = Static(id="answer"), Static(id="keys")
        self._body = VerticalScroll(self._content, id="body", can_focus=False)
        self._drawn = View("")  # that the picture is of
        self._pressed: deque[events.Key] = deque()
        self._is_searching, self._answer_ends = False, math.inf

    def compose(self) -> ComposeResult:
        yield from (self._header, self._body, self._answer, self._keys)

    def on_mount(self) -> None:
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def on_resize(self) -> None:
        self.call_after_refresh(self._is_wanted.set)

    def _keep_looking(self) -> None:
        try:
            while self.is_running:
                view = dataclasses.replace(self.view)
                self._is_drawn.clear()
                self.post_message(self.Looked(view, self._look(view)))
                self._is_drawn.wait()
                self._is_wanted.wait(LOOK_EVERY)
                self._is_wanted.clear()
        except Exception as error:
            if self.is_running:
                self.call_from_thread(self.exit, error)

    def on_top_looked(self, message: Looked) -> None:
        asked, view = message.view, self.view
        if (asked.folder, asked.page, asked.search) == (view.folder, view.page, view.search):
            if asked.move:
                view.selected, view.move = message.picture.selected, view.move - asked.move
            is_new = (asked.page, asked.folder) != (self._drawn.page, self._drawn.folder)
            self.picture, self._drawn = message.picture, asked
            self._draw(is_new)
            self._take_keys()
        self._is_drawn.set()

    def _draw(self, is_new: bool) -> None:
        picture, page, body = self.picture, self.view.page, self._body
        header = picture.header[:_HEADER_LINES] if page.is_a_list else [*picture.header[:1], f"{picture.task}: {page}"]
        self._header.update(Text("\n").join(Text(line, "" if place else "bold") for place, line in enumerate(header)))
        if page.is_a_list:
            self._content.update(drawing.table(picture, self.size.width - 1))
        else:
            self._content.update(
                drawing.plots(picture.plots, self.size.width - 1) if picture.plots else Text(picture.text)
            )
        if page is Page.LOG and (is_new or body.scroll_y >= body.max_scroll_y):
            body.scroll_end(animate=False)
        elif is_new:
            body.scroll_home(animate=False)
        if time.monotonic() > self._answer_ends:
            self._answer.update("")
        self._draw_keys()
        self.call_after_refresh(self._fit)

    def _draw_keys(self) -> None:
        picture, page = self.picture, self.view.page
        found = f' for "{self.view.search}"' if self.view.search else ""
        place = f"{min(picture.place + 1, picture.total):,}/{picture.total:,}{found}  " if page.is_a_list else ""
        typing = f"/{self.view.search}\u2588  enter keeps this search, and esc clears it"
        self._keys.update(Text(typing if self._is_searching else place + _KEYS.get(page, _KEYS_OF_A_TASK)))

    def _fit(self) -> None:
        """The header's height changes with what it has to say."""
        if self.view.height != (height := max(1, self._body.size.height - 1)):
            self.view.height = height
            self._is_wanted.set()

    # Keys

    def on_key(self, event: events.Key) -> None:
        self._pressed.append(event)
        self._take_keys()
        if self._pressed and event.key == "q":  # as when the run folder hangs
            self.exit()

    def _take_keys(self) -> None:
        """In order. One that is about the selected row waits for the picture that shows which row that is."""
        view, drawn = self.view, self._drawn
        while self._pressed:
            key = self._pressed[0]
            is_current = not view.move and (view.folder, view.page, view.search) == (
                drawn.folder,
                drawn.page,
                drawn.search,
            )
            if self._is_searching:
                self._type_in_search(key)
            elif key.key in _MOVES:
                self._move(*_MOVES[key.key])
            elif not is_current:
                return
            elif key.key in _PAGES:
                self._show(_PAGES[key.key])
            else:
                self._actions().get(key.key, lambda: None)()
            self._pressed.popleft()
            self._is_wanted.set()

    def _actions(self) -> dict[str, Callable[[], object]]:
        task, run = self.picture.task, self.picture.folder
        retry, as_it_is = ["retry", "--now", "--yes", "--detach"], "with the recipe as it is now?"
        return {
            "q": self.exit,
            "enter": self._open,
            "escape": self._leave,
            "slash": self._begin_search,
            "question_mark": lambda: self.push_screen(Dialog(_HELP)),
            "r": lambda: self._steer(retry, False, f"Retry {task}, {as_it_is}"),
            "R": lambda: self._steer(retry, True, f"Retry all that has failed or is unfinished, {as_it_is}"),
            "c": lambda: self._steer(
                ["cancel"], False, f"Cancel {task}? It is stopped, and what needs it waits until you retry it."
            ),
            "C": lambda: self._steer(["cancel"], True, f"Cancel all of {run}? Its running tasks are stopped."),
            "h": lambda: self._steer(["release" if self.picture.is_held else "hold"], True),
            "p": lambda: self._steer(["prioritize"], False),
        }

    def _move(self, rows: int, pages: int) -> None:
        rows += pages * self.view.height
        if self.view.page.is_a_list:
            self.view.move += rows
        else:
            self._body.scroll_relative(y=rows, animate=False)

    def _show(self, page: Page) -> None:
        view = self.view
        is_of_tasks = view.page not in (Page.NODES, Page.RUNS) and page not in (Page.NODES, Page.RUNS)
        if page.is_a_list or (is_of_tasks and self.picture.task):
            view.selected, view.search = (self.picture.selected, view.search) if is_of_tasks else (None, "")
            view.page = page
            self._answer.update("")

    def _open(self) -> None:
        if self.view.page is Page.RUNS and self.picture.selected:
            self.view.folder = self.picture.selected
            self._show(Page.TASKS)
        else:
            self._show(Page.LOG)

    def _leave(self) -> None:
        if self.view.page.is_a_list and self.view.search:
            self.view.search = ""
        else:
            self._show(Page.TASKS)

    def _begin_search(self) -> None:
        self._is_searching = self.view.page.is_a_list
        self._draw_keys()

    def _type_in_search(self, key: events.Key) -> None:
        view = self.view
        self._is_searching, view.selected = key.key not in ("enter", "escape"), None
        if key.key in ("escape", "backspace"):
            view.search = "" if key.key == "escape" else view.search[:-1]
        elif key.is_printable:
            view.search += key.character or ""
        self._draw_keys()

    # Steering

    def _steer(self, words: list[str], is_whole: bool, question: str = "") -> None:
        """The command is fixed now, since the list may be in another order by the time that the user answers."""
        picture = self.picture
        if self.view.page is Page.RUNS or not (is_whole or picture.task):
            self._tell("Open a run first." if is_whole else "Select a task first.")
        elif not (is_whole or picture.task_flags):
            self._tell("No --only names this task alone. Type the command, and choose its tasks yourself.")
        else:
            args = [
                *words,
                f"--dir={self._dir_prefix}{picture.folder}",
                *([] if is_whole else picture.task_flags or []),
            ]
            if question:
                dialog = Dialog(f"{question}\n\nPress y to do that, or any other key not to.")
                self.push_screen(dialog, lambda is_yes: self._type(args) if is_yes else None)
            else:
                self._type(args)

    def _tell(self, answer: str) -> None:
        self._answer.update(Text(answer))
        self._answer_ends = time.monotonic() + _ANSWER_SECONDS

    def _type(self, args: list[str]) -> None:
        def run() -> None:
            argv = [*python_command(sys.executable, "outlast.cli", isolated=False), *args]
            done = subprocess.run(argv, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, start_new_session=True)
            if self.is_running:
                lines = last_lines(done.stdout, _ANSWER_LINES)
                is_in_the_header = args[0] == "cancel" and not done.returncode
                self.call_from_thread(self._tell, "Cancelled." if is_in_the_header else "\n".join(lines))

        self._answer.update(f"Running `outlast {args[0]}`.")
        self._answer_ends = math.inf
        threading.Thread(target=run, daemon=True).start()
