"""A real Slurm cluster, with an sshd on each node, on this machine's loopback. It needs root and Debian's packages.

Every host is a process namespace with its own name, so it can lose power alone. Each node sees `home` through a
cache of its own, in which missing names and sizes are three seconds stale, as on NFS.
"""

import contextlib
import fcntl
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nfs_guest
import slurm_releases
from flaky_fs import FlakyFs
from node_cgroups import NodeCgroups

from outlast.base.process import ownership, procs

NODES = ("n1", "n2", "n3", "n4")
GPU_TYPES = {"n1": "a100", "n2": "a100", "n3": "a100", "n4": "v100"}
PACKAGES = {
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "munged": "munge",
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "bindfs": "bindfs",
    "slurmdbd": "slurmdbd",
    "mariadbd": "mariadb-server",
    "patchelf": "patchelf",
    "mpirun": "openmpi-bin",
}
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
USUAL_SLURM = os.environ.get("OUTLAST_TESTS_SLURM") or slurm_releases.INSTALLED


def install(packages):
    """`packages` maps a program to the Debian package that has it. Returns why that cannot be done, or None."""
    if os.geteuid() != 0:
        return _install(packages)
    # A program is there before its package is set up, so other tests, and other suites, wait for the whole install.
    with open("/run/outlast-tests-install.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _install(packages)


def _install(packages):
    missing = [package for program, package in packages.items() if not shutil.which(program, path=SYSTEM_PATH)]
    if not missing:
        return None
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        return f"installing {', '.join(missing)} needs root and apt-get"
    env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    apt = ["apt-get", "-qq", "-y", "-o", "DPkg::Lock::Timeout=300"]
    subprocess.run([*apt, "update"], check=False, env=env)
    subprocess.run(
        [*apt, "install", "--no-install-recommends", *missing], check=True, env=env, stdout=subprocess.DEVNULL
    )
    return None


def why_unavailable():
    return "a real cluster needs root" if os.geteuid() != 0 else install(PACKAGES)


def until(condition, what="a condition", timeout=90, every=0.05):
    """A costly condition, such as one that runs a command, is tried less often."""
    asked = time.monotonic()
    deadline = asked + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(max(every, min(time.monotonic() - asked, 1)))
        asked = time.monotonic()
    return value


def descendants(pid, but_for=()):
    """Those that have not ended, without the trees under the pids in `but_for`."""
    root, pids = procs.look(pid), [each for each in procs.all_pids() if each not in but_for]
    tree = procs.subtree(root, procs.children_by_parent(pids)) if root else []
    return [process for process in tree[1:] if process.state != "Z"]


def command_line(process):
    return procs.read(process.pid, "cmdline").replace(b"\0", b" ").decode(errors="replace")


def _claim_ports():
    """A block of ports, held by listening on its first, so that clusters started at once do not collide."""
    for first in range(17000, 19900, 20):
        claim = socket.socket()
        try:
            claim.bind(("127.0.0.1", first))
            claim.listen()
        except OSError:
            claim.close()
            continue
        return claim, first + 1
    raise RuntimeError("no free ports for a cluster")


def _pairs(settings):
    return [f"{key}={value}" for key, value in settings.items() if value is not None]


class Cluster:
    """`conf` changes or adds keys of slurm.conf, and `nodes`, `gres` and `partitions` those of its other lines.

    A key whose value is None is left out. With `flaky`, the cluster has a second filesystem, that can be made to fail.
    With `nfs`, a version of it, `home` is on real NFS, and each host is a client of its own. See `nfs_guest`.
    """

    def __init__(
        self,
        stale=True,
        accounting=False,
        slurm=USUAL_SLURM,
        cgroups=False,
        conf=(),
        nodes=(),
        gres="",
        partitions=(),
        flaky=False,
        nfs=None,
    ):
        self.root = Path(tempfile.mkdtemp(prefix="outlast-cluster-"))
        self.home = self.root / "home"
        self.ssh_config = self.root / "ssh_config"
        self.env = {"SLURM_CONF": str(self.root / "slurm.conf")}
        self._stale, self._accounting, self._nfs = stale, accounting, nfs
        self._conf, self._nodes, self._gres, self._partitions = dict(conf), dict(nodes), gres, dict(partitions)
        self._release = None if slurm == slurm_releases.INSTALLED else slurm_releases.fetch(slurm)
        self._cgroups = NodeCgroups(self.root.name) if cgroups else None
        self.bin = self._release / "bin" if self._release else Path("/usr/bin")
        self._claim, self._port = _claim_ports()
        self._hosts = {}
        self._is_disturbed = False
        self._mounts = contextlib.ExitStack()
        self.flaky = FlakyFs(self.root / "flaky") if flaky else None

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self._hosts):
            self.crash(name)
        self._mounts.close()
        self._claim.close()
        if self._cgroups:
            until(self._cgroups.remove, "the nodes' cgroups to empty")
        shutil.rmtree(self.root, ignore_errors=True)

    def is_as_new(self):
        """Whether the test that has used it has left no mark that another could meet."""
        is_reconfigured = self._configuration() != self._first_conf
        return not (self._is_disturbed or is_reconfigured or self.queue()) and self._is_idle()

    def mark_as_changed(self):
        """No other test gets this cluster."""
        self._is_disturbed = True

    def _configuration(self):
        return [path.read_text() for path in (self.root / "slurm.conf", self.ssh_config) if path.exists()]

    def slurm(self, *argv, check=True, env=None, **options):
        self._is_disturbed |= argv[0] in ("scontrol", "sacctmgr") and argv[1] != "show"
        env = (env or os.environ) | self.env | {"PATH": f"{self.bin}:{SYSTEM_PATH}"}
        return subprocess.run(argv, env=env, capture_output=True, text=True, check=check, **options).stdout

    def queue(self, fields="%i %T %N %j"):
        return self.slurm("squeue", "--noheader", "--array", f"--format={fields}").splitlines()

    def occupy(self, *options, seconds=3000):
        """Another user's job, once it runs. Returns its id."""
        argv = ["sbatch", "--parsable", "--job-name=other", "--output=/dev/null", "--chdir=/", *options]
        job = self.slurm(*argv, f"--wrap=sleep {seconds}").strip()
        until(lambda: f"{job} RUNNING" in self.queue("%i %T"), "the other user's job", every=0.2)
        return job

    def occupy_half_of_each_node(self):
        return self.occupy("--nodes=4", "--ntasks-per-node=2", "--gres=gpu:1", "--mem=100M", "--time=50")

    def own_jobs(self, fields="%i"):
        return [line.partition(" ")[2] for line in self.queue(f"%j {fields}") if not line.startswith("other ")]

    def limit(self, *settings):
        """Set limits of the QOS that every job has, and wait for the controller to know them."""

        def known():
            return self.slurm("scontrol", "show", "assoc_mgr", "flags=qos")

        before = known()
        self.slurm("sacctmgr", "-i", "modify", "qos", "normal", "set", *settings)
        until(lambda: known() != before, "the new limits")

    def crash(self, name):
        """Power loss: every process on the host dies at once."""
        self._is_disturbed = True
        if host := self._hosts.pop(name, None):
            inside = [procs.identity(process.pid) for process in descendants(host.pid)]
            host.kill()
            host.wait()
            until(lambda: not any(map(procs.is_alive, inside)), f"{name} to die")

    def revive(self, name):
        self.crash(name)
        if name == "ctl":
            self._boot("ctl", "slurmctld -D -i")
            until(lambda: "UP" in self.slurm("scontrol", "ping", check=False), "the controller")
        else:
            sshd = f"/usr/sbin/sshd -f {self.root}/{name}.sshd -E {self.root}/{name}.sshd.log"
            self._boot(name, f"{sshd}; {self._cgroups.enter(name) if self._cgroups else ''} slurmd -D -b -N {name}")

    def freeze(self, name):
        self._signal(name, signal.SIGSTOP)

    def thaw(self, name):
        self._signal(name, signal.SIGCONT)

    @contextlib.contextmanager
    def covering(self, name, path, size="1m"):
        """On that host alone, an empty disk of this size is at the path, as if its mount were missing."""
        self._is_disturbed = True
        on_it = ["nsenter", f"--target={descendants(self._hosts[name].pid)[0].pid}", "--mount", "--pid"]
        subprocess.run([*on_it, "mount", "-t", "tmpfs", "-o", f"size={size}", "none", path], check=True)
        try:
            yield lambda *argv: subprocess.run([*on_it, *argv], check=False, capture_output=True)
        finally:
            subprocess.run([*on_it, "umount", "--lazy", path], check=True)

    def login(self, script, env=None, **options):
        """Run a script on a login node. When it ends, the node is gone, with every process on it."""
        self.crash("login")
        self._hosts["login"] = subprocess.Popen(
            self._as_host("login", script), env=(env or os.environ) | self.env, **options
        )
        return self._hosts["login"]

    @contextlib.contextmanager
    def ssh_login(self, name, settings, before):
        """A login node that runs `before` and then an sshd. Leaving this is its loss of power.

        Each listens on the same port, as if behind one name. Gives its processes.
        """
        own = [
            f"ListenAddress 127.0.0.1:{self.login_port}",
            f"HostKey {self.root}/host_key",
            "PidFile none",
            "UsePAM yes",
        ]
        own += [f"AuthorizedKeysFile {self.root}/user_key.pub", "StrictModes no", f"Banner {self.root}/banner"]
        own += ['ForceCommand printf "Welcome! {no newline"; eval "$SSH_ORIGINAL_COMMAND"']
        (self.root / f"{name}.sshd").write_text("\n".join([*settings, *own]) + "\n")
        (log := self.root / f"{name}.sshd.log").write_text("")
        self._boot(name, "; ".join([*before, f"/usr/sbin/sshd -D -f {self.root}/{name}.sshd -E {log}"]))
        try:
            until(lambda: "Server listening" in log.read_text(), f"{name}'s sshd")
            yield lambda: {process: command_line(process) for process in descendants(self._hosts[name].pid)}
        finally:
            was_disturbed = self._is_disturbed
            self.crash(name)
            self._is_disturbed = was_disturbed

    @property
    def login_port(self):
        return self._port + 12

    def host_pids(self):
        return {host.pid for host in self._hosts.values()}

    def host_pid(self, name):
        self.mark_as_changed()  # it is wanted for a signal, or to enter the host
        return self._hosts[name].pid

    def processes(self, name):
        """Each with its command line."""
        self.mark_as_changed()  # a test may signal them
        found = descendants(self._hosts[name].pid) if name in self._hosts else []
        return {process: command_line(process) for process in found}

    def await_idle(self):
        until(self._is_idle, "idle nodes", every=0.2)

    def _is_idle(self):
        states = self.slurm("sinfo", "--noheader", "--Node", "--format=%N %T", check=False).splitlines()
        return set(states) == {f"{name} idle" for name in NODES}

    def _signal(self, name, number):
        self._is_disturbed = True
        for _ in range(2):  # a process may fork between the listing and the signal
            for process in descendants(self._hosts[name].pid):
                ownership.send(process, number)

    def _as_host(self, name, script):
        steps = [
            f"hostname {name}",
            f"mount --bind {self.root}/hosts /etc/hosts",
            f"mount --bind {self.root} /etc/slurm",
        ]
        if self._release:  # slurmd starts its helper, and jobs may call the commands, by their usual paths
            for program in self.bin.iterdir():
                steps.append(f"mount --bind {program} {shutil.which(program.name, path=SYSTEM_PATH)}")
        if self._nfs and name in (*NODES, "login"):
            client = 2 + (*NODES, "login").index(name)
            steps += [nfs_guest.mount_command(self._nfs, self.root.name, self.home, client), 'cd "$PWD"']
        elif self._stale and (name in NODES or name.startswith("login")):
            caching = "nonempty,direct_io,attr_timeout=3,entry_timeout=3,negative_timeout=3"
            shared = [self.home, self.flaky.mount] if self.flaky else [self.home]
            steps += [*(f"bindfs -o {caching} {path} {path}" for path in shared), 'cd "$PWD"']
        # The shell stays as the first process, to reap orphans.
        steps += [f"({script}) <&0 &\nwait $!"]
        unshare = ["unshare", "--uts", "--pid", "--mount", "--fork", "--kill-child", "--mount-proc"]
        return [*unshare, "bash", "-ec", "\n".join(steps)]

    def _boot(self, name, script):
        with open(self.root / f"{name}.log", "ab") as log:
            # Should the tests be killed, their hosts go with them.
            argv = ["setpriv", "--pdeathsig=KILL", *self._as_host(name, script)]
            self._hosts[name] = subprocess.Popen(
                argv,
                env={"PATH": SYSTEM_PATH, **self.env},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _start(self):
        root = self.root
        root.chmod(0o755)
        for name in ("home", "state", "spool"):
            (root / name).mkdir()
        (root / "hosts").write_text(
            f"127.0.0.1 localhost ctl db login login1 login2 {socket.gethostname()} {' '.join(NODES)}\n"
        )
        if self._nfs:
            self._mounts.enter_context(nfs_guest.mounted(self._nfs, root.name, self.home))
        if self.flaky:
            self._mounts.enter_context(self.flaky)
        self._configure_slurm()
        self._configure_ssh()
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        files = f"--key-file={root}/munge.key --socket={root}/munge --pid-file={root}/munge.pid --seed-file={root}/munge.seed"
        self._boot("munge", f"munged --foreground --force {files}")
        until((root / "munge").exists, "munge")
        if self._accounting:
            self._start_accounting()
        for name in ("ctl", *NODES):
            self.revive(name)
        self.await_idle()
        self._is_disturbed, self._first_conf = False, self._configuration()

    def _configure_slurm(self):
        root, port = self.root, self._port
        settings = f"""
            ClusterName=tests SlurmctldHost=ctl(127.0.0.1) SlurmctldPort={port} SlurmUser=root
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny AuthInfo=socket={root}/munge
            StateSaveLocation={root}/state SlurmdSpoolDir={root}/spool/%n
            SlurmctldPidFile={root}/ctl.pid SlurmdPidFile={root}/%n.pid
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none MailProg=/bin/true
            JobAcctGatherType=jobacct_gather/linux JobAcctGatherParams=OverMemoryKill JobAcctGatherFrequency=2
            SelectType=select/cons_tres SelectTypeParameters=CR_Core_Memory DefMemPerCPU=500 GresTypes=gpu
            SlurmdParameters=config_overrides SlurmdTimeout=15 ReturnToService=2 KillWait=3 MessageTimeout=5
            MaxArraySize=101 PreemptType=preempt/partition_prio PreemptMode=REQUEUE
            SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=2
        """.split()
        if self._accounting:
            settings += f"""
                AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=127.0.0.1
                AccountingStoragePort={port + 10} AccountingStoragePass={root}/munge
                AccountingStorageEnforce=associations,limits,qos
            """.split()
        keys = dict(setting.split("=", 1) for setting in settings)
        self._conf = {key: value.format(root=root) if key == "AuthInfo" else value for key, value in self._conf.items()}
        if self._release:
            keys["PluginDir"] = self._release / "plugins"
            (root / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        if self._cgroups:
            keys |= {"ProctrackType": "proctrack/cgroup", "TaskPlugin": "task/cgroup"}
            keys |= {"JobAcctGatherType": "jobacct_gather/cgroup", "JobAcctGatherParams": None}
            (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n")
        lines = [*_pairs(keys | self._conf), *self._node_lines(), *self._partition_lines()]
        (root / "slurm.conf").write_text("\n".join(lines) + "\n")
        for gpu in (0, 1):
            os.mknod(root / f"gpu{gpu}", 0o20666, os.makedev(1, 3))
        gpus = [
            f"NodeName={name} Name=gpu {f'Type={kind}' if kind in line else ''} File={root}/gpu[0-1]"
            for (name, kind), line in zip(GPU_TYPES.items(), self._node_lines(), strict=True)
            if "gpu:" in line
        ]
        (root / "gres.conf").write_text("".join(f"{line} {self._gres}\n" for line in gpus))

    def _node_lines(self):
        """`nodes` has keys for all of them, or under a node's name for that one."""
        for_all = {key: value for key, value in self._nodes.items() if key not in NODES}
        for place, name in enumerate(NODES, 1):
            keys = {"NodeName": name, "NodeAddr": "127.0.0.1", "Port": self._port + place}
            keys |= {"CPUs": 4, "RealMemory": 4000, "Gres": f"gpu:{GPU_TYPES[name]}:2"}
            yield " ".join(_pairs(keys | for_all | self._nodes.get(name, {})))

    def _partition_lines(self):
        usual = {
            "main": {"PriorityTier": 2, "PreemptMode": "OFF", "Default": "YES"},
            "scavenge": {"PriorityTier": 1, "PreemptMode": "REQUEUE"},
        }
        for name in usual | self._partitions:
            keys = {"PartitionName": name, "Nodes": "ALL", "MaxTime": 60, "PriorityTier": 2, "PreemptMode": "OFF"}
            yield " ".join(_pairs(keys | usual.get(name, {}) | self._partitions.get(name, {})))

    def _configure_ssh(self):
        root = self.root
        os.makedirs("/run/sshd", exist_ok=True)
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key], check=True)
        (root / "known_hosts").write_text("tests " + (root / "host_key.pub").read_text())
        (root / "banner").write_text("Authorised users only {\n")
        client = []
        for place, name in enumerate(NODES, 5):
            server = [
                f"ListenAddress 127.0.0.1:{self._port + place}",
                f"HostKey {root}/host_key",
                "PidFile none",
                "UsePAM yes",
            ]
            server += [f"AuthorizedKeysFile {root}/user_key.pub", "StrictModes no", "PasswordAuthentication no"]
            server += [f"Banner {root}/banner", f"SetEnv XDG_CACHE_HOME={root}/cache-{name} HOME={root}/spool"]
            # A shell start-up file that talks, as many do.
            server += ['ForceCommand printf "Welcome! {no newline"; eval "$SSH_ORIGINAL_COMMAND"']
            (root / f"{name}.sshd").write_text("\n".join(server) + "\n")
            client += [f"Host {name}", f"  Port {self._port + place}"]
        client += [
            "Host *",
            "  HostName 127.0.0.1",
            f"  Port {self._port + 9}",
            "  HostKeyAlias tests",
            "  IdentitiesOnly yes",
        ]
        client += [f"  IdentityFile {root}/user_key", f"  UserKnownHostsFile {root}/known_hosts"]
        self.ssh_config.write_text("\n".join(client) + "\n")

    def _start_accounting(self):
        root, port = self.root, self._port
        store = f"--no-defaults --user=root --datadir={root}/db --tmpdir={root}/spool --innodb-log-file-size=8M"
        subprocess.run(["mariadb-install-db", *store.split()], check=True, capture_output=True)
        listen = f"--socket={root}/db.sock --bind-address=127.0.0.1 --port={port + 11} --skip-grant-tables"
        self._boot("mariadb", f"mariadbd {store} {listen} --innodb-flush-log-at-trx-commit=0")
        until((root / "db.sock").exists, "MariaDB")
        settings = f"""
            AuthInfo=socket={root}/munge DbdHost=db DbdAddr=127.0.0.1 DbdPort={port + 10} SlurmUser=root
            CommunicationParameters=NoInAddrAny PidFile={root}/dbd.pid StorageType=accounting_storage/mysql
            StorageHost=127.0.0.1 StoragePort={port + 11} StorageUser=root
        """
        settings += f"PluginDir={self._release}/plugins" if self._release else ""
        (root / "slurmdbd.conf").write_text("\n".join(settings.split()) + "\n")
        (root / "slurmdbd.conf").chmod(0o600)
        self._boot("db", "slurmdbd -D")

        def add_cluster():
            with contextlib.suppress(subprocess.CalledProcessError):
                return self.slurm("sacctmgr", "-i", "add", "cluster", "tests")

        until(add_cluster, "slurmdbd", every=0.3)
        self.slurm("sacctmgr", "-i", "add", "account", "lab")
        self.slurm("sacctmgr", "-i", "add", "user", "root", "account=lab")


class SharedCluster:
    """Lends one usual cluster to test after test. It is replaced once a test has broken or changed it."""

    def __init__(self):
        self._cluster = None

    @contextlib.contextmanager
    def borrow(self):
        self._cluster = self._cluster or Cluster().__enter__()
        yield self._cluster
        if self._cluster.is_as_new():
            subprocess.run(["rm", "-rf", *self._cluster.root.glob("cache-*")], check=True)  # the SSH hosts' own files
        else:
            self.close()

    def host_pids(self):
        return self._cluster.host_pids() if self._cluster else set()

    def close(self):
        if self._cluster:
            self._cluster.__exit__()
            self._cluster = None


if __name__ == "__main__":
    if reason := why_unavailable():
        sys.exit(reason)
    with Cluster() as cluster:
        os.environ["PATH"] = f"{cluster.bin}:{os.environ['PATH']}"
        print(f"SSH: ssh -F {shlex.quote(str(cluster.ssh_config))} n1. Leaving this shell ends the cluster.")
        sys.exit(subprocess.call(sys.argv[1:] or ["bash"], env=os.environ | cluster.env))
