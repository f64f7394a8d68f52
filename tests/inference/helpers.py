"""Small runs without Ray, on generated data."""

import numpy as np
import pandas as pd

from orchestrator import Experiment
from orchestrator.data.prepare.cache import prepare
from orchestrator.storage import Folder
from orchestrator.training.loop import Trainer
from orchestrator.usercode.snapshot import snapshot_code


def customers(rows=120, seed=0):
    random = np.random.default_rng(seed)
    age, plan = random.normal(40, 10, rows).round(1), random.choice(["basic", "plus"], rows)
    churn = np.where(age + 10 * (plan == "plus") > 45, "left", "stayed")
    return pd.DataFrame({"age": age, "plan": plan, "bill": 1000 + 20 * age, "churn": churn})


def train(folder, experiment=None, **settings):
    """The run's path, and its outcome."""
    defaults = {"model": "mlp", "train": {"epochs": 4}, "optimizer": {"lr": 0.02}}
    experiment = experiment or Experiment.from_dict(defaults | settings)
    run = Folder.at(folder / "run")
    snapshot_code(experiment, run)
    data = prepare(experiment, Folder.at(folder / "cache"), engine="local").open()
    return run.local, Trainer(experiment, data, run).run()
