import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from orchestrator.data.io.builtin import BUILTIN, load_builtin
from orchestrator.errors import InputError
from tests.data.helpers import assert_same, everything, joined, numbered, numbers_in, reloaded


@pytest.mark.parametrize("name", BUILTIN)
def test_builtin_sets_are_scikit_learns(name, make):
    options = {"scaled": False} if name == "diabetes" else {}
    expected = getattr(datasets, f"load_{name}")(as_frame=True, **options).frame
    pd.testing.assert_frame_equal(load_builtin(name).to_pandas(), expected)
    problem = "regression" if name == "diabetes" else "classification"
    assert make(train=f"builtin:{name}").info.problem == problem


def test_shape_makes_sequences_of_digits(make):
    prepared = make(
        train="builtin:digits", shape=[8, 8], validation=0, normalize=False, shuffle=False
    )
    np.testing.assert_array_equal(
        everything(prepared.open().train)["inputs"], datasets.load_digits().images
    )
    with pytest.raises(InputError, match=r"holds 56 values.* give 64"):
        make(train="builtin:digits", shape=[8, 7])


def test_statistics_come_from_the_training_rows_alone(make, in_files):
    values = np.r_[np.random.default_rng(0).normal(5, 3, 80), np.full(20, 1e6)]
    frame = pd.DataFrame({"x": values, "y": values * 10 + 0.5})
    prepared = make(
        train=in_files(frame, 3), target="y", validation={"rows": [80, 100]}, shuffle=False
    )
    train = everything(prepared.open().train)
    expected = (values[:80] - values[:80].mean()) / values[:80].std()
    np.testing.assert_allclose(train["inputs"][:, 0], expected, atol=1e-5)
    np.testing.assert_allclose(train["labels"][:, 0], expected, atol=1e-5)
    assert prepared.info.target_scale == pytest.approx([10 * values[:80].std()])
    decoded = reloaded(prepared).decode(train["labels"])["prediction"]
    np.testing.assert_allclose(decoded, frame["y"][:80], atol=1e-4)


@pytest.mark.parametrize("gap", ["", "NA", "-", "inf"])
def test_rows_without_a_target_are_left_out_and_reported(make, tmp_path, gap):
    lines = [f"{n},{gap if n in (2, 7) else n / 3}" for n in range(40)]
    (tmp_path / "a.csv").write_text("\n".join(["number,y", *lines]))
    prepared = make(train=tmp_path / "a.csv", target="y", validation=0, normalize=False)
    assert set(numbers_in(prepared.open().train)) == set(range(40)) - {2, 7}
    assert "left out 2 of 40 rows" in prepared.notes[0]
    for labelled, rows in [(True, 38), (False, 40)]:
        batches = reloaded(prepared).batches(tmp_path / "a.csv", 16, labelled=labelled)
        assert len(joined(batches)["inputs"]) == rows


def test_a_held_out_file_is_matched_by_name(make, tmp_path, overlap_allowed):
    frame = numbered(["no", "yes"] * 10).assign(colour=["red", "blue"] * 10)
    other = frame[["colour", "y", "number"]].rename(columns=str.upper).assign(extra=np.arange(20.0))
    other.to_csv(tmp_path / "other.csv", sep=";", index=False)
    data = make(train=frame, validation=tmp_path / "other.csv", target="y", shuffle=False).open()
    assert_same(everything(data.validation), everything(data.train))


def test_a_label_that_training_lacks_shows_both_spellings(make):
    test = numbered(["<=50K", ">50KK"]).assign(number=[20, 21])
    with pytest.raises(InputError, match=r"'>50KK'.*'>50K'"):
        make(train=numbered(["<=50K", ">50K"] * 10), test=test, target="y")


def test_a_ragged_row_names_its_file_and_row(make, tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "1,0\n2,1\n" * 20 + "1,2,3\n" + "1,0\n")
    with pytest.raises(InputError, match=r"a\.csv, row 42"):
        make(train=tmp_path / "a.csv", target="y")


def test_new_rows_are_encoded_like_the_training_rows(make):
    frame = numbered(["no", "yes"] * 10).assign(colour=["red", "blue"] * 10)
    prepared = make(train=frame, target="y", validation=0, shuffle=False)
    preprocessor, train = reloaded(prepared), everything(prepared.open().train)
    assert_same(joined(preprocessor.batches(frame, 7, labelled=True)), train)
    new = frame[["colour", "number"]].replace({"blue": "green"})
    batches = list(preprocessor.batches(new, 7, labelled=False))
    assert [len(batch["inputs"]) for batch in batches] == [7, 7, 6]
    np.testing.assert_array_equal(joined(batches)["inputs"][::2], train["inputs"][::2])
    assert not joined(batches)["inputs"][1::2, 1:].any()
    with pytest.raises(InputError, match="no column 'y'"):
        list(preprocessor.batches(new, 7, labelled=True))


def test_a_bare_array_has_the_input_columns_in_order(make):
    prepared = make(train="builtin:wine", validation=0, shuffle=False)
    batches = reloaded(prepared).batches(datasets.load_wine().data, 50, labelled=False)
    assert_same(joined(batches), {"inputs": everything(prepared.open().train)["inputs"]})


@pytest.mark.parametrize("outputs", [[[0, 2], [1, 0]], [[2], [-1]], [2, -1]])
def test_one_logit_or_two_give_the_users_labels(make, outputs):
    preprocessor = reloaded(make(train=numbered(["no", "yes"] * 10), target="y"))
    decoded = preprocessor.decode(np.array(outputs)).to_pydict()
    sigmoid = 1 / (1 + np.exp([-2, 1]))
    assert decoded["prediction"] == ["yes", "no"]
    assert decoded["probability_yes"] == pytest.approx(sigmoid)
    assert decoded["probability_no"] == pytest.approx(1 - sigmoid)


def test_several_targets_keep_their_names(make):
    frame = numbered(np.arange(30) / 7).assign(z=np.arange(30) * 100.5)
    prepared = make(train=frame, target=["z", "y"], validation=0, shuffle=False)
    decoded = reloaded(prepared).decode(everything(prepared.open().train)["labels"]).to_pandas()
    pd.testing.assert_frame_equal(decoded, frame[["z", "y"]], atol=1e-3)
