"""A user's program, written against release 0.1.0. It must go on running as it is.

It uses every public name with its documented members, and writes into the working directory.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MaxMetric

import orchestrator

EXPERIMENT = """
model: {name: "program.py:Rebuilding", width: 8}
data: {train: points.csv, target: side}
train:
  epochs: 50
  ema_decay: 0.5
  gradient_checkpointing: 1
  callbacks: [{name: "program.py:StopAt", step: 18}]
optimizer: {lr: 0.05}
scaling: {cpus_per_worker: 1}
"""


class Rebuilding(orchestrator.Task):
    couples_rows = True

    def __init__(self, data, width):
        super().__init__()
        assert isinstance(data, orchestrator.DataInfo)
        assert (data.problem, data.classes) == ("classification", ("left", "right"))
        self.encoder = nn.Sequential(nn.Linear(data.input_shape[0], width), nn.Tanh())
        self.classifier = nn.Linear(width, data.output_size)
        self.decoder = nn.Linear(width, data.input_shape[0])
        self.updates = torch.zeros(())

    def step(self, batch):
        logits, embeddings = self.predict(batch)
        standard = self.score(logits, batch)
        error = F.mse_loss(self.decoder(embeddings), batch["inputs"])
        rows, position = len(batch["labels"]), self.position
        metrics = {**standard.metrics, "rebuild_error": (error, batch["inputs"].numel())}
        if self.training:
            assert (position.offset, position.batch_size) == (0, 32)
            assert position.update == self.updates and isinstance(position.seed, int)
        observed = {"last_class": (batch["labels"].float(),)}
        return orchestrator.Step(standard.loss + 0.1 * error, metrics, rows, observed=observed)

    def predict(self, batch):
        embeddings = self.encoder(batch["inputs"])
        return orchestrator.Prediction(outputs=self.classifier(embeddings), embeddings=embeddings)

    def whole_set_metrics(self):
        return {"last_class": MaxMetric()}

    def parameter_groups(self):
        return [{"params": list(self.decoder.parameters()), "weight_decay": 0.0, "lr_scale": 0.5}]

    def checkpoint_layers(self):
        return [self.encoder]

    def after_update(self, average):
        assert isinstance(average, Rebuilding) and average is not self
        self.updates += 1

    def may_be_best(self):
        return self.position.update <= 15

    def training_state(self):
        return {"updates": self.updates}

    def load_training_state(self, states):
        self.updates = states[0]["updates"]

    def artifacts(self, batch):
        return [orchestrator.Artifact(name="rows.txt", content=b"%d" % len(batch["inputs"]))]


class StopAt(orchestrator.Callback):
    def __init__(self, step):
        self.step, self.losses = step, []

    def on_start(self, run):
        assert (run.rank, run.step, run.total_steps) == (0, 0, 250)
        assert isinstance(run.model, Rebuilding)

    def on_update(self, run, loss):
        self.losses.append(float(loss))
        assert sorted(group["lr"] for group in run.optimizer.param_groups) == [0.025, 0.05]
        if run.step == self.step:
            run.stop()

    def on_validation(self, run, metrics):
        run.log({"val/error": 1 - metrics["val/accuracy"], "val/updates": len(self.losses)})

    def on_end(self, run, status):
        run.log({f"ended_{status}": 1})

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class Linear(nn.Linear):
    def __init__(self, data):
        super().__init__(data.input_shape[0], data.output_size)


def raised(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except orchestrator.OrchestratorError as error:
        return error
    raise AssertionError(f"{function.__name__} raised nothing")


def train_from_a_file(frame):
    Path("points.yaml").write_text(EXPERIMENT)
    mistake = raised(orchestrator.Experiment.from_file, "points.yaml", ["train.epocs=1"])
    assert isinstance(mistake, orchestrator.InputError) and "epocs" in str(mistake)

    experiment = orchestrator.Experiment.from_file(path="points.yaml", overrides=["seed=1"])
    result = orchestrator.train(experiment=experiment, out="runs/one", address=None, quiet=True)
    assert isinstance(result, orchestrator.Result) and Path(result.folder).samefile("runs/one")
    assert (result.status, result.metric, result.mode) == ("finished", "val/loss", "min")
    assert result.to_dict() == json.loads(Path("runs/one/result.json").read_text())
    assert orchestrator.status(directory="runs/one") == result
    [trial], best = result.trials, result.best
    assert (trial.trial, trial.status, trial.steps, trial.error) == (0, "completed", 18, None)
    assert trial.mlflow_run_id and result.mlflow["tracking_uri"].endswith("runs/mlflow.db")
    assert (best.trial, best.step, best.params) == (0, 15, {})
    assert best.metrics["val/updates"] == 15 and best.metrics["val/last_class"] == 1
    assert best.metrics["val/error"] < 0.15 and best.metrics["val/rebuild_error"] > 0
    assert "ended_completed" in Path("runs/one/history.json").read_text()
    assert {file.read_text() for file in Path("runs/one/artifacts").rglob("*.txt")} == {"32"}

    predictor, heard = orchestrator.load(directory="runs/one"), []
    predictions = predictor.predict(frame, embeddings=True)
    assert predictions.index.equals(frame.index) and len(predictions["embedding"].iloc[0]) == 8
    assert np.allclose(predictions["probability_left"] + predictions["probability_right"], 1)
    predictor.predict_to("points.csv", "out.parquet", progress=heard.append, address=None)
    assert list(pd.read_parquet("out.parquet")["prediction"]) == list(predictions["prediction"])
    scores = predictor.evaluate("points.csv", progress=heard.append, address=None)
    assert np.isclose(scores["accuracy"], (predictions["prediction"] == frame["side"]).mean())
    assert scores["rows"] == 200 and heard.count(200) == 2
    assert orchestrator.load("runs/one/last").evaluate(frame)["loss"] < scores["loss"]

    exported = orchestrator.export(
        directory="runs/one",
        format="mlflow",
        output="model",
        register="points",
        model="program.py:Rebuilding",
        example="points.csv",
    )
    assert exported.model_uri == "models:/points/1" and Path("model/MLmodel").is_file()


def sweep_objects(frame):
    space = {"optimizer.lr": {"choice": [1e-4, 0.1]}}
    settings = {"model": Linear, "data": {"train": frame, "target": "side"}, "tracking": False}
    experiment = orchestrator.Experiment.from_dict(
        settings=settings | {"sweep": {"search": "grid", "asha": False, "space": space}},
        overrides=["train.epochs=3", "sweep.concurrency=1", "scaling.cpus_per_worker=1"],
    )
    result = orchestrator.sweep(experiment=experiment, out="runs/many", address=None, quiet=True)
    assert result.best.params == {"optimizer.lr": 0.1} and result.confirmation is None
    table = result.to_pandas()
    assert list(table["optimizer.lr"]) == [trial.params["optimizer.lr"] for trial in result.trials]
    assert list(table["val/loss"]) == [trial.metrics["val/loss"] for trial in result.trials]

    again = orchestrator.resume(
        directory="runs/many",
        overrides=["train.keep_checkpoints=1"],
        address=None,
        quiet=True,
        model=Linear,
        data=frame,
    )
    assert (again.status, again.best, again.error) == ("finished", result.best, None)
    assert orchestrator.load("runs/many", model=Linear).evaluate(frame)["accuracy"] > 0.85

    next(Path("runs/many/journal").iterdir()).write_text("damaged\n")
    failure = raised(orchestrator.status, "runs/many")
    assert isinstance(failure, orchestrator.RunError) and failure.result is None


def update_in_a_loop():
    def make(precision, schedule):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        return model, orchestrator.Updater(
            model,
            optimizer,
            precision=precision,
            loss_scale=8.0 if precision == "fp16" else "dynamic",
            grad_clip=1.0,
            ema_decay=0.9,
            schedule=schedule,
            total_steps=4,
        )

    ways = {"fp32": "linear", "bf16": {"name": "linear"}, "fp16": lambda t, total: 1 - t / total}
    for precision, schedule in ways.items():
        model, updater = make(precision, schedule)
        rows = torch.full((4, 1), 2.0)

        def loss_of(part, model=model):
            return orchestrator.Step(loss=model(part).float().mean(), count=len(part))

        # The gradient is 2, and is clipped to 1.
        updates = [updater.update(loss_of, rows.chunk(2)) for _ in range(2)]
        seen = [(update.loss, update.grad_norm, update.lr, update.skipped) for update in updates]
        assert np.allclose(seen, [(0, 2, 0.5, False), (-1, 2, 0.375, False)], atol=1e-4)
        assert model.weight.item() < updater.average.weight.item() < 0
        assert updater.divergence() is None

        twin, resumed = make(precision, schedule)
        resumed.load_state_dict(updater.state_dict())
        assert resumed.average.weight == updater.average.weight
        assert resumed.update(lambda part, twin=twin: twin(part).mean(), [rows]).lr == 0.25


if __name__ == "__main__":
    points = np.random.default_rng(0).normal(size=(200, 2)).round(3)
    frame = pd.DataFrame(points, columns=["x", "y"], index=range(100, 300))
    frame["side"] = np.where(frame["x"] < 0, "left", "right")
    frame.to_csv("points.csv", index=False)
    update_in_a_loop()
    train_from_a_file(frame)
    sweep_objects(frame)
    print("All is as documented.")
