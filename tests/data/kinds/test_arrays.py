from pathlib import Path

import numpy as np
import pytest

from orchestrator.data.kinds import numpy_files
from orchestrator.errors import InputError
from tests.data.helpers import assert_same, everything, joined, reloaded

INPUTS = np.random.default_rng(0).normal([5, -3], [2, 9], (60, 4, 2))
IN_ORDER = {"validation": 0, "shuffle": False}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(numpy_files, "CHUNK_VALUES", 100)

    def save(name="a", inputs=INPUTS, save=np.savez, **arrays):
        save(tmp_path / f"{name}.npz", inputs=inputs, **arrays)
        return tmp_path / f"{name}.npz"

    return save


@pytest.mark.parametrize("inputs", [INPUTS, np.asfortranarray(INPUTS), INPUTS.astype(">f8")])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_channels_are_scaled_however_the_file_was_saved(make, saved, inputs, save):
    prepared = make(train=saved(inputs=inputs, save=save, labels=[7, 3] * 30), **IN_ORDER)
    train = everything(prepared.open().train)
    expected = (INPUTS - INPUTS.mean((0, 1))) / INPUTS.std((0, 1))
    np.testing.assert_allclose(train["inputs"], expected, atol=1e-5)
    assert (prepared.info.classes, train["labels"].tolist()) == ((3, 7), [1, 0] * 30)
    batches = reloaded(prepared).batches(INPUTS, 7, labelled=False)
    assert_same(joined(batches), {"inputs": train["inputs"]})


@pytest.mark.parametrize(
    ("labels", "problem", "classes", "shape"),
    [
        (["b", "a"] * 30, None, ("a", "b"), ()),
        ([b"b", b"a"] * 30, None, ("a", "b"), ()),
        ([True, False] * 30, None, (False, True), ()),
        ([[0.0], [1.0]] * 30, None, (0, 1), ()),
        ([[0, 1, 2, -100]] * 60, None, (0, 1, 2), (4,)),
        ([0, 1] * 30, "regression", (), (1,)),
        (np.arange(60) * 1000, None, (), (1,)),
        (INPUTS[:, 0], None, (), (2,)),
        (INPUTS, None, (), (4, 2)),
    ],
)
def test_labels_are_classes_or_values_and_come_back(make, saved, labels, problem, classes, shape):
    prepared = make(train=saved(labels=labels), problem=problem, **IN_ORDER)
    assert (prepared.info.classes, prepared.info.label_shape) == (classes, shape)
    encoded, labels = everything(prepared.open().train)["labels"], np.array(labels)
    outputs = np.eye(len(classes))[encoded.clip(0)] if classes else encoded
    decoded = np.array(reloaded(prepared).decode(outputs)["prediction"].to_pylist())
    if classes:
        expected = labels.astype(decoded.dtype).reshape(decoded.shape)
        np.testing.assert_array_equal(decoded[encoded >= 0], expected[encoded >= 0])
    else:
        np.testing.assert_allclose(decoded, labels, atol=1e-2)


def test_lengths_are_a_named_input_and_padding_counts_nowhere(make, saved):
    lengths = np.arange(60) % 4 + 1
    within = np.arange(4) < lengths[:, None]
    inputs = np.where(within[..., None], INPUTS, 1e9)
    labels = np.where(within, np.arange(4) % 2, 9)
    prepared = make(train=saved(inputs=inputs, labels=labels, lengths=lengths), **IN_ORDER)
    train = everything(prepared.open().train)
    assert (prepared.info.named_inputs, prepared.info.classes) == ({"lengths": ()}, (0, 1))
    np.testing.assert_array_equal(train["lengths"], lengths)
    np.testing.assert_allclose(train["inputs"][within].std(0), 1, atol=1e-5)
    assert not train["inputs"][~within].any()
    assert (train["labels"][~within] == -100).all()


def test_gaps_are_filled_and_rows_without_a_label_left_out(make, saved):
    inputs, labels = INPUTS.copy(), INPUTS[:, 0, 0].copy()
    inputs[..., 1], inputs[5, 0, 0], labels[9] = 0.1, np.inf, np.nan
    prepared = make(train=saved(inputs=inputs, labels=labels), **IN_ORDER)
    train = everything(prepared.open().train)
    assert (len(train["labels"]), train["inputs"][5, 0, 0]) == (59, 0)
    np.testing.assert_allclose(train["inputs"][..., 1], 0, atol=1e-9)
    assert len(prepared.notes) == 2


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_an_array_of_objects_is_refused_and_never_unpickled(make, saved, tmp_path):
    file = saved(inputs=np.array([Trap(tmp_path / "sprung")] * 2), labels=[0, 1])
    with pytest.raises(InputError, match=r"a\.npz \(inputs\) holds Python objects"):
        make(train=file)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": [0, 1]}, "has 60 inputs but 2 labels"),
        ({"labels": [1] * 60}, "only the class"),
        ({"labels": np.eye(3, dtype=int)[np.arange(60) % 3]}, "not one-hot"),
        ({"labels": [0, 1] * 30, "lengths": [4] * 59 + [5]}, "row 59: the length"),
        ({"labels": [], "inputs": np.empty((0, 3))}, "no rows"),
    ],
)
def test_arrays_that_do_not_fit_are_named(make, saved, arrays, message):
    with pytest.raises(InputError, match=message):
        make(train=saved(**arrays))


@pytest.mark.parametrize("kept", [0, 3, 2000])
def test_an_empty_or_cut_file_is_named(make, saved, kept):
    file = saved(labels=[0, 1] * 30)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"a\.npz"):
        make(train=file)


def test_a_held_out_file_must_be_like_the_training_file(make, saved):
    train = saved(labels=["cat", "dog"] * 30)
    with pytest.raises(InputError, match=r"b\.npz, row 1: .*'dogs'. Did you mean 'dog'"):
        make(train=train, test=saved("b", INPUTS + 1, labels=["cat", "dogs"] * 30))
    with pytest.raises(InputError, match=r"shape \[3, 2\], but .* shape \[4, 2\]"):
        make(train=train, test=saved("c", INPUTS[:, :3], labels=["cat", "dog"] * 30))
