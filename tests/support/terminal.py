"""A command in a real terminal, by way of a tmux server of the test's own."""

import contextlib
import shlex
import subprocess
import tempfile

import testbed
from harness import BIN, unavailable
from testbed import until


class Terminal:
    def __init__(self, socket, env):
        self._socket, self._env = socket, env

    def tmux(self, *args):
        argv = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *map(str, args)]
        return subprocess.run(argv, env=self._env, capture_output=True, text=True, check=True).stdout

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def screen(self):
        return self.tmux("capture-pane", "-p")

    def shows(self, *texts, without=()):
        """Waits until the screen has all of these and none of those, and returns it."""

        def look():
            screen = self.screen()
            return all(text in screen for text in texts) and not any(text in screen for text in without) and screen

        try:
            return until(look, timeout=60, every=0.1)
        except AssertionError:
            raise AssertionError(f"{texts} without {without} never showed on:\n{self.screen()}") from None


@contextlib.contextmanager
def terminal(project, *args, columns=80):
    unavailable(testbed.install({"tmux": "tmux"}))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        own = Terminal(f"{folder}/tmux", project.env)
        script = f'{shlex.join([str(BIN / "outlast"), *args])}; echo "exit $?"; read line'
        own.tmux("new-session", "-d", "-x", columns, "-y", 24, "-c", project.path, "sh", "-c", script)
        try:
            yield own
        finally:
            own.tmux("kill-server")
