"""Optuna with its successive-halving pruner, on one thread. It saves and logs nothing.

    python optuna_sweep.py PLAN.json [PROCESSES]

Several processes share their study through Optuna's journal file.
"""

import json
import multiprocessing
import sys
import tempfile
from typing import Any

import optuna
import plain
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage


def open_study(journal: str | None) -> optuna.Study:
    return optuna.create_study(
        study_name="sweep",
        storage=JournalStorage(JournalFileBackend(journal)) if journal else None,
        load_if_exists=True,
        sampler=optuna.samplers.RandomSampler(),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3),
    )


def work(plan: dict[str, Any], study: optuna.Study) -> None:
    splits = plain.read_splits(plan["folder"])
    while (trial := study.ask()).number < len(plan["trials"]):
        model, params = plain.build_model(plan["hidden"]), plan["trials"][trial.number]
        losses = []
        for scores in plain.epochs(model, params, splits, plan["epochs"]):
            losses.append(scores["loss"])
            trial.report(scores["loss"], len(losses))
            if len(losses) < plan["epochs"] and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, min(losses))


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    plan, processes = plain.read_plan(), int(sys.argv[2]) if sys.argv[2:] else 1
    with tempfile.TemporaryDirectory() as scratch:
        journal = f"{scratch}/study.log" if processes > 1 else None
        study = open_study(journal)
        helpers = [
            multiprocessing.get_context("fork").Process(
                target=lambda: work(plan, open_study(journal))
            )
            for _ in range(processes - 1)
        ]
        for helper in helpers:
            helper.start()
        work(plan, study)
        for helper in helpers:
            helper.join()
        losses = [loss for trial in study.trials for loss in trial.intermediate_values.values()]
    print(json.dumps({"best_loss": min(losses), "epochs": len(losses)}))


if __name__ == "__main__":
    main()
