import numpy as np
import pytest
import torch

from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.training.loop import Trainer
from orchestrator.training.saved_model import load_model
from tests.data import user_code
from tests.data.helpers import everything, experiment, joined, numbered

PLAIN = {"target": "y", "normalize": False}
CHANCES = np.linspace(0, 1, 30)


def soft_rows(prepared):
    """The training rows' numbers, and their soft targets as probabilities."""
    data = prepared.open()
    train = everything(data.train)
    assert train["soft_logits"].dtype == np.float32
    assert "soft_logits" not in everything(data.validation)
    return train["inputs"][:, 0].astype(int), torch.tensor(train["soft_logits"]).softmax(1).numpy()


@pytest.mark.parametrize(
    ("column", "setting", "place"),
    [("chance", "chance", 1), ("p_no", "p_no", 0), ("chance", {"no": "chance"}, 0)],
)
def test_one_column_of_probabilities_is_tied_to_its_class(make, column, setting, place):
    frame = numbered(["no", "yes"] * 15).assign(**{column: CHANCES})
    prepared = make(train=frame, soft_targets=setting, **PLAIN)
    rows, shares = soft_rows(prepared)
    np.testing.assert_allclose(shares[:, place], CHANCES[rows], atol=1e-5)
    assert prepared.info.input_shape == (1,)


def test_columns_are_put_in_the_order_of_the_classes(make):
    frame = numbered([2, 10, 1] * 10).assign(p_10=CHANCES / 2, p_2=0.5, p_1=0.5 - CHANCES / 2)
    rows, shares = soft_rows(make(train=frame, soft_targets=["p_10", "p_2", "p_1"], **PLAIN))
    np.testing.assert_allclose(shares, frame[["p_1", "p_2", "p_10"]].iloc[rows], atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "chances", "setting", "message"),
    [
        ([0, 1] * 15, CHANCES * 2, "p", "row 16: 'p' is 1.03.* not a probability"),
        ([0, 1] * 15, CHANCES, {7: "p"}, "there is no class 7"),
        ([0, 1, 2] * 10, CHANCES, "p", "Tie each column"),
        ([0, 1, 2] * 10, CHANCES, {0: "p"}, "no column for the class 1"),
        (CHANCES, CHANCES, "p", "the target is a number"),
    ],
)
def test_wrong_soft_targets_are_named(make, labels, chances, setting, message):
    with pytest.raises(InputError, match=message):
        make(train=numbered(labels).assign(p=chances), soft_targets=setting, validation=0, **PLAIN)


@pytest.fixture
def teach(make, tmp_path):
    def train(**data):
        Trainer(experiment(**data), make(**data).open(), Folder.at(tmp_path / "teacher")).run()
        return load_model(Folder.at(tmp_path / "teacher" / "best")).task

    return train


def test_the_teacher_sees_raw_rows_through_its_own_preprocessing(make, teach, in_files, tmp_path):
    frame = numbered(["a", "b", "c"] * 20).assign(secret=np.arange(60) ** 2 / 7)
    task = teach(train=frame, target="y", validation=0)
    values = frame[["number", "secret"]].to_numpy()
    inputs = torch.tensor((values - values.mean(0)) / values.std(0), dtype=torch.float32)
    expected = task.predict({"inputs": inputs}).detach()[:, 1:].softmax(1).numpy()

    student = {"ignore": ["secret"], "teacher": tmp_path / "teacher", **PLAIN}
    held = frame[1:3].assign(number=[100, 101])
    source = in_files(frame[frame.y != "a"], 3)
    rows, shares = soft_rows(make(train=source, validation=held, **student))
    student["validation"] = 0
    np.testing.assert_allclose(shares, expected[rows], atol=1e-5)
    with pytest.raises(InputError, match="does not know the class 'z'"):
        make(train=frame.replace({"a": "z"}), **student)
    with pytest.raises(InputError, match="teacher: There is no model"):
        make(train=frame, **student | {"teacher": tmp_path})


def test_a_teacher_reads_the_items_of_a_dataset(make, teach, tmp_path):
    dataset = user_code.random_pairs()
    task = teach(train=dataset)
    train = make(train=dataset, teacher=tmp_path / "teacher").open().train
    batch = joined(train.batches(7, rank=1, workers=2))
    expected = task.predict({"inputs": torch.tensor(batch["inputs"])}).detach()
    np.testing.assert_allclose(batch["soft_logits"], expected, atol=1e-5)
