"""Runs `tests/nfs` in a virtual machine that has a real NFS server and cgroup v2. Run as `nfs_guest.py [PYTEST ARGS]`.

The guest is Debian's kernel under QEMU's emulation, so it needs root and Debian, but no KVM. It has no network card,
and its root is this machine's, read-only.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import slurm_releases
from slurm_releases import CACHE

INSIDE = "OUTLAST_TESTS_IN_NFS_GUEST"
SLURM = "24.11"  # earlier releases need systemd on cgroup v2
CLIENTS = 6  # each has a network namespace, since NFS 4 takes all mounts in one for the same client
EXPORT = Path("/mnt/export")
KERNEL = CACHE / "kernel"
PACKAGES = {"qemu-system-x86_64": "qemu-system-x86", "rpc.nfsd": "nfs-kernel-server", "modprobe": "kmod"}
PACKAGES |= {"ip": "iproute2", "mkfs.ext4": "e2fsprogs", "busybox": "busybox-static"}
_PASSED = "the guest's tests have passed"
_BEFORE_THE_TESTS = f"""
    mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
    mount -t cgroup2 cgroup /sys/fs/cgroup; echo +cpu +memory > /sys/fs/cgroup/cgroup.subtree_control
    mkdir /dev/shm /dev/pts; mount -t devpts pts /dev/pts; ln -s /proc/self/fd /dev/fd
    for folder in /run /mnt /dev/shm /var/lib/nfs; do mount -t tmpfs tmpfs $folder; done
    hostname guest; ip link set lo up
    modprobe --dirname={KERNEL} --all crc32c_generic ext4 nfsd nfsv3 nfsv4 veth
    for n in $(seq {CLIENTS}); do
        ip netns add client$n; ip link add server$n type veth peer name client netns client$n
        ip address add 10.0.$n.1/24 dev server$n; ip link set server$n up
        ip -n client$n address add 10.0.$n.2/24 dev client; ip -n client$n link set client up
    done
    mkdir -p {EXPORT} /run/tmp /run/rpcbind /var/lib/nfs/v4recovery; touch /var/lib/nfs/etab /var/lib/nfs/rmtab
    mount /dev/vda {EXPORT}; mount -t nfsd nfsd /proc/fs/nfsd
    rpcbind; exportfs -io rw,no_root_squash,no_subtree_check,fsid=0 10.0.0.0/16:{EXPORT}; rpc.mountd
    rpc.nfsd --grace-time=10 --lease-time=10 4
"""


def mount_command(version, name, path, client):
    """Mounts that folder of the export with the usual options. `client` is from 1 to `CLIENTS`."""
    source, options = (f"{EXPORT}/{name}", "nolock,") if version == "3" else (f"/{name}", "")
    mount = f"mount -t nfs -o {options}vers={version} 10.0.{client}.1:{source} {shlex.quote(str(path))}"
    return f"nsenter --net=/run/netns/client{client} unshare --uts sh -c {shlex.quote(f'hostname c{client}; {mount}')}"


@contextlib.contextmanager
def mounted(version, name, path, client=1):
    (EXPORT / name).mkdir(exist_ok=True)
    path.mkdir(exist_ok=True)
    subprocess.run(mount_command(version, name, path, client), shell=True, check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def _fetch_kernel():
    """It is only unpacked, so nothing that boots this machine changes."""
    if KERNEL.exists():
        return
    CACHE.mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=CACHE))
    subprocess.run(["apt-get", "-qq", "update"], check=False)
    needs = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"], text=True).split()
    subprocess.run(["apt-get", "-qq", "download", needs[needs.index("Depends:") + 1]], cwd=draft, check=True)
    (package,) = draft.glob("*.deb")
    subprocess.run(["dpkg", "--extract", package, draft], check=True)
    package.unlink()
    subprocess.run(["depmod", "--basedir", draft, _release_in(draft)], check=True)
    draft.rename(KERNEL)


def _release_in(kernel):
    return next((kernel / "lib/modules").iterdir()).name


def _make_initrd(folder, arguments):
    """Its whole job is to mount this machine's root, and to start this program there."""
    files = folder / "initrd"
    (files / "root").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), files)
    asked = ["modprobe", f"--dirname={KERNEL}", f"--set-version={_release_in(KERNEL)}", "--show-depends", "--all"]
    listing = subprocess.check_output([*asked, "virtio_pci", "virtio_blk", "9pnet_virtio", "9p"], text=True)
    modules = dict.fromkeys(word for word in listing.split() if word.endswith(".ko"))
    lines = ["#!/busybox sh", *(f"/busybox insmod /{Path(shutil.copy(each, files)).name}" for each in modules)]
    lines.append("/busybox mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 host /root")
    program = [sys.executable, __file__, "--inside", json.dumps(arguments)]
    lines.append(f"exec /busybox switch_root /root {shlex.join(program)}")
    (files / "init").write_text("\n".join(lines) + "\n")
    (files / "init").chmod(0o755)
    subprocess.run("find . | ./busybox cpio -o -H newc > ../initrd.cpio", shell=True, cwd=files, check=True)
    return folder / "initrd.cpio"


def _boot(arguments):
    import testbed

    if reason := testbed.why_unavailable() or testbed.install(PACKAGES):
        sys.exit(reason)
    os.environ["PATH"] += os.pathsep + testbed.SYSTEM_PATH
    _fetch_kernel()
    slurm_releases.fetch(SLURM)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["mkfs.ext4", "-q", disk := f"{folder}/disk", "1G"], check=True, stdout=subprocess.DEVNULL)
        argv = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", str(os.cpu_count()), "-m", "4000"]
        argv += ["-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]
        argv += ["-kernel", next(KERNEL.glob("boot/vmlinuz-*")), "-initrd", _make_initrd(Path(folder), arguments)]
        argv += ["-append", "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off"]
        argv += ["-drive", f"file={disk},format=raw,if=virtio"]
        argv += ["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as guest:
            has_passed = False
            for line in guest.stdout:
                print(line, end="", flush=True)
                has_passed |= line.strip() == _PASSED
    sys.exit(not has_passed)


def _be_the_guests_first_process(arguments):
    env = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "HOME": "/run",
        "TMPDIR": "/run/tmp",
        "LANG": "C.UTF-8",
        INSIDE: "1",
    }
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "--color=no",
        "-pno:cacheprovider",
        "-pno:hypothesispytest",
        "--timeout=900",
    ]
    has_prepared = subprocess.run(["/bin/bash", "-ec", _BEFORE_THE_TESTS], env=env).returncode == 0
    root = Path(__file__).parents[2]
    if has_prepared and subprocess.run([*pytest, "tests/nfs", *arguments], cwd=root, env=env).returncode == 0:
        print(_PASSED, flush=True)
    subprocess.run("stty sane; busybox poweroff -f", shell=True, env=env)  # the first waits for the output


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        _be_the_guests_first_process(json.loads(sys.argv[2]))
    else:
        _boot(sys.argv[1:])
