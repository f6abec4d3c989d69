"""An Optuna search whose hopeless trials are stopped while they run. Run as `python search.py [SITE]`."""

import concurrent.futures
import sys
import time

import optuna
from optuna.trial import TrialState

import outlast

TRIALS, AT_ONCE, STEPS = 12, 4, 30
FOLDER = ".outlast/search"


def train(rate):
    """Gradient descent on x squared. It needs nothing of Optuna's: it only reports its loss."""
    x, losses = 10.0, []
    for step in range(STEPS):
        x -= rate * 2 * x
        losses.append(x * x)
        # The pruner compares trials step by step, and only the latest of each metric reaches the program.
        outlast.record(step=step, loss=x * x, losses=losses)
        time.sleep(0.2)
    return x * x


def main(site=None):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    running = {}
    with outlast.Executor(on=site, dir=FOLDER, reuse=True) as executor:
        run = outlast.open(FOLDER)
        while running or len(study.trials) < TRIALS:
            while len(running) < AT_ONCE and len(study.trials) < TRIALS:
                trial = study.ask()
                rate = trial.suggest_float("rate", 1e-3, 0.4, log=True)
                running[executor.using(name=trial.number).submit(train, rate)] = trial
            concurrent.futures.wait(running, timeout=0.5, return_when="FIRST_COMPLETED")
            ended = [future for future in running if future.done()]
            so_far = {row["name"]: row.get("losses", []) for row in run.results()}  # of running tasks too
            for future, trial in list(running.items()):
                losses = so_far.get(str(trial.number), [])
                for step in range(len(study.trials[trial.number].intermediate_values), len(losses)):
                    trial.report(losses[step], step)
                if future in ended and future.exception():
                    study.tell(running.pop(future), state=TrialState.FAIL)
                elif future in ended:
                    study.tell(running.pop(future), future.result())
                elif trial.should_prune():
                    executor.stop(future)
                    study.tell(running.pop(future), state=TrialState.PRUNED)
                    print(f"trial {trial.number} pruned after {len(losses)} of {STEPS} steps")
    print(f"best rate {study.best_params['rate']:.3g}, loss {study.best_value:.3g}")


if __name__ == "__main__":
    main(*sys.argv[1:])
