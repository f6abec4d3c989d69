"""What the tests of ssh share between layers."""

import subprocess


def hidden_from_hosts(site, tmp_path, hosts=("n1", "n2")):
    """A folder in whose place each host has an empty one of its own."""
    hidden = tmp_path / "runs"
    hidden.mkdir()
    site.cluster.mark_as_changed()
    for node in hosts:
        mount = f"mount -t tmpfs none {hidden}"
        subprocess.run(["ssh", "-F", site.cluster.ssh_config, node, mount], check=True, capture_output=True)
    return hidden
