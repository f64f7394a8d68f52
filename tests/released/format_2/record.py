"""Stores runs made by commit df41ee1, and its answers, in fixtures/format-2/:

    RELEASE/bin/python tests/released/format_2/record.py

Each job is stored twice: finished, and killed on the way.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image

import orchestrator

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE.parent.parent / "text")]

import observations  # noqa: E402
from helpers import reviews, save_tiny  # noqa: E402
from make_fixtures import PROJECT, RUNS, SCRATCH, pack, refuse_close_calls, write_data  # noqa: E402

MLP = {"name": "mlp", "hidden_size": 6}
TRAIN = {"epochs": 4, "batch_size": 32, "save_every": 2, "callbacks": [{"name": "hooks.py:Tally"}]}

SINGLE_RUNS = {
    "folds": {"data": {"train": "customers.csv", "target": "churn", "folds": 3, "test": 0.1}},
    "grouped": {"data": {"train": "visits.csv", "target": "status", "group": "patient_id"}},
    # What later releases split, read or score in another way by default.
    "ungrouped": {
        "data": {"train": "visits.csv", "target": "status", "test": 0.1},
        "train": TRAIN | {"metrics": ["f1", "recall"]},
    },
    "dated": {"data": {"train": "sales.csv", "target": "sold", "test": 0.1}},
    "gaps": {
        "model": {"name": "ssm", "hidden_size": 8, "num_layers": 1, "state_dim": 4, "num_heads": 2},
        "data": {"train": "gaps.csv", "window": 16, "horizon": 2},
    },
    "jittered": {
        "data": {"train": "customers.csv", "target": "churn", "transform": "noise.py:jitter"}
    },
    "scans": {"data": {"train": "scans"}, "train": TRAIN | {"batch_size": 8}},
    "lora": {
        "model": {"name": "transformers", "pretrained": "tiny-bert", "lora": {"r": 2}},
        "data": {"train": "reviews.csv", "target": "label"},
    },
}
SPACE = {
    "optimizer.lr": {"loguniform": [1e-2, 3e-1]},
    "optimizer.momentum": {"uniform": [0.1, 0.8]},
}
SWEEPS = {
    search: {
        "seed": seed,
        "data": {"train": "customers.csv", "target": "churn"},
        "train": TRAIN | {"keep_checkpoints": 1, "save_every": 5},
        "optimizer": {"name": "sgd"},
        "sweep": {
            "trials": 14,
            "search": search,
            "asha": {"grace": 1, "reduction_factor": 2},
            "concurrency": 1,
            "space": SPACE,
        },
    }
    for search, seed in {"bayes": 7, "tpe": 1}.items()
}
SCRIPT = {
    "run": "fit.py",
    "params": {"save_to": "{trial.folder}/model.txt"},
    "metrics": {"val/loss": r"valid loss (\S+)"},
    "scaling": {"cpus_per_worker": 1},
    "sweep": {
        "trials": 4,
        "search": "random",
        "concurrency": 1,
        "space": {"params.lr": {"uniform": [0.0, 1.0]}},
    },
}


def write_more_data(prefix, rows):
    random = np.random.default_rng(rows + 1)
    patient = np.arange(rows) // 4
    pulse = random.normal(70, 8, rows).round(1)
    visits = {
        "patient_id": [f"P{number:03}" for number in patient],
        "pulse": np.where(np.arange(rows) % 25 == 3, -9999, pulse),
        "weight": (60 + patient % 30 + random.normal(0, 1, rows)).round(1),
        "status": np.where(pulse > 75, "ill", "well"),
    }
    price = random.normal(10, 2, rows).round(2)
    sales = {
        "day": pd.date_range("2024-01-01", periods=rows),
        "price": price,
        "sold": (np.arange(rows) / 10 - price + random.normal(0, 1, rows)).round(2),
    }
    hours = np.arange(rows + 16)
    level = (np.sin(hours / 3) + random.normal(0, 0.1, len(hours))).round(3)
    gaps = {
        "time": pd.date_range("2024-01-01", periods=len(hours), freq="h"),
        "level": np.where(hours % 5 == 2, np.nan, level),
    }
    for name, table in {"visits": visits, "sales": sales, "gaps": gaps}.items():
        pd.DataFrame(table).to_csv(f"{prefix}{name}.csv", index=False)
    reviews(rows, seed=rows).to_csv(f"{prefix}reviews.csv", index=False)
    for number in range(min(rows, 40)):
        folder = Path(f"{prefix}scans", ("dark", "light")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(20_000, size=(6, 6)) + 30_000 * (number % 2)
        Image.fromarray(pixels.astype(np.uint16)).save(folder / f"{number}.png")


def write_experiment(name, settings):
    common = {"seed": 1, "model": MLP, "train": TRAIN, "optimizer": {"lr": 0.02}}
    common |= {"scaling": {"cpus_per_worker": 1}, "tracking": False}
    whole = settings if "run" in settings else common | settings
    Path(f"{name}.yaml").write_text(json.dumps(whole, indent=1))
    return orchestrator.Experiment.from_file(f"{name}.yaml")


def run_and_kill(name, start, step, *arguments):
    """Kills the job at a step of its trial or fold number `start`."""
    signs = Path(tempfile.mkdtemp())
    hold = {"HOLD": f"{start},{step}", "HOLD_FOLDER": str(signs)}
    command = [*arguments, f"{name}.yaml", "--out", RUNS / f"killed_{name}"]
    job = psutil.Popen([sys.executable, "-m", "orchestrator", *command], env=os.environ | hold)
    while not (signs / "holding").exists():
        assert job.poll() is None, f"{name} ended before it could be killed."
        time.sleep(0.2)
    time.sleep(2)
    processes = [job, *job.children(recursive=True)]
    subprocess.run(["kill", "-KILL", *(str(process.pid) for process in processes)])
    job.wait()


def run_jobs():
    import ray

    for name, settings in SINGLE_RUNS.items():
        orchestrator.train(write_experiment(name, settings), RUNS / name, in_process=True)
        run_and_kill(name, 1 if name == "folds" else 0, 7, "train", "--in-process")
    ray.init("local", num_cpus=2, include_dashboard=False)
    try:
        orchestrator.sweep(write_experiment("script", SCRIPT), RUNS / "script")
        for name, settings in SWEEPS.items():
            orchestrator.sweep(write_experiment(name, settings), RUNS / name)
    finally:
        ray.shutdown()
    for name in SWEEPS:
        outcome = observations.outcome(RUNS / name)
        refuse_close_calls(name, outcome)
        # Between two rungs, and before a trial that ASHA stops only if it recalls earlier scores.
        pairs = itertools.pairwise(outcome["trials"])
        victim = [trial for trial, after in pairs if trial["steps"] > after["steps"] == 5][-1]
        run_and_kill(name, victim["trial"], 7, "sweep")


def model_answers(name, settings):
    predictor, data = orchestrator.load(RUNS / name), f"new_{settings['data']['train']}"
    predictions = predictor.predict(data).drop(columns="file", errors="ignore")
    return {
        "data": data,
        "predictions": observations.columns(predictions),
        "scores": predictor.evaluate(data),
    }


def make(target):
    for prefix, rows in {"": 200, "new_": 12}.items():
        write_data(prefix, rows)
        write_more_data(prefix, rows)
    for unused in ("loads.csv", "words.csv", "sequences.npz", "images.npz"):
        for prefix in ("", "new_"):
            Path(prefix + unused).unlink()
    save_tiny("tiny-bert", "bert")
    run_jobs()
    models = SINGLE_RUNS | SWEEPS
    folders = sorted(path.parent for path in RUNS.glob("*/journal"))
    answers = {
        "unbroken": {name: observations.outcome(RUNS / name) for name in models},
        "status": {run.name: orchestrator.status(run).to_dict() for run in folders},
        "models": {name: model_answers(name, settings) for name, settings in models.items()},
        "interface": {
            "names": orchestrator.__all__,
            "flags": observations.flags(),
            "settings": list(observations.setting_keys()),
        },
    }
    target.mkdir(parents=True, exist_ok=True)
    for name, entries in answers.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
        (target / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    pack(target / "project.tar.xz")


if __name__ == "__main__":
    print(f"Recording {Path(orchestrator.__file__).parent}")
    shutil.copytree(HERE / "project", PROJECT)
    shutil.copy(HERE.parent / "project" / "hooks.py", PROJECT)
    try:
        os.chdir(PROJECT)
        SCRATCH.mkdir()
        make(HERE.parent / "fixtures" / "format-2")
    finally:
        shutil.rmtree(PROJECT)
