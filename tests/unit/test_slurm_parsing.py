"""What we make of Slurm's options and answers, and of a node's own files. No cluster is needed."""

import resource
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.agent.node import cgroups, share
from outlast.agent.schedulers.slurm import scancel, srun
from outlast.backends.slurm import client, commands, replies, survey
from outlast.backends.slurm.options import SbatchSizeOptions
from outlast.client import doctor
from outlast.protocol.backend import JobPhase, JobRequest, Obstacle, Rejected, TryLater
from outlast.protocol.programs import GPU_VARIABLES
from outlast.protocol.resources import Capacity, Resources

POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


def answer_to(*lines):
    text = "".join(f"sbatch: error: {line}\n" for line in (*lines[:-1], f"Batch job submission failed: {lines[-1]}"))
    return replies.submit_answer(replies.Reply(1, "", text), is_array=False)


@pytest.mark.parametrize(
    ("lines", "obstacle"),
    [
        (["QOSMaxWallDurationPerJobLimit", POLICY], Obstacle.TIME),
        (["Requested time limit is invalid (missing or exceeds some limit)"], Obstacle.TIME),
        (["QOSMaxGRESPerUser", POLICY], Obstacle.SIZE),
        (["Memory specification can not be satisfied", replies.NO_SUCH_NODES], Obstacle.SIZE),
        (["QOSMinGRES", POLICY], None),
        (["Invalid account or account/partition combination specified"], None),
        (["Access/permission denied"], None),
        (["GPU jobs may run for 4 hours; try again", "Access/permission denied"], Obstacle.UNKNOWN),
        (["This queue is temporarily for staff only", "Unspecified error"], Obstacle.UNKNOWN),
    ],
)
def test_what_a_refusal_is_about(lines, obstacle):
    answer = answer_to(*lines)
    assert isinstance(answer, Rejected) and answer.obstacle is obstacle


@pytest.mark.parametrize("words", ["Unable to create job record, try again", "Resource temporarily unavailable"])
def test_slurms_own_passing_errors_are_no_refusal(words):
    assert isinstance(answer_to(words), TryLater)


@pytest.mark.parametrize(
    ("partitions", "reason", "phase", "obstacle"),
    [
        ("main", "PartitionTimeLimit", JobPhase.NEVER_STARTS, Obstacle.TIME),
        ("long,short", "PartitionTimeLimit", JobPhase.PENDING, Obstacle.SIZE),
        ("main", "QOSMaxCpuPerJobLimit", JobPhase.NEVER_STARTS, Obstacle.SIZE),
        ("main", "QOSMaxCpuPerUserLimit", JobPhase.PENDING, Obstacle.SIZE),
        ("main", "QOSMaxJobsPerUserLimit", JobPhase.PENDING, Obstacle.JOBS),
        ("main", "QOSMaxCpuMinutesPerJobLimit", JobPhase.NEVER_STARTS, Obstacle.BOTH),
        ("main", "AssocGrpCPURunMinutesLimit", JobPhase.PENDING, Obstacle.TIME),
        ("main", "No suitable topology unit found", JobPhase.PENDING, Obstacle.SIZE),
        ("main", "InvalidAccount", JobPhase.PENDING, None),
        ("main", "JobHeldUser", JobPhase.PENDING, None),
    ],
)
def test_what_a_pending_job_waits_for(partitions, reason, phase, obstacle):
    job = replies.parse_queue(f"7|N/A|PENDING||5:00|{partitions}|p-1x1|{reason}", "p-")["1x1"]
    assert (job.phase, job.obstacle) == (phase, obstacle) and job.seconds_left is None


@pytest.mark.parametrize("other", ["FAILED", "COMPLETING", "PENDING"])
def test_of_two_jobs_with_one_name_the_running_one_is_taken_for_ours(other):
    jobs = replies.parse_queue(f"7|N/A|{other}||5:00|main|p-1x1|None\n8|N/A|RUNNING|n1|5:00|main|p-1x1|None", "p-")
    assert jobs["1x1"].id == "8" and len(jobs) == 2


@given(st.text("ReservationName=Flags MAINT,StartTime2026-01T:|PartitionName\n", max_size=200))
def test_no_answer_breaks_a_parser(text):
    assert replies.parse_queue(text, "outlast-") == {}
    assert all(isinstance(begins, float) for begins, _ in survey.parse_maintenance(f"ReservationName={text}"))


# The user's options for sbatch


SIZING = st.sampled_from(
    [
        "--gres",
        "--gpus",
        "--gpus-per-node",
        "--gpus-per-task",
        "--cpus-per-task",
        "--cpus-per-gpu",
        "--ntasks",
        "--ntasks-per-node",
        "--mem",
        "--mem-per-cpu",
        "--mem-per-gpu",
        "--nodes",
    ]
)
VALUES = st.sampled_from(
    ["1", "2", "4", "0", "500M", "2G", "gpu", "gpu:2", "a100:1", "tmp:9,gpu:a100:1", "", "1-4", "x"]
)


@given(
    st.lists(st.tuples(SIZING, VALUES), max_size=3),
    st.builds(Resources, st.integers(1, 4), st.none() | st.integers(100, 3000), st.integers(0, 2)),
)
def test_a_job_holds_its_task_or_an_option_is_named(pairs, size):
    options = tuple(f"{name}={value}" for name, value in pairs)
    rules = SbatchSizeOptions(options)
    job = rules.applied_to(Capacity(size.cpus, size.mem or 0, size.gpus))
    if conflict := rules.conflict(size, 1):
        assert conflict.startswith(options)
    else:
        argv = commands.sbatch(JobRequest("", job, 60, options), "name", "out")
        assert job.holds(size) and all(option in argv for option in options)


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        (["--gres", "tmpspace:10"], "--gres=tmpspace:10,gpu:1", "--gres=gpu:1"),
        (["-G1"], "-G1", "--gres=gpu:1"),
        (["--mem-per-cpu=300"], "--cpus-per-task=4", "--mem=1000M"),
        (["-n", "2"], "--cpus-per-task=1", "--ntasks-per-node=1"),
    ],
)
def test_our_request_is_fitted_around_the_users_options(options, present, absent):
    job = SbatchSizeOptions(tuple(options)).applied_to(Capacity(2, 1000, 1))
    argv = commands.sbatch(JobRequest("", job, 60, tuple(options)), "name", "out")
    assert present in argv and absent not in argv


def test_other_resources_in_sbatchs_variable_are_kept_too(monkeypatch):
    monkeypatch.setenv("SBATCH_GRES", "gpu:4,tmpspace:10")
    assert "--gres=tmpspace:10,gpu:1" in commands.sbatch(JobRequest("", Capacity(1, 0, 1), 60, ()), "name", "out")


# A task's srun


OPTIONS = st.sampled_from(
    [
        ["-n2"],
        ["-n", "2"],
        ["-lu"],
        ["-ln", "2"],
        ["-K"],
        ["-K1"],
        ["--lab"],
        ["--prop"],
        ["--mem-per", "1G"],
        ["--mem", "1G"],
        ["--export=NONE"],
        ["--exclusive"],
        ["--container-image", "x"],
        ["--no-container-mount-home"],
        ["--container-writable"],
        ["-o", "-"],
    ]
)
COMMANDS = st.lists(st.sampled_from(["-n", "--gpus=1", "it's $(x)", "a=b", ""]), max_size=3).map(
    lambda rest: ["x", *rest]
)
SHARED = srun.Part("7", 2, [], True, True, {"G": "2,3"}, [], "", False)
PARTS = st.sampled_from(
    [SHARED, SHARED._replace(nodes=["n1"], ignore_term='trap "" TERM'), SHARED._replace(shares_cpus=False)]
)


def srun_help():
    return """
  -l, --label                 prepend task number to lines of stdout/err
      --mem=MB                minimum amount of real memory
      --mem-per-cpu=MB        maximum amount of real memory per allocated cpu
      --container-image=IMAGE
      --container-writable
      --no-container-mount-home
      --propagate[=rlimits]   propagate all [or specific list of] rlimits
"""


@given(st.lists(OPTIONS, max_size=4), COMMANDS, PARTS)
def test_sruns_command_is_found_and_passed_on_as_typed(options, command, part):
    words = [*(word for option in options for word in option), *command]
    parsed, rest, _ = srun.parse(words, srun_help)
    assert ([option.words for option in parsed], rest) == (options, command)
    assert srun.rewrite(words, part, {}, srun_help)[-len(command) :] == command


def test_nothing_is_put_after_an_option_that_may_or_may_not_take_a_value():
    words = ["--of-the-site", "python", "train.py"]
    assert srun.rewrite(["-n1", *words], SHARED, {}, srun_help)[-4:] == ["-n1", *words]


def test_on_amd_a_ranks_gpus_are_counted_within_its_own():
    part = SHARED._replace(gpu_variables={"ROCR": "2,3", "CUDA": "0,1"}, counted_from_0=["CUDA"])
    words = srun.rewrite(["-n2", "--gpus-per-task=1", "printenv", "ROCR", "CUDA"], part, {}, srun_help)
    command = srun.parse(words, srun_help).rest
    assert subprocess.check_output(command, env={"SLURM_LOCALID": "1"}).split() == [b"3", b"0"]


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ("-n2", ["2,3", "2,3"]),
        ("-n2 --gpus-per-task=1", ["2", "3"]),
        ("-n2 --gpus-per-task=1 --gpu-bind=none", ["2,3", "2,3"]),
        ("--ntasks-per-gpu=2", ["2", "2", "3", "3"]),
    ],
)
def test_each_rank_of_a_step_gets_its_part_of_the_tasks_gpus(options, seen):
    words = srun.rewrite([*options.split(), "printenv", "G"], SHARED, {}, srun_help)
    command, ranks = (
        srun.parse(words, srun_help).rest,
        [{"SLURM_LOCALID": str(rank)} for rank in range(len(seen))],
    )
    assert [subprocess.check_output(command, env=env, text=True).strip() for env in ranks] == seen
    assert not any(word.startswith(("--gpu", "--ntasks-per-gpu")) for word in words)


# A node's own files


def test_with_amds_driver_only_one_variable_names_the_gpus(monkeypatch, tmp_path):
    for name in GPU_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "4,5")
    monkeypatch.setattr(share, "_AMD_DRIVER", str(tmp_path / "kfd"))
    assert share.Devices().variables(["5"]) == {"CUDA_VISIBLE_DEVICES": "5", "ROCR_VISIBLE_DEVICES": "5"}
    (tmp_path / "kfd").touch()
    assert share.Devices().variables(["5"]) == {"CUDA_VISIBLE_DEVICES": "0", "ROCR_VISIBLE_DEVICES": "5"}


@pytest.mark.parametrize(
    ("membership", "folder", "name"),
    [("4:memory:/a/b\n0::/", "memory/a", "memory.limit_in_bytes"), ("0::/a/b", "a", "memory.max")],
)
def test_the_lowest_limit_of_the_cgroups_above_us_counts(tmp_path, membership, folder, name):
    (tmp_path / folder / "b").mkdir(parents=True)
    (tmp_path / folder / name).write_text(f"{300 * 2**20}\n")
    (tmp_path / folder / "b" / name).write_text("max\n")
    (tmp_path / "membership").write_text(membership)
    assert cgroups.memory_limit_mb(str(tmp_path), str(tmp_path / "membership")) == 300


def test_loginds_files_are_read_where_it_does_not_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "logind.conf").write_text("[Login]\n#KillUserProcesses=yes\n")
    assert not doctor.kills_at_logout((str(tmp_path),))
    (tmp_path / "logind.conf.d").mkdir()
    (tmp_path / "logind.conf.d/site.conf").write_text("[Login]\nKillUserProcesses = yes\n")
    assert doctor.kills_at_logout((str(tmp_path),))


@pytest.mark.parametrize(
    ("words", "others"),
    [
        ("7", []),
        ("--full -Q 7", []),
        ("5,7 9", ["5", "9"]),
        ("77", None),
        ("7.0", None),
        ("--signal=USR1 7", None),
        ("-M elsewhere 7", None),
        ("--name 7", None),
        ("", None),
    ],
)
def test_only_a_plain_scancel_of_its_own_job_is_kept_from_slurm(words, others):
    assert scancel.other_jobs(words.split(), "7") == others


def test_a_command_that_cannot_be_started_is_tried_again():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        reply = client.call(["true"])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert replies.submit_answer(reply, is_array=False) == TryLater("true could not be started: Too many open files")
