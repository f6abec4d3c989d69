"""A chain of batch scripts, as it would be submitted with --dependency."""

SCRIPTS = {
    "prepare.sbatch": "#SBATCH -o prepare.out\necho data > data",
    "train.sbatch": "#SBATCH --array=1-2 -c 2 --dependency=afterok:1 -o /dev/null\n"
    'echo "$(cat data) $1 $2 $SLURM_CPUS_PER_TASK" > "model-$1-$SLURM_ARRAY_TASK_ID"',
    "report.sbatch": "#SBATCH -o report.out\ncat model-*",
}
CHAIN = """
stages:
  prepare: {sbatch: prepare.sbatch}
  train:
    sbatch: [train.sbatch, $lr, a b]
    matrix: {lr: [0.1, "x;y"]}
    needs: [prepare]
  report: {sbatch: report.sbatch, needs: [train]}
  after: {run: cp report.out copy, needs: [report]}
"""
REPORT = "data 0.1 a b 2\n" * 2 + "data x;y a b 2\n" * 2


def write_chain(project):
    for name, text in SCRIPTS.items():
        project.write(name, f"#!/bin/bash\n#SBATCH --mem=200M\n{text}\nmark ran\n")
    project.recipe(CHAIN)
