"""Scripts that signal, requeue, cancel or submit themselves. Each runs under real sbatch too, and must write the same."""

import os
import re
import subprocess
import sys
from datetime import datetime

import pytest
from harness import BIN, also_with_cgroups, kill, with_cgroups
from subjects.recovery import HOG
from subjects.sbatch_stages import REPORT, write_chain
from testbed import until

from outlast.formats.sbatch.values import read_begin

# A training of three steps. It saves under its job's id, and takes one step for each start.
TRAIN = """\
mkdir -p "runs/$SLURM_JOB_ID"
step=$(ls "runs/$SLURM_JOB_ID" | wc -l)
save() { echo "in the same job: $(srun -n1 sh -c "[ \\$SLURM_JOB_ID = $SLURM_JOB_ID ] && echo yes")" > "runs/$SLURM_JOB_ID/$step"; }
"""
IDIOMS = {
    "trap-and-requeue": f"""#SBATCH --time=1 --signal=B:USR1@59 --requeue
{TRAIN}
[ "$step" != 2 ] || {{ trap '' USR1; echo "finished after $SLURM_RESTART_COUNT" > result; exit 0; }}
trap 'save; scontrol requeue $SLURM_JOB_ID; exit 0' USR1
sleep 100 & wait
""",
    "requeue-by-its-whole-path": f"""{TRAIN}
[ "$step" != 2 ] || {{ echo finished > result; exit 0; }}
trap '' TERM; save; /usr/bin/scontrol requeue $SLURM_JOB_ID; exit 0
""",
    # As Lightning does.
    "a-step-requeues-its-element": """#SBATCH --array=3,8 --time=1 --signal=USR1@59
cat > "train$SLURM_ARRAY_TASK_ID.py" <<'END'
import os, signal, subprocess, time
index = os.environ["SLURM_ARRAY_TASK_ID"]
def requeue(*_):
    os.makedirs(f"runs/{os.environ['SLURM_JOB_ID']}")
    subprocess.call(["scontrol", "requeue", f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"])
signal.signal(signal.SIGUSR1, requeue)
os.makedirs("runs", exist_ok=True)
if os.environ["SLURM_JOB_ID"] not in os.listdir("runs"):
    time.sleep(100)
open(f"result{index}", "w").write("resumed")
END
srun python3 "train$SLURM_ARRAY_TASK_ID.py"
""",
    "submits-itself": """#SBATCH --output=/dev/null
echo "link ${1:-1}, carrying ${CARRIED:-nothing} and ${GIVEN:-nothing}" > "link${1:-1}"
export CARRIED=from-${1:-1}
[ "${1:-1}" = 3 ] || sbatch --dependency=afterok:$SLURM_JOB_ID --export=ALL,GIVEN=x "$0" $((${1:-1} + 1))
""",
    "queues-its-successor-first": """next=$(sbatch --parsable --dependency=afterany:$SLURM_JOB_ID job.sbatch)
step=$(ls | grep -c ^step); touch "step$step"
[ "$step" = 2 ] || exit 1
scancel "$next"
""",
    "finds-its-own-file": """#SBATCH --array=1 -J 'my job' -o out.txt
PATH=/usr/bin:/bin
shown=$(scontrol show job $SLURM_JOB_ID)
realpath --relative-to=. "$(echo "$shown" | awk -F= '/Command=/ {print $2}')"
realpath --relative-to=. "$(echo "$shown" | sed -n 's/ *StdOut=//p')"
realpath --relative-to=. "$(squeue -h -j $SLURM_JOB_ID -o %o)"
scontrol show job ${SLURM_ARRAY_JOB_ID}_1 | grep -o 'ArrayTaskId=.*'
scontrol write batch_script $SLURM_JOB_ID - | cmp - "$0" && echo "the same script"
""",
    "only-speaks-of-it": """echo "to stop this: scancel \\$SLURM_JOB_ID, or scontrol requeue" > said
false && scancel $SLURM_ARRAY_JOB_ID
sbatch --dependency=afterok:$SLURM_JOB_ID --output=/dev/null --wrap='touch after' > /dev/null
""",
    "for-pbs": """#PBS -N sim -o sim.txt
#PBS -l nodes=2:ppn=2,walltime=00:05:00
#PBS -v GIVEN=1
echo "$SLURM_JOB_NAME $SLURM_NTASKS $SLURM_JOB_NUM_NODES $GIVEN $(squeue -h -j $SLURM_JOB_ID -o %l)"
""",
    "names-its-log-by-the-start": """#SBATCH --array=1-2 -o log-%r-%2r-%S.txt --open-mode=append
echo here
""",
}
CANCELS = {
    "its-job": ("touch started; scancel $SLURM_JOB_ID; sleep 20; touch went-on", 1),
    "its-array": (
        '#SBATCH --array=1-6%1\ntouch "ran$SLURM_ARRAY_TASK_ID"\n'
        "[ $SLURM_ARRAY_TASK_ID != 2 ] || { scancel $SLURM_ARRAY_JOB_ID; sleep 20; touch went-on; }",
        1,
    ),
    "those-that-wait": (
        '#SBATCH --array=1-6%1\n[ $SLURM_ARRAY_TASK_ID != 1 ] || scancel "${SLURM_ARRAY_JOB_ID}_[2-3]"\n'
        "[ $SLURM_ARRAY_TASK_ID != 4 ] || scancel --state=PENDING $SLURM_ARRAY_JOB_ID\n"
        'touch "ran$SLURM_ARRAY_TASK_ID"',
        3,
    ),
}


def files_in(folder):
    """Without jobs' ids, which differ, and without the logs that hold Slurm's own notices."""
    paths = [path for path in folder.rglob("*") if path.is_file() and not re.search(r"/(\.outlast|slurm-)", str(path))]
    names = (re.sub(r"runs/\d+|(?<=-)s\w{13}", "ID", str(path.relative_to(folder))) for path in paths)
    return sorted(zip(names, (path.read_text() for path in paths), strict=True))


class Twins:
    """One script in two folders: for sbatch, and for outlast."""

    def __init__(self, site, text):
        self.site, self.theirs, self.ours = site, site.path / "theirs", site.path / "ours"
        self._hurried = set()
        for name in ("theirs", "ours"):
            site.write(f"{name}/job.sbatch", f"#!/bin/bash\n#SBATCH --mem=200M\n{text}\n")

    def start(self, *options):
        self.site.cluster.slurm("sbatch", "job.sbatch", cwd=self.theirs, env=self.site.env)
        self._run = self.site.start("run", "job.sbatch", *options, cwd=self.ours, stderr=subprocess.STDOUT)

    def finish(self, code=0):
        """Returns what outlast said."""
        until(lambda: not self._hurry_sbatch() and self._run.poll() is not None, "both to end", timeout=240, every=0.5)
        said = self._run.stdout.read()
        assert self._run.returncode == code, said
        until(lambda: not self.site.cluster.queue(), "what they have submitted to end", every=0.3)
        assert files_in(self.ours) == files_in(self.theirs), said
        assert len(files_in(self.ours)) > 1
        return said

    def _hurry_sbatch(self):
        """Slurm makes a requeued job wait for two minutes. Returns the jobs that are not outlast's."""
        jobs = [line.split() for line in self.site.cluster.queue("%i %V %r %j") if ".outlast-" not in line]
        for job, since in {(job, since) for job, since, reason, *_ in jobs if reason == "BeginTime"} - self._hurried:
            self.site.cluster.slurm("scontrol", "update", f"JobId={job}", "StartTime=now+2", check=False)
            self._hurried.add((job, since))
        return jobs

    def causes(self):
        tasks = self.site.json("status", "--tasks", "--dir", self.ours / ".outlast/job")["tasks"]
        return [[attempt["cause"] for attempt in task["attempts"]] for task in tasks]


@with_cgroups()
@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_writes_what_it_does_under_sbatch(site, idiom):
    twins = Twins(site, IDIOMS[idiom])
    twins.start()
    said = twins.finish()
    assert ("has submitted job" in said) == (idiom == "only-speaks-of-it"), said
    assert not list(twins.ours.glob(".outlast/job/inputs/resubmitted*"))


@with_cgroups()
@pytest.mark.parametrize("what", CANCELS)
def test_a_script_that_cancels_is_not_run_again_and_is_no_success(site, what):
    text, code = CANCELS[what]
    twins = Twins(site, text)
    twins.start("--retries", 2)
    assert "ran `scancel` on" in twins.finish(code)
    assert all(len(causes) <= 1 for causes in twins.causes())


INTERRUPTED = f"""{TRAIN}
[ "$step" != 1 ] || {{ scontrol show job $SLURM_JOB_ID | grep -o 'JobState=[A-Z]*' > result; exit; }}
save; touch saved; sleep 200
"""


@also_with_cgroups()
def test_a_preempted_script_finds_what_it_saved_under_its_job_id(site):
    twins = Twins(site, f"#SBATCH --partition=scavenge\n{INTERRUPTED}")
    twins.start()
    until(lambda: len(list(site.path.glob("*/saved"))) == 2, "both to save")
    site.cluster.slurm("scancel", site.cluster.occupy("--nodes=4", "--exclusive"))
    twins.finish()
    assert twins.causes() == [["preempted", None]]


@with_cgroups()
def test_a_script_whose_node_dies_finds_what_it_saved_under_its_job_id(site):
    twins = Twins(site, INTERRUPTED)
    twins.start("--on", "quick")
    until(lambda: len(list(site.path.glob("*/saved"))) == 2, "both to save")
    for node in set(site.cluster.queue("%N")):
        site.cluster.crash(node)
    twins.finish()
    assert twins.causes() == [["node_lost", None]]


@with_cgroups()
def test_slurm_itself_says_when_the_warning_is_due(site):
    """A job of one minute would be warned by outlast's own clock. Slurm's may come up to a minute early."""
    site.write(
        "job.sbatch",
        """
        #!/bin/bash
        #SBATCH --mem=200M --time=60 --signal=B:USR1@120
        echo "$SLURM_JOB_ID" >> ids
        [ ! -e saved ] || { trap '' USR1; exit; }
        trap 'touch saved; exit 0' USR1
        mark began; sleep 200 & wait
        """,
    )
    site.outlast("run", "job.sbatch", "--detach")
    site.await_marks("began")
    site.cluster.slurm("scontrol", "update", f"JobId={site.read('ids').strip()}", "TimeLimit=2")
    site.outlast("wait")
    assert site.causes() == {"job": ["timeout", None]} and len(set(site.read("ids").split())) == 1


@with_cgroups()
def test_a_step_that_runs_out_of_memory_is_found_however_much_is_printed_after_it(site):
    site.write("job.sbatch", f"#!/bin/bash\n#SBATCH --mem=150M\nsrun {HOG.format(400, 5)}; seq 30000\n")
    site.outlast("run", "job.sbatch", code=1)
    assert site.causes() == {"job": ["oom"]}


def test_a_requeue_outlasts_the_login_node(site):
    site.write("job.sbatch", f"#!/bin/bash\n#SBATCH --mem=200M\n{INTERRUPTED}")
    site.outlast("run", "job.sbatch", "--detach")
    until(lambda: "saved" in os.listdir(site.path), "it to save")
    (job,) = os.listdir(site.path / "runs")
    kill(site.coordinator())
    site.cluster.slurm("scontrol", "requeue", job)
    until(lambda: "PENDING" in "".join(site.cluster.queue("%T")), "the requeue")
    site.cluster.slurm("scontrol", "update", f"JobId={job}", "StartTime=now+2", check=False)
    until(lambda: "result" in os.listdir(site.path), "it to finish", timeout=150)
    site.outlast("wait")
    assert os.listdir(site.path / "runs") == [job]
    site.assert_clean()


@pytest.mark.parametrize(
    "text", ["now+90minutes", "tomorrow", "teatime", "3:05 pm", "00:00:01", "0704", "2031-01-20T12:30"]
)
def test_begin_means_what_it_does_to_sbatch(site, text):
    job = site.cluster.slurm("sbatch", "--parsable", f"--begin={text}", "--wrap=true").strip()
    theirs = site.cluster.slurm("squeue", "-h", "-j", job, "-O", "EligibleTime,SubmitTime").split()
    site.cluster.slurm("scancel", job)
    eligible, submitted = (datetime.fromisoformat(each).timestamp() for each in theirs)
    assert read_begin(text, submitted) == pytest.approx(eligible, abs=5)


@with_cgroups()
def test_a_chain_of_scripts_is_a_recipe(site):
    write_chain(site)
    site.run("--on", "slurm")
    assert site.read("copy") == REPORT and len(site.marks("ran")) == 6
    site.assert_clean()


def test_an_agent_starts_without_the_variables_that_its_python_needs_and_the_script_lacks_them(site):
    """The Python is a stand-in for one from a module, which finds its own library only by LD_LIBRARY_PATH."""
    check = '[[ $LD_LIBRARY_PATH == */module/lib* ]] || { echo "libpython.so: not found"; exit 127; }'
    python = site.write("env/bin/python", f'#!/bin/bash\n{check}\nexec -a "$0" {sys.executable} "$@"\n')
    python.chmod(0o755)
    for name in ("pyvenv.cfg", "lib"):
        (site.path / "env" / name).symlink_to(BIN.parent / name)
    site.write("job.sbatch", '#!/bin/bash\n#SBATCH --mem=200M --export=NONE -o out\necho "${LD_LIBRARY_PATH-unset}"\n')
    command = [python, BIN / "outlast", "run", "job.sbatch"]
    subprocess.run(command, cwd=site.path, env=site.env | {"LD_LIBRARY_PATH": "/module/lib"}, check=True)
    assert site.read("out") == "unset\n"
    assert str(python) in next(site.path.glob(".outlast/job/agents/*/inbox*")).read_text()


def test_a_script_that_submits_itself_past_the_wrappers_fails_and_leaves_no_job(site):
    site.write(
        "job.sbatch", f"#!/bin/sh\n#SBATCH --mem=200M\nPATH={site.cluster.bin}:$PATH\nsbatch --hold job.sbatch\n"
    )
    assert "in a way that outlast cannot follow" in site.outlast("run", "job.sbatch", code=1).text
    site.assert_clean()
