"""Optuna in two processes with a plain loop, on a task of real_tasks.py.

    python optuna_task.py PLAN.pt

The plan has the product's model class and its encoded rows, so that both sides train the same. The
loop indexes tensors in memory, uses the fused AdamW, validates in one batch, and saves nothing.
Prints one line of JSON last: the time and the loss of each validation.
"""

import json
import math
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
import plain
import torch
import torch.nn.functional as F
from optuna.storages.journal import JournalFileBackend, JournalStorage
from torch import Tensor, nn

from orchestrator import Step, Task

PROCESSES = 2
Plan = dict[str, Any]
Batch = dict[str, Tensor]


def plain_loss(outputs: Tensor, batch: Batch) -> Step:
    labels = batch["labels"]
    loss = F.mse_loss if labels.is_floating_point() else F.cross_entropy
    return Step(loss(outputs, labels))


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    if isinstance(model, Task):
        return model.step(batch).loss
    return plain_loss(model(batch["inputs"]), batch).loss


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """A model may exempt some parameters from weight decay."""
    groups = [dict(group) for group in model.parameter_groups()] if isinstance(model, Task) else []
    grouped = {parameter for group in groups for parameter in group["params"]}
    return [*groups, {"params": [p for p in model.parameters() if p not in grouped]}]


def epochs(plan: Plan, params: dict[str, Any]) -> Iterator[float]:
    """Trains, and yields the validation loss after each epoch."""
    torch.manual_seed(plan["seed"])
    swept = {k.removeprefix("model."): v for k, v in params.items() if k.startswith("model.")}
    model = plan["model"](plan["info"], **(plan["arguments"] | swept))
    if isinstance(model, Task):
        model.objective = plain_loss
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(
        parameter_groups(model),
        params["optimizer.lr"],
        weight_decay=params.get("optimizer.weight_decay", 0.01),
        fused=True,
    )
    train, count = plan["train"], len(plan["train"]["labels"])
    total = plan["epochs"] * math.ceil(count / plan["batch_size"])
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, plain.schedule(params["schedule"], total))
    for _ in range(plan["epochs"]):
        model.train()
        for rows in torch.randperm(count).split(plan["batch_size"]):
            optimizer.zero_grad()
            batch = {name: values.index_select(0, rows) for name, values in train.items()}
            loss_of(model, batch).backward()
            nn.utils.clip_grad_norm_(parameters, params.get("train.grad_clip", 1.0), foreach=True)
            optimizer.step()
            rates.step()
        model.eval()
        with torch.no_grad():
            loss = loss_of(model, plan["validation"]).item()
        yield loss


def suggest(trial: optuna.Trial, space: dict[str, dict[str, Any]]) -> dict[str, Any]:
    for key, dimension in space.items():
        ((form, values),) = dimension.items()
        if form == "choice":
            trial.suggest_categorical(key, values)
        else:
            trial.suggest_float(key, *values, log=form == "loguniform")
    return trial.params


def open_study(plan: Plan, folder: Path, process: int) -> optuna.Study:
    seed = plan["seed"] * PROCESSES + process
    samplers = {
        "random": optuna.samplers.RandomSampler(seed),
        "tpe": optuna.samplers.TPESampler(seed=seed, constant_liar=True),
    }
    pruners = {
        "halving": optuna.pruners.SuccessiveHalvingPruner(1, 3),
        "hyperband": optuna.pruners.HyperbandPruner(1, plan["epochs"], 3),
        "median": optuna.pruners.MedianPruner(),
    }
    return optuna.create_study(
        study_name="sweep",
        storage=JournalStorage(JournalFileBackend(str(folder / "study.log"))),
        load_if_exists=True,
        sampler=samplers[plan["sampler"]],
        pruner=pruners[plan["pruner"]],
    )


def work(plan: Plan, folder: Path, process: int, deadline: float) -> None:
    study, validations = open_study(plan, folder, process), []
    while time.time() < deadline and (trial := study.ask()).number < plan["trials"]:
        losses = []
        for loss in epochs(plan, suggest(trial, plan["space"])):
            losses.append(loss if math.isfinite(loss) else math.inf)
            validations.append((time.time(), losses[-1]))
            trial.report(losses[-1], len(losses))
            is_last = len(losses) == plan["epochs"]
            if not is_last and (trial.should_prune() or time.time() >= deadline):
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, min(losses))
    (folder / f"{process}.json").write_text(json.dumps(validations))


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    plan = torch.load(sys.argv[1], weights_only=False)
    deadline = time.time() + plan["seconds"]
    with tempfile.TemporaryDirectory() as scratch:
        folder, context = Path(scratch), multiprocessing.get_context("fork")
        open_study(plan, folder, 0)
        others = [
            context.Process(target=work, args=(plan, folder, process, deadline))
            for process in range(1, PROCESSES)
        ]
        for other in others:
            other.start()
        work(plan, folder, 0, deadline)
        for other in others:
            other.join()
        each = [json.loads((folder / f"{n}.json").read_text()) for n in range(PROCESSES)]
    print(json.dumps(sorted(validation for own in each for validation in own)))


if __name__ == "__main__":
    main()
