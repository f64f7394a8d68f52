import json

import numpy as np
import pandas as pd
import pytest

from orchestrator.errors import InputError
from tests.data.helpers import assert_same, everything, joined, reloaded

TOKENS = np.random.default_rng(0).integers(1, 7, (40, 5))
IN_ORDER = {"validation": 0, "shuffle": False}
TEXT = {"kind": "tokens", "features": "puzzle", "target": "solution"}


def folder_of(path, prefix="all__", description=None, **arrays):
    for name, values in arrays.items():
        np.save(path / f"{prefix}{name}.npy", values)
    if description:
        (path / "dataset.json").write_text(json.dumps(description))
    return path


@pytest.mark.parametrize(("prefix", "dtype"), [("all__", np.uint8), ("", np.int64)])
def test_a_folder_gives_its_vocabulary_and_ignored_label(make, tmp_path, prefix, dtype):
    labels = np.where(TOKENS > 4, 0, TOKENS).astype(dtype)
    description = {"vocab_size": 11, "seq_len": 5, "ignore_label_id": 0}
    folder = folder_of(tmp_path, prefix, description, inputs=TOKENS.astype(dtype), labels=labels)
    prepared = make(train=folder, **IN_ORDER)
    train = everything(prepared.open().train)
    assert_same(train, {"inputs": TOKENS, "labels": np.where(TOKENS > 4, -100, TOKENS)})
    assert train["inputs"].dtype == train["labels"].dtype == np.int64
    assert (prepared.info.vocab_size, prepared.info.num_classes) == (11, 11)
    assert_same(joined(reloaded(prepared).batches(folder, 16, labelled=True)), train)
    assert reloaded(prepared).decode(np.eye(11)[TOKENS]).to_pydict() == {
        "prediction": TOKENS.tolist()
    }


def test_the_copies_of_a_puzzle_stay_on_one_side(make, tmp_path):
    inputs = np.repeat(np.arange(10), 4)[:, None].repeat(5, 1)
    indices = {"puzzle_indices": np.arange(0, 41, 2), "group_indices": np.arange(0, 21, 2)}
    data = make(train=folder_of(tmp_path, inputs=inputs, labels=inputs, **indices)).open()
    train, validation = (set(everything(r)["inputs"][:, 0]) for r in (data.train, data.validation))
    assert (len(train), len(validation), train & validation) == (8, 2, set())


def test_an_npz_has_a_label_for_each_token_or_for_each_row(make, tmp_path):
    np.savez(tmp_path / "each.npz", inputs=TOKENS, labels=TOKENS + 2)
    np.savez(tmp_path / "row.npz", inputs=TOKENS, labels=[40, 50] * 20)
    each = make(train=tmp_path / "each.npz").info
    row = make(train=tmp_path / "row.npz", kind="tokens").info
    assert (each.kind, each.label_shape, each.vocab_size) == ("tokens", (5,), 9)
    assert (row.label_shape, row.vocab_size, row.classes) == ((), 7, (40, 50))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": TOKENS / 2}, "whole numbers"),
        ({"inputs": TOKENS - 2}, "row .*negative token"),
        ({"inputs": TOKENS * 10**9}, "limited to"),
        ({"inputs": TOKENS.astype(object)}, "Python objects"),
        ({"labels": TOKENS[:, :3]}, "one for each token"),
        ({"description": {"vocab_size": 5}}, "vocab_size in dataset.json is 5"),
        ({"description": {"seq_len": 81}}, "seq_len 81"),
    ],
)
def test_wrong_tokens_are_named(make, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        make(train=folder_of(tmp_path, **{"inputs": TOKENS, "labels": TOKENS} | changes))


def test_text_keeps_its_zeros_and_comes_back_as_text(make, tmp_path):
    (tmp_path / "a.csv").write_text("puzzle,solution\n" + "0012,3412\n4000,4321\n" * 5)
    prepared = make(train=tmp_path / "a.csv", **TEXT, **IN_ORDER)
    train, preprocessor = everything(prepared.open().train), reloaded(prepared)
    assert train["inputs"][:2].tolist() == [[1, 1, 2, 3], [5, 1, 1, 1]]
    decoded = preprocessor.decode(np.eye(6)[train["labels"][:2]])
    assert decoded.to_pydict() == {"prediction": ["3412", "4321"]}
    new = joined(preprocessor.batches(pd.DataFrame({"Puzzle": ["04x1"]}), 8, labelled=False))
    assert new["inputs"].tolist() == [[1, 5, 0, 2]]


def test_a_string_of_another_length_is_named(make, tmp_path):
    (tmp_path / "a.csv").write_text("puzzle,solution\n" + "ab.,abc\n" * 9 + "b.,bca\n")
    with pytest.raises(InputError, match="row 11: 'puzzle' has 2 characters, not 3"):
        make(train=tmp_path / "a.csv", **TEXT)
