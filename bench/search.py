"""A `search` on synthetic learning curves, beside plain Optuna with the same sampler, pruner and seeds."""

import json
import statistics

import testbed
from subjects.search import write_search

from bench.timing import on_cluster, timed

SEEDS, TRIALS, SLOTS, STEPS, SECONDS = range(10), 60, 4, 50, 10
SPACE = {
    "lr": {"log": [1e-5, 1e-1]},
    "dropout": {"uniform": [0, 0.5]},
    "width": {"int": [64, 512]},
    "optimizer": ["adam", "sgd"],
}

# Both sides train with this, and are judged by the files that it writes.
CURVES = f"""
    import math, os, random, time

    def losses(log, lr, dropout, width, optimizer):
        floor = 0.1 + 0.15 * (math.log10(lr) + 3) ** 2 + 2 * (dropout - 0.2) ** 2 + abs(width - 320) / 1500
        floor += 0.1 * (optimizer == "sgd")
        pace, noise, began = 6 + 10 * dropout, random.Random(f"{{lr}}{{width}}"), time.time()
        os.makedirs(os.path.dirname(log), exist_ok=True)
        with open(log, "w", buffering=1) as file:
            print(0, began, "nan", file=file)
            for step in range(1, {STEPS} + 1):
                time.sleep(max(0, began + step * {SECONDS / STEPS} - time.time()))
                loss = floor + math.exp(-step / pace) * (1 + noise.gauss(0, 0.1))
                print(step, time.time(), loss, file=file)
                yield step, loss
"""
TRAIN = """
    import json, os, curves
    given = os.environ
    values = float(given["lr"]), float(given["dropout"]), int(given["width"]), given["optimizer"]
    with open(given["OUTLAST_METRICS"], "a", buffering=1) as metrics:
        for step, loss in curves.losses(f"{given['logs']}/{given['trial']}", *values):
            print(json.dumps({"step": step, "loss": loss}), file=metrics)
"""
PLAIN = f"""
    import sys, optuna, curves
    seed, logs = int(sys.argv[1]), sys.argv[2]

    def objective(trial):
        values = (trial.suggest_float("lr", 1e-5, 1e-1, log=True), trial.suggest_float("dropout", 0, 0.5),
                  trial.suggest_int("width", 64, 512), trial.suggest_categorical("optimizer", ["adam", "sgd"]))
        for step, loss in curves.losses(f"{{logs}}/{{trial.number}}", *values):
            trial.report(loss, step)
            if step < {STEPS} and trial.should_prune():
                raise optuna.TrialPruned
        return loss

    sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
    optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner()).optimize(objective, {TRIALS}, n_jobs={SLOTS})
"""


def with_outlast(project, seed, logs):
    search = {"min": "loss", "trials": TRIALS, "prune": "median", "seed": seed, "space": SPACE}
    stage = {"search": search, "env": {"logs": logs}, "run": "python -S train.py"}
    project.write(f"{logs.replace('/', '-')}.yaml", json.dumps({"stages": {"t": stage}}))
    return f"outlast run {logs.replace('/', '-')}.yaml -j {SLOTS}"


def with_optuna(_project, seed, logs):
    return f"python plain.py {seed} {logs}"


def trials_in(project, logs):
    """The lines of each: step, time and loss."""
    files = list((project.path / logs).iterdir())
    assert len(files) == TRIALS
    return [[tuple(map(float, line.split())) for line in path.read_text().splitlines()] for path in files]


def busy_share(trials):
    """Until the last trial has started. After that there is no work for a free slot."""
    first, last = min(own[0][1] for own in trials), max(own[0][1] for own in trials)
    return sum(min(own[-1][1], last) - own[0][1] for own in trials) / (SLOTS * (last - first))


def search(project):
    """60 trials of 10 s in four slots, with TPE and median pruning"""
    for name, text in {"curves.py": CURVES, "train.py": TRAIN, "plain.py": PLAIN}.items():
        project.write(name, text)
    for name, command in {"Optuna": with_optuna, "outlast": with_outlast}.items():
        started = "".join(f"{command(project, seed, f'{name}/{seed}')} & own+=($!)\n" for seed in SEEDS)
        timed(project, started + 'for each in "${own[@]}"; do wait "$each"; done')
        studies = [trials_in(project, f"{name}/{seed}") for seed in SEEDS]
        bests = sorted(min(own[-1][2] for own in trials if own[-1][0] == STEPS) for trials in studies)
        saved = statistics.median(1 - sum(own[-1][0] for own in trials) / (TRIALS * STEPS) for trials in studies)
        busy = statistics.median(map(busy_share, studies))
        print(
            f"  {name:<10}best {statistics.median(bests):.4f} ({bests[0]:.4f} to {bests[-1]:.4f}), "
            f"{saved:.1%} of the steps saved, slots {busy:.1%} busy",
            flush=True,
        )
    if not testbed.why_unavailable():
        pruning_on_slurm()


def pruning_on_slurm():
    """The later a trial reports, the longer its mailbox has been quiet."""
    run = """
        [ $trial -ge 5 ] || { report 1 1; report 2 $x; exit; }
        trap 'echo $reported $(date +%s.%N) > "lag-$trial"; exit' TERM
        sleep $((trial * 9 - 44)); reported=$(date +%s.%N); report 1 9; await never & wait
    """
    with on_cluster() as (_, project):
        write_search(project, run, 13, prune="median")
        timed(project, "outlast run r.yaml --on slurm")
        times = [map(float, path.read_text().split()) for path in project.path.glob("lag-*")]
        lags = sorted(stopped - reported for reported, stopped in times)
        print(
            f"  on the test cluster, {len(lags)} trials are stopped {lags[0]:.1f} to {lags[-1]:.1f} s after their report"
        )
