"""A run that starts from another's weights predicts as that one did, before it learns anything."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import orchestrator
from orchestrator import InputError
from orchestrator.cli.main import run as command
from tests.inference.helpers import train

TABM = {"name": "tabm", "members": 2, "hidden_size": 16, "value_scale": 1}
CITIES = ["Bern", "Cork", "Graz", "Lyon"]


class Fixed(nn.Linear):
    """It is not told the number of inputs."""

    def __init__(self):
        super().__init__(8, 2)


class Normed(nn.Sequential):
    def __init__(self, data):
        width = data.input_shape[0]
        super().__init__(nn.LayerNorm(width), nn.Linear(width, data.output_size))


class Embedded(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.city = nn.Embedding(data.category_sizes[1], 3)
        self.head = nn.Linear(4, data.output_size)

    def forward(self, inputs):
        return self.head(torch.cat([inputs[:, :1], self.city(inputs[:, 1].long())], 1))


def visits(cities=CITIES, seed=0, rows=160):
    random = np.random.default_rng(seed)
    city = random.choice(cities, rows)
    return pd.DataFrame(
        {
            "age": random.normal(40 + 15 * seed, 10, rows).round(1),
            "city": city,
            "rooms": random.integers(1, 4 + seed, rows),
            "plan": random.choice(["basic", "plus"], rows),
            "stays": np.where(np.isin(city, ["Bern", "Graz"]), "yes", "no"),
        }
    )


def loaded(run, model):
    return orchestrator.load(run, model if isinstance(model, type) else None)


def started(folder, base, model, frame, skip=(), **data):
    """A predictor that has the weights of `base`, and has learnt nothing since."""
    settings = {"init_from": {"path": str(base), "skip": list(skip)}, "max_steps": 1}
    data = {"train": frame, "target": "stays", **data}
    run, _ = train(folder, model=model, data=data, train=settings, optimizer={"lr": 0})
    return loaded(run, model)


def assert_alike(found, expected):
    pd.testing.assert_frame_equal(found[expected.columns], expected, atol=1e-5)


@pytest.fixture(scope="module", params=["mlp", TABM], ids=["mlp", "tabm"])
def base(request, tmp_path_factory):
    data = {"train": visits(), "target": "stays"}
    folder = tmp_path_factory.mktemp("base")
    run, _ = train(folder, model=request.param, data=data, train={"epochs": 10, "batch_size": 32})
    assert orchestrator.load(run).evaluate(visits())["accuracy"] == 1
    return run, request.param


@pytest.mark.parametrize(
    "change",
    [
        lambda _: visits(["Arles", "Bern", "Cork", "Graz"], 1),
        lambda _: visits(["Arles", *CITIES, "Zug"], 1),
        lambda _: visits(["Cork", "Graz"], 1),
        lambda frame: frame.iloc[:, ::-1],
        lambda frame: frame.rename(columns={"age": "Age"}).assign(city=frame.city.str.lower()),
        lambda frame: frame.assign(city=frame.city.where(frame.index % 9 > 0)),
        lambda frame: pd.concat([frame.age.rank().rename("rank"), frame], axis=1),
        lambda frame: frame.assign(floor=np.where(frame.index % 2, "top", "ground")).iloc[:, ::-1],
    ],
    ids=["replaced", "added", "gone", "reordered", "respelled", "gaps", "number", "category"],
)
def test_inputs_are_matched_by_name(base, tmp_path, change):
    run, model = base
    frame = change(visits(seed=1))
    found = started(tmp_path, run, model, frame).predict(frame)
    assert_alike(found, orchestrator.load(run).predict(frame))


def test_a_column_that_is_gone_leaves_the_others_their_weights(base, tmp_path):
    run, model = base
    frame = visits().drop(columns="age")
    assert started(tmp_path, run, model, frame).evaluate(frame)["accuracy"] == 1


def test_a_new_class_leaves_the_others_their_weights(base, tmp_path):
    run, model = base
    frame = visits(seed=1)
    frame.loc[::8, "stays"] = "maybe"
    found = started(tmp_path, run, model, frame).predict(frame)
    assert found.prediction.tolist() == orchestrator.load(run).predict(frame).prediction.tolist()


def test_a_class_that_is_gone_leaves_the_others_their_weights(tmp_path):
    old, new = (visits(cities, seed) for seed, cities in enumerate([CITIES, CITIES[1:]]))
    data = {"train": old.assign(stays=old.city), "target": "stays"}
    run, _ = train(tmp_path / "a", data=data, train={"epochs": 10, "batch_size": 32})
    found = started(tmp_path, run, "mlp", new.assign(stays=new.city)).predict(new)
    assert found.prediction.tolist() == new.city.tolist()


def test_a_class_takes_the_place_of_one_that_is_gone(base, tmp_path):
    run, model = base
    frame = visits(seed=2).assign(age=visits().age).replace({"no": "zero"})
    assert started(tmp_path, run, model, frame).evaluate(frame)["accuracy"] == 1


@pytest.mark.parametrize(
    ("model", "cities", "data"),
    [
        (Fixed, ["Arles", "Bern", "Cork", "Graz"], {}),
        (Embedded, ["Arles", "Bern", "Cork", "Graz"], {"categories": "ordinal"}),
        (Embedded, ["Arles", *CITIES], {"categories": "ordinal"}),
    ],
)
def test_a_users_module_is_matched_too(tmp_path, model, cities, data):
    run, _ = train(tmp_path / "a", model=model, data={"train": visits(), "target": "stays", **data})
    frame = visits(cities, 1)
    found = started(tmp_path, run, model, frame, **data).predict(frame)
    assert_alike(found, loaded(run, model).predict(frame))


def test_what_cannot_be_matched_is_refused_by_name(tmp_path):
    run, _ = train(tmp_path / "a", model=Normed, data={"train": visits(), "target": "stays"})
    renamed = visits().rename(columns={"age": "height"})
    with pytest.raises(InputError, match=r"New columns: height\. Columns that are gone: age\."):
        started(tmp_path / "b", run, Normed, renamed)
    with pytest.raises(InputError, match=r"data\.normalize scales age, rooms"):
        started(tmp_path / "c", run, Normed, visits(), normalize=False)
    assert len(started(tmp_path / "d", run, Normed, renamed, skip=["1"]).predict(renamed)) == 160


def test_targets_series_and_arrays_keep_their_scales(tmp_path):
    def arrays(seed):
        frame = visits(seed=seed)
        np.savez(file := tmp_path / f"{seed}.npz", inputs=frame[["age", "rooms"]], labels=frame.age)
        return file

    numbers = [visits(seed=seed)[["age", "rooms"]] for seed in (0, 1)]
    cases = {
        "table": (visits(), visits(seed=1), {"target": "age"}),
        "series": (numbers[0], numbers[1].iloc[:, ::-1], {"target": None, "window": 4}),
        "arrays": (arrays(0), arrays(1), {"target": None}),
    }
    for name, (old, new, data) in cases.items():
        run, _ = train(tmp_path / name, data={"train": old, **data})
        found = started(tmp_path / name / "new", run, "mlp", new, **data).predict(new)
        assert_alike(found, orchestrator.load(run).predict(new))


def test_the_command_keeps_the_accuracy_with_one_city_new_and_one_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    visits().to_csv("old.csv", index=False)
    visits(["Arles", "Bern", "Cork", "Graz"]).to_csv("new.csv", index=False)
    (tmp_path / "e.yaml").write_text(
        "model: mlp\ndata: {train: old.csv, target: stays}\ntracking: false\n"
        "train: {epochs: 10, batch_size: 32}\noptimizer: {lr: 0.02}\n"
    )
    assert command(["train", "e.yaml", "--in-process", "--out", "base"]) == 0
    changes = ["data.train=new.csv", "train.init_from=base", "optimizer.lr=0", "train.epochs=1"]
    assert command(["train", "e.yaml", *changes, "--in-process", "--out", "tuned"]) == 0
    assert orchestrator.load("tuned").evaluate(visits(CITIES[:3]))["accuracy"] == 1
