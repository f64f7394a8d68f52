"""A trained run meets other data: as a start, as a teacher, and as a predictor."""

import numpy as np
import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.data.io import open_table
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


@pytest.mark.parametrize(
    ("end", "rows"), [(",,\n,,\n", 6), (",,\n\n", 5), (",,\nSource: our files,,\n", 4)]
)
def test_rows_of_separators_are_predicted_unless_remarks_follow(run, tmp_path, end, rows):
    (new := tmp_path / "new.csv").write_text(f"age,plan,bill\n,,\n30,plus,9\n,,\n50,basic,8\n{end}")
    (spelled := tmp_path / "spelled.csv").write_text(
        "age,plan,bill\nNA,,\n30,plus,9\nNA,,\n50,basic,8\n"
    )
    predictor = orchestrator.load(run)
    predictions = predictor.predict(new)
    assert len(predictions) == rows
    np.testing.assert_allclose(
        predictions.probability_left[:4], predictor.predict(spelled).probability_left, atol=1e-6
    )


def test_a_first_row_of_bounds_is_no_row_of_units(tmp_path):
    (path := tmp_path / "bands.csv").write_text("age,years,y\n<18,<1,\n" + "18-25,1-5,a\n" * 30)

    assert sum(map(len, open_table(path).read())) == 31


def test_a_plain_number_among_percentages_is_refused(tmp_path):
    frame = customers().assign(rate=[f"{n % 30}%" for n in range(120)])
    predictor = orchestrator.load(train(tmp_path, data=DATA | {"train": frame})[0])
    assert len(predictor.predict(frame)) == 120
    with pytest.raises(InputError, match="'rate'"):
        predictor.predict(frame.assign(rate=5))
