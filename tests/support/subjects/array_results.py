"""An array whose script skips the work that it finds under the array's id."""

SCRIPT = """
    #!/bin/bash
    #SBATCH --array=1-3 -o /dev/null
    folder=out/$1/$SLURM_ARRAY_JOB_ID
    mkdir -p "$folder"
    [ -e "$folder/$SLURM_ARRAY_TASK_ID" ] || echo {} > "$folder/$SLURM_ARRAY_TASK_ID"
    ! ls | grep -qx "broken-$SLURM_ARRAY_TASK_ID"
    """


def write_script(project, result):
    project.write("job.sh", SCRIPT.replace("{}", result))


def results(project, argument=""):
    """For each array id, oldest first, what its elements have written."""
    folders = sorted((project.path / "out" / argument).iterdir())
    return ["".join(file.read_text().strip() for file in sorted(each.iterdir())) for each in folders]
