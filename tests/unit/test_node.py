"""The agent's small judgements of its node: control groups, GPUs' load, patterns and containers."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.agent.attempts import match_lines
from outlast.agent.attempts.usage import GpuLoad, GpuUsage
from outlast.agent.health.gpu_sampling import Card
from outlast.agent.launch import containers
from outlast.agent.node import cgroups, gpus


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "max 100000\n"}, 3),
        ("0::/a", {"a/cpu.max": "max 100000\n"}, None),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "50000\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "-1\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_cpu_quota_is_the_lowest_on_the_way_up(tmp_path, membership, files, cpus):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.cpu_limit(str(tmp_path), str(tmp_path / "membership")) == cpus


def test_what_nvidia_smi_says_of_processes():
    pmon = """
# gpu         pid   type     sm    mem    enc    dec    jpg    ofa    command
# Idx           #    C/G      %      %      %      %      %      %    name
    0       1234     C     45     10      -      -      -      -    python train
    0       1235     C      -      -      -      -      -      -    python
    1          -     -      -      -      -      -      -      -    -
"""
    assert gpus.parse_process_utilisation(pmon) == {("0", 1234): 45, ("0", 1235): 0}
    apps = "gpu_uuid, pid, used_gpu_memory [MiB]\nGPU-a-1, 1234, 900 MiB\nGPU-a-1, 1235, [N/A]\n"
    assert gpus.parse_process_memory(apps) == {("GPU-a-1", 1234): 900, ("GPU-a-1", 1235): None}


@given(st.text("# gpuidsm01-,GPU\n", max_size=80))
def test_no_text_from_nvidia_smi_raises(text):
    assert all(
        pid >= 0 for _, pid in gpus.parse_process_utilisation("# gpu pid sm\n" + text) | gpus.parse_process_memory(text)
    )


@pytest.mark.parametrize(
    ("card", "neighbours", "load"),
    [
        (Card(GpuLoad(80, 5000), {1: 300, 9: 4000}, {}), [], (80, 300)),  # 9 is somebody else's
        (Card(GpuLoad(80, 5000), {}, {}), [], (80, 5000)),
        (Card(GpuLoad(80, 5000), {1: 300, 2: 4000}, {1: 5, 2: 75}), [{2}], (5, 300)),
        (Card(GpuLoad(80, 5000), {1: 300, 2: 4000}, {}), [{2}], (None, 300)),  # pmon is not supported
        (Card(GpuLoad(80, 5000), {1: 300, 2: 4000}, {1: 0, 2: 0}), [{2}], (None, 300)),
        (Card(GpuLoad(80, 5000), {71: 300, 72: 4000}, {71: 5}), [{2}], (None, None)),  # we are in a container
        (Card(GpuLoad(0, 5000), {}, {}), [{2}], (0, None)),
        (Card(GpuLoad(80, 5000), {2: 4000}, {2: 80}), [{2}], (0, 0)),
    ],
)
def test_a_task_is_never_credited_with_its_neighbours_load(card, neighbours, load):
    assert card.load_of({1}, neighbours) == load


def test_only_a_stretch_of_idle_samples_is_idle_time():
    usage = GpuUsage(["0", "1"], began=0)
    for second, first in enumerate([90, 0, 90, 0, 0, 0, 90, 90], 1):
        usage.add({"0": GpuLoad(first, 1), "1": GpuLoad(0, 1)}, second * 5)
    assert usage.idle_stretches(40) == {"1": 40}
    assert usage.idle_seconds(40) == (20 + 40) / 2


@given(
    st.sampled_from([".*", ".*?", ""]),
    st.sampled_from(["ab", "^a", "a$", "a|b", "(a)b.*", ""]),
    st.text("ab\n", max_size=8),
)
def test_a_leading_wildcard_changes_nothing_that_is_found(start, rest, text):
    assert bool(match_lines.search([start + rest], text.encode())) == bool(re.search(start + rest, text, re.M))


@pytest.mark.parametrize(
    ("wrap", "command"),
    [
        ("podman run --rm image", "podman"),
        ("sudo /usr/bin/docker --context far run image run", "sudo /usr/bin/docker --context far"),
        ("docker compose run web", None),
        ("docker exec box", None),
        ("apptainer run image", None),
    ],
)
def test_a_container_is_removed_by_the_command_that_ran_it(tmp_path, wrap, command):
    words = wrap.split()
    container = containers.follow(words, {}, str(tmp_path), "")
    if command is None:
        assert container is None and words == wrap.split()
    else:
        assert words[len(command.split()) + 1].startswith("--label=outlast.task=")
        assert f'\n{command} kill "$id"' in tmp_path.joinpath(container.removal).read_text()
