"""Ray's documented way to tune a Ray Train job: a new TorchTrainer inside each Tune trial.

    python ray_recipe.py PLAN.json

It saves no checkpoint and logs nothing to MLflow. The dashboard is on, because without it the
placement group of a stopped trial is never freed.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import plain
import ray
import ray.train
import ray.train.torch
from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback
from ray.tune.schedulers import ASHAScheduler


def train_on_worker(config: dict[str, Any]) -> None:
    plan = config["plan"]
    model = ray.train.torch.prepare_model(plain.build_model(plan["hidden"]))
    splits, params = plain.read_splits(plan["folder"]), plan["trials"][config["number"]]
    for scores in plain.epochs(model, params, splits, plan["epochs"]):
        ray.train.report(scores)


def drive_trial(config: dict[str, Any]) -> None:
    ray.train.torch.TorchTrainer(
        train_on_worker,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig(
            name=f"trial-{config['number']}",
            storage_path=config["storage"],
            callbacks=[TuneReportCallback()],
        ),
    ).fit()


def main() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    plan = plain.read_plan()
    ray.init("local", runtime_env={"env_vars": {"PYTHONPATH": str(Path(__file__).parent)}})
    with tempfile.TemporaryDirectory() as storage:
        numbers = tune.grid_search(list(range(len(plan["trials"]))))
        results = tune.Tuner(
            # No CPU for the trial itself, so that every core has a training worker.
            # Tune refuses a trial that asks for nothing.
            tune.with_resources(drive_trial, {"cpu": 0, "memory": 1 << 20}),
            param_space={"plan": plan, "storage": storage, "number": numbers},
            tune_config=tune.TuneConfig(
                metric="loss",
                mode="min",
                scheduler=ASHAScheduler(max_t=plan["epochs"], grace_period=1, reduction_factor=3),
                max_concurrent_trials=int(ray.cluster_resources()["CPU"]),
            ),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
        if results.errors:
            raise results.errors[0]
        losses = [loss for result in results for loss in result.metrics_dataframe["loss"]]
    ray.shutdown()
    print(json.dumps({"best_loss": min(losses), "epochs": len(losses)}))


if __name__ == "__main__":
    main()
