"""A laptop, and login nodes in front of the test cluster that see neither its folder nor its installation."""

import contextlib
import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import sys
import tempfile
import termios
from pathlib import Path

from harness import BIN, ROOT, Project
from testbed import until

from outlast.base.process import ownership

PASSWORD = "open sesame"
INSTALLATION = [ROOT / "src", Path(sys.prefix)]


class Laptop(Project):
    """`home` is the user's home folder on the cluster, and `copy` the site's `dir`.

    The site `hpc` is Slurm. `box` runs tasks on the login node itself, which is quicker.
    """

    def __init__(self, path, cluster):
        self.outside = Project(path / "laptop")  # what is no part of the project
        (path / "project").mkdir()
        self.path, self.env, self._started = path / "project", self.outside.env, []
        self.cluster, self._stack, self._login = cluster, contextlib.ExitStack(), contextlib.ExitStack()
        self.env["XDG_RUNTIME_DIR"] = self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        self.home = Project(Path(tempfile.mkdtemp(dir=cluster.home)) / "me").use(cluster)
        self.copy = self.home.path / "copy"
        profile = {"PATH": f"{self.home.path}/bin:$PATH", "MARKS": self.home.env["MARKS"], "OUTLAST_VALIDATE": 1}
        self.home.write(
            ".bash_profile", "".join(f"export {name}={value}\n" for name, value in profile.items()) + "echo Hello\n"
        )
        self.configure_ssh()
        self.outside.tool("ssh", f'#!/bin/sh\nexec /usr/bin/ssh -F {self.outside.path}/ssh_config "$@"\n')
        self.define()

    def configure_ssh(self, *lines):
        own = [*lines, f"Port {self.cluster.login_port}", self.cluster.ssh_config.read_text()]
        self.outside.write("ssh_config", "\n".join(own))

    def define(self, **keys):
        keys = {"login": "root@hpc", "dir": str(self.copy)} | keys
        sites = {"hpc": {"backend": "slurm", "lost_after": "12s"}, "box": {"backend": "local", "cpus": 4}}
        sites = {name: {k: v for k, v in (own | keys).items() if v is not None} for name, own in sites.items()}
        self.outside.write("config/outlast/sites.yaml", json.dumps({"sites": sites}))

    def boot(self, name="login1", asks_for_a_password=False, before=()):
        """The one before it loses power."""
        self.lose_the_login_node()
        hiding = [f"mount -t tmpfs none {folder}" for folder in (self.path.parent, *INSTALLATION)]
        settings = [f"SetEnv HOME={self.home.path}", "PermitRootLogin yes"]
        if asks_for_a_password:
            hashed = subprocess.check_output(["openssl", "passwd", "-6", PASSWORD], text=True).strip()
            shadow = self.home.write("shadow", f"root:{hashed}:20000:0:99999:7:::\n")
            hiding.append(f"mount --bind {shadow} /etc/shadow")
            settings += ["PubkeyAuthentication no", "KbdInteractiveAuthentication no"]
        self.login_processes = self._login.enter_context(self.cluster.ssh_login(name, settings, [*before, *hiding]))
        self._log = self.cluster.root / f"{name}.sshd.log"
        return self

    def lose_the_login_node(self):
        self._login.close()

    def logins(self):
        return self._log.read_text().count("Accepted ")

    def drop_the_connection(self, how=signal.SIGKILL):
        """With SIGSTOP it goes silent, as when the lid is closed."""
        sessions = [each for each, line in self.login_processes().items() if line.startswith("sshd: root")]
        assert sessions
        for each in sessions:
            ownership.send(each, how)

    def is_served(self):
        """Whether any command of the laptop's has a process on the login node."""
        return any("os.read(0,1)" in line for line in self.login_processes().values())

    def in_a_terminal(self, *args):
        return self._stack.enter_context(contextlib.closing(Terminal([BIN / "outlast", *args], self.path, self.env)))

    def git(self, *args):
        argv = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *args]
        return subprocess.run(argv, cwd=self.path, check=True, capture_output=True, text=True).stdout

    def sent(self):
        """The files of the copy."""
        paths = (path for path in self.copy.rglob("*") if path.is_symlink() or path.is_file())
        return {
            name for name in (str(path.relative_to(self.copy)) for path in paths) if not name.startswith(".outlast/")
        }

    def own_logs(self):
        return self.home.own_logs()

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()
        with self._stack, self._login, contextlib.closing(self.outside):
            self.home.close()


class Terminal:
    """A command with a terminal of its own, of 100 columns."""

    def __init__(self, argv, cwd, env):
        self._master, slave = os.openpty()
        self.resize(100)
        argv, env = ["setsid", "--ctty", *map(str, argv)], env | {"TERM": "xterm"}
        self.process = subprocess.Popen(argv, stdin=slave, stdout=slave, stderr=slave, cwd=cwd, env=env)
        self._slave, self._shown = slave, b""

    def resize(self, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", 30, columns, 0, 0))

    @property
    def text(self):
        while select.select([self._master], [], [], 0)[0]:
            self._shown += os.read(self._master, 1 << 16)
        return self._shown.decode(errors="replace")

    @property
    def is_as_it_was(self):
        return bool(termios.tcgetattr(self._slave)[3] & termios.ECHO)

    def expect(self, text):
        until(lambda: text in self.text or self.process.poll() is not None, repr(text))
        assert text in self.text, self.text
        return self

    def type(self, keys):
        os.write(self._master, keys.encode())
        return self

    def wait(self, code=0):
        until(lambda: self.text is not None and self.process.poll() is not None, "the command to end")
        assert self.process.returncode == code and "\nTraceback" not in self.text, self.text
        return self.text

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)
