"""A trained run meets other data: as a start, as a teacher, and as a predictor."""

import numpy as np
import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.config.train import InitConfig
from orchestrator.data.io import open_table
from orchestrator.training.finetune import compare_preprocessing
from tests.data.helpers import everything, prepared_in
from tests.inference.helpers import customers, train

DATA = {"train": customers(), "target": "churn"}
NET = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, data):
        super().__init__(data.input_shape[0], data.output_size)

    def forward(self, inputs):
        return 1 * super().forward(inputs)
"""
COLLATE = """
import torch

def stack(items):
    return torch.stack([row for row, _ in items]), torch.tensor([label for _, label in items])
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("base"), data=DATA)[0]


def test_init_from_tells_of_other_preprocessing(run, tmp_path):
    def difference(skip=(), **data):
        preprocessing = prepared_in(tmp_path, **DATA | data).preprocessing
        return compare_preprocessing(InitConfig(path=str(run), skip=[*skip]), preprocessing)

    assert difference() is None
    assert "in its means and deviations" in difference(train=customers(seed=1))
    assert "input columns" in difference(ignore=["bill"])
    swapped = customers()[["bill", "plan", "age", "churn"]]
    assert difference(train=swapped, features=["age", "plan", "bill"]) is None
    assert "input columns" in difference(["first"], train=swapped)
    with pytest.raises(InputError, match=r"another order \(age, plan, bill\).*data\.features"):
        train(tmp_path, data=DATA | {"train": swapped}, train={"init_from": str(run), "epochs": 1})


def test_a_teacher_runs_the_code_that_it_was_trained_with(tmp_path):
    (code := tmp_path / "teacher_net.py").write_text(NET)
    teacher, _ = train(tmp_path, model=f"{code}:Net", data=DATA)

    def logits(cache):
        prepared = prepared_in(tmp_path / cache, teacher=teacher, **DATA)
        return everything(prepared.open().train)["soft_logits"]

    before = logits("before")
    code.unlink()
    np.testing.assert_array_equal(logits("after"), before)


def test_collate_gets_pairs_at_prediction_too(tmp_path):
    (code := tmp_path / "stacking.py").write_text(COLLATE)
    own, _ = train(tmp_path, data=DATA | {"collate": f"{code}:stack"})
    assert len(orchestrator.load(own).predict(customers(5).drop(columns="churn"))) == 5
    student = prepared_in(tmp_path / "student", teacher=own, **DATA)
    assert everything(student.open().train)["soft_logits"].shape[1] == 2


@pytest.mark.parametrize("end", [",,\n,,\n", ",,\n\n", ",,\nSource: our files,,\n"])
def test_rows_of_separators_are_predicted_unless_they_come_last(run, tmp_path, caplog, end):
    (new := tmp_path / "new.csv").write_text(f"age,plan,bill\n,,\n30,plus,9\n,,\n50,basic,8\n{end}")
    (spelled := tmp_path / "spelled.csv").write_text(
        "age,plan,bill\nNA,,\n30,plus,9\nNA,,\n50,basic,8\n"
    )
    predictor = orchestrator.load(run)
    predictions = predictor.predict(new)
    assert len(predictions) == 4
    assert predictions.equals(predictor.predict(spelled))
    assert "at the end, from row 6" in caplog.text


def test_a_first_row_of_bounds_is_no_row_of_units(tmp_path):
    (path := tmp_path / "bands.csv").write_text("age,years,y\n<18,<1,\n" + "18-25,1-5,a\n" * 30)

    assert sum(map(len, open_table(path).read())) == 31


def test_a_plain_number_among_percentages_gets_a_warning(tmp_path, caplog):
    frame = customers().assign(rate=[f"{n % 30}%" for n in range(120)])
    predictor = orchestrator.load(train(tmp_path, data=DATA | {"train": frame})[0])
    predictor.predict(frame)
    assert "percentages" not in caplog.text
    predictor.predict(frame.assign(rate=5))
    assert "is read as 500%" in caplog.text
