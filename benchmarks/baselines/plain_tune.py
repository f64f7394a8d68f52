"""Ray Tune at its fastest: a function, `reuse_actors`, and no Ray Train, dashboard or loggers.

python plain_tune.py PLAN.json
"""

import json
import os
import tempfile
from typing import Any

import plain
import ray
import torch
from ray import tune


def train(config: dict[str, Any], plan: dict[str, Any], splits: Any) -> None:
    torch.set_num_threads(1)
    model = plain.build_model(plan["hidden"])
    for scores in plain.epochs(model, plan["trials"][config["number"]], splits, plan["epochs"]):
        tune.report(scores)


def main() -> None:
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    plan = plain.read_plan()
    splits = plain.read_splits(plan["folder"])
    ray.init("local", include_dashboard=False, logging_level="ERROR")
    asha = tune.schedulers.ASHAScheduler(max_t=plan["epochs"], grace_period=1, reduction_factor=3)
    with tempfile.TemporaryDirectory() as scratch:
        results = tune.Tuner(
            tune.with_parameters(train, plan=plan, splits=splits),
            param_space={"number": tune.grid_search(list(range(len(plan["trials"]))))},
            tune_config=tune.TuneConfig(
                metric="loss", mode="min", scheduler=asha, reuse_actors=True
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()
        best = min(result.metrics["loss"] for result in results)
        epochs = sum(result.metrics["training_iteration"] for result in results)
    print(json.dumps({"best_loss": best, "epochs": epochs}))


if __name__ == "__main__":
    main()
