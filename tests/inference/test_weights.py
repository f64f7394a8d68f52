"""`data.weight` and the settings of the loss, from a file to a saved model."""

import shutil

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.config import yaml_io
from orchestrator.config.resolved import objectives_of, resolved
from orchestrator.data.prepare.cache import prepare
from orchestrator.inference import ensemble
from orchestrator.jobs.preflight import preflight
from orchestrator.storage import Folder
from orchestrator.training.contract import Observer
from orchestrator.training.folds import cross_validate
from orchestrator.training.saved_model import score_test
from tests.data.helpers import everything, prepared_in
from tests.inference.helpers import customers, train
from tests.test_manual import blocks

TABM = {"name": "tabm", "members": 2, "hidden_size": 8, "bins": 4, "dropout": 0.0}
CODE = """
import torch
import torchmetrics

def pinball(outputs, labels, quantile):
    return torch.maximum(quantile * (labels - outputs), (quantile - 1) * (labels - outputs))

class LargestTarget(torchmetrics.MaxMetric):
    higher_is_better = True

    def update(self, predicted, true):
        super().update(true)
"""


def rows(count=60, seed=0):
    return customers(count, seed).assign(size=np.arange(count) % 4)


def test_tabm_takes_a_weight_as_so_many_copies_of_the_row(tmp_path):
    frame = rows()[["plan", "churn", "size"]]
    copies = frame.loc[frame.index.repeat(frame["size"])].drop(columns="size")
    settings = {"epochs": 3, "batch_size": 200, "class_weights": "balanced", "label_smoothing": 0.1}
    chances = []
    for name, data in {"a": {"train": frame, "weight": "size"}, "b": {"train": copies}}.items():
        data |= {"target": "churn", "validation": 0}
        run, _ = train(tmp_path / name, model=TABM, data=data, train=settings)
        chances.append(orchestrator.load(run).predict(frame[["plan"]])["probability_left"])
    np.testing.assert_allclose(*chances, atol=1e-5)


def test_test_and_evaluate_score_the_mean_of_folds_alike(tmp_path, caplog):
    held = rows(30, seed=1)
    data = {"train": rows(), "test": held, "target": "churn", "weight": "size", "folds": 2}
    settings = {"epochs": 2, "class_weights": {"left": 3}, "metrics": ["f1"], "metric": "val/f1"}
    chosen = Experiment.from_dict({"model": TABM, "data": data, "train": settings})
    opened, run = prepare(chosen, Folder.at(tmp_path), engine="local").open(), Folder.at(tmp_path)
    assert "val/f1" in cross_validate(chosen, opened, run, Observer()).metrics
    model = orchestrator.load(tmp_path)
    found, predicted = model.evaluate(held), model.predict(held.drop(columns=["size", "churn"]))
    tested = ensemble.score_test(chosen, opened, run)
    assert tested == pytest.approx({f"test/{name}": value for name, value in found.items()})
    f1 = sk.f1_score(held["churn"], predicted["prediction"], pos_label=model.positive_class)
    by_class, chances = np.where(held["churn"] == "left", 3, 1), predicted["probability_stayed"]
    loss = sk.log_loss(held["churn"], chances, sample_weight=by_class * held["size"])
    assert (found["f1"], found["loss"]) == pytest.approx((f1, loss), rel=1e-5)
    alike = sk.log_loss(held["churn"], chances, sample_weight=by_class)
    assert model.evaluate(held.drop(columns="size"))["loss"] == pytest.approx(alike, rel=1e-5)
    assert "its rows count alike" in caplog.text


def test_a_loss_and_a_metric_from_a_file_outlive_it(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/my.py").write_text(CODE)
    held, file = rows(20, seed=1), tmp_path / "code/my.py"
    settings = {"epochs": 1, "loss": {"name": f"{file}:pinball", "quantile": 0.9}}
    settings["metrics"] = ["r2", f"{file}:LargestTarget"]
    data = {"train": rows(), "test": held, "target": "bill"}
    chosen = Experiment.from_dict({"model": "mlp", "data": data, "train": settings})
    run, _ = train(tmp_path, chosen)
    opened = prepare(chosen, Folder.at(tmp_path / "cache"), engine="local").open()
    tested = score_test(chosen, opened, Folder.at(run))
    shutil.rmtree(tmp_path / "code")
    model = orchestrator.load(run)
    found, predicted = model.evaluate(held), model.predict(held)["prediction"]
    assert tested == pytest.approx({f"test/{name}": value for name, value in found.items()})
    loss = sk.mean_pinball_loss(held["bill"], predicted, alpha=0.9) / opened.info.target_scale[0]
    expected = loss, sk.r2_score(held["bill"], predicted), held["bill"].max()
    assert (found["loss"], found["r2"], found["largest_target"]) == pytest.approx(expected, 1e-4)
    shutil.rmtree(run / "code")
    assert orchestrator.load(run).predict(held)["prediction"].equals(predicted)


def one_logit(data):
    return torch.nn.Linear(data.input_shape[0], 1)


def logistic(logits, labels):
    return torch.nn.functional.softplus(logits) - labels * logits


def test_a_loss_for_one_logit_gets_one_from_the_mean_of_folds(tmp_path):
    data, held = {"train": rows(), "target": "churn", "folds": 2}, rows(30, seed=1)
    settings = {"model": one_logit, "data": data, "train": {"epochs": 1, "loss": logistic}}
    chosen, run = Experiment.from_dict(settings), Folder.at(tmp_path)
    cross_validate(chosen, prepare(chosen, run, engine="local").open(), run, Observer())
    model = orchestrator.load(tmp_path)
    expected = sk.log_loss(held["churn"], model.predict(held)["probability_stayed"])
    assert model.evaluate(held)["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_manuals_loss_and_metric_run(tmp_path):
    (tmp_path / "my.py").write_text(blocks("docs/training.md", "python")[2])
    shown = blocks("docs/training.md", "yaml")[-1].replace("my.py", str(tmp_path / "my.py"))
    settings = yaml_io.parse(shown, "the page")["train"] | {"epochs": 4}
    _, outcome = train(tmp_path, data={"train": "builtin:wine"}, train=settings)
    assert outcome.metrics["val/accuracy"] > 0.8 and outcome.metrics["val/mean_confidence"] > 0.5


def doubled(inputs):
    return 2 * inputs


def test_the_column_is_no_input_and_stays_with_its_row(tmp_path):
    data = {"train": rows().assign(age=lambda f: f["size"]), "target": "churn", "weight": "size"}
    prepared = prepared_in(tmp_path, **data, normalize=False, transform=doubled)
    assert dict(prepared.columns)["size"] == "weights the rows"
    assert (prepared.info.input_shape, prepared.info.named_inputs) == ((4,), {})
    batch = everything(prepared.open().train, epoch=1)
    np.testing.assert_array_equal(batch["inputs"][:, 0], 2 * batch["weights"])
    with pytest.raises(InputError, match=r"data\.features: 'size' is data\.weight"):
        prepared_in(tmp_path, **data, features=["age", "size"])
    with pytest.raises(InputError, match=r"'size' is 0 in every row of data\.test"):
        prepared_in(tmp_path, **data, test=rows().assign(size=0))


@pytest.mark.parametrize("cell", ["-1", "", "NA", "heavy", "yes", "inf"])
def test_a_bad_weight_is_named_by_file_and_row(cell, tmp_path):
    frame = rows().astype({"size": str})
    frame.loc[7, "size"] = cell
    frame.to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(InputError, match=r"rows\.csv, row 9: .*'size'.*data\.weight"):
        prepared_in(tmp_path, train=tmp_path / "rows.csv", target="churn", weight="size")


def with_overrides(*overrides):
    return Experiment.from_dict({"model": "mlp", "data": {"train": "builtin:wine"}}, overrides)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ("train.loss=SmoothL1Loss", "train.loss: .*torch.nn:SmoothL1Loss"),
        ("train.loss={name: torch.nn:SmoothL1Loss, bta: 1}", "train.loss.bta: .*'beta'"),
        ("train.loss=mae;train.label_smoothing=0.1", "label_smoothing would have no effect"),
        ("train.class_weights={a: -1}", "train.class_weights should"),
        ("train.metrics=[f2]", "'f2' is no built-in metric"),
        ("train.metrics=[f1, {name: f1, average: micro}]", "two are called 'f1'"),
        ("train.metrics=sklearn.metrics:f1_score", "no torchmetrics.Metric"),
        ("sweep.metric=val/f1", "Add f1 to train.metrics"),
        ("train.metrics=torchmetrics:MeanMetric;sweep.metric=val/mean_metric", "sweep.mode"),
        ("schedule={name: plateau, factor: 2}", "below 1"),
        ("sweep.space.train.class_weights={choice: [null, balanced]}", "what val/loss measures"),
        ("sweep.space.train.class_weights.1={uniform: [1, 3]}", "what val/loss measures"),
        ("sweep.space.data.weight={choice: [null, ash]}", "what val/loss measures"),
        (
            "train.loss=torch.nn:MultiMarginLoss;sweep.space.train.loss.margin={uniform: [1, 2]}",
            "what val/loss measures",
        ),
    ],
)
def test_mistakes_are_found_before_the_job(overrides, message):
    with pytest.raises(InputError, match=message):
        preflight(with_overrides(*overrides.split(";")), "sweep")


def test_the_settings_can_be_swept_stored_and_ranked_by():
    chosen = with_overrides(
        "train.loss=torch.nn:MultiMarginLoss",
        "train.class_weights={0: 2}",
        "train.metrics=[mcc, {name: f1, as: f1_micro, average: micro}]",
        "sweep.metric=[val/mcc, val/f1_micro]",
        "sweep.space.train.loss.margin={uniform: [1, 2]}",
    )
    preflight(chosen, "sweep")
    assert objectives_of(chosen, "sweep") == {"val/mcc": "max", "val/f1_micro": "max"}
    trial = chosen._with({"train.loss.margin": 1.5, "train.class_weights.1": 3})
    again = Experiment.from_dict(resolved(trial)).train
    assert (again.loss.arguments, again.class_weights) == ({"margin": 1.5}, {"0": 2, "1": 3})
    assert again.metrics == chosen.train.metrics
