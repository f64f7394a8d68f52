import importlib.util
import shutil

import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer

from orchestrator import InputError
from orchestrator.config import yaml_io
from orchestrator.data.io import shards
from orchestrator.scaffold import texts as init_texts
from orchestrator.scaffold.from_data import file_for_data
from tests.data.helpers import prepared_in, reloaded
from tests.text.helpers import VOCABULARY, reviews


@pytest.fixture
def make(tmp_path):
    plain = {"kind": "text", "validation": 0, "shuffle": False}
    return lambda **data: prepared_in(tmp_path / "cache", **plain | data)


def rows_in(split):
    batches = split.batches(7)
    return [
        row[:n].tolist() for b in batches for row, n in zip(b["inputs"], b["lengths"], strict=True)
    ]


@pytest.mark.parametrize("streamed", [False, True])
def test_batches_are_the_tokenizers_own_padded_to_their_longest(streamed, make, bert, monkeypatch):
    if streamed:
        monkeypatch.setattr(shards, "MEMORY_BYTES", 1000)
    frame = reviews(30).assign(id=range(30))
    prepared = make(train=frame, target="label", tokenizer=bert)
    assert (prepared.info.classes, prepared.info.input_shape) == (("bad", "good", "mixed"), (24,))
    assert bool(prepared.splits["train"].piece_rows) == streamed
    tokenizer = AutoTokenizer.from_pretrained(bert)
    for first, batch in zip(range(0, 30, 4), prepared.open().train.batches(4), strict=True):
        own = frame[first : first + 4]
        expected = tokenizer(own["review"].tolist(), padding=True, return_tensors="pt")
        assert batch["inputs"].equal(expected["input_ids"])
        assert batch["lengths"].equal(expected["attention_mask"].sum(1))
        assert [prepared.info.classes[n] for n in batch["labels"]] == own["label"].tolist()


def test_a_pair_has_segments_and_na_is_a_gap_only_in_the_target(make, bert, tmp_path):
    (tmp_path / "t.csv").write_text("a,b,y\nthe film,NA,1.5\n,dull,2.5\nfine,fine,NA\n")
    prepared = make(train=str(tmp_path / "t.csv"), features=["a", "b"], target="y", tokenizer=bert)
    batch = next(prepared.open().train.batches(9))
    words = [" ".join(VOCABULARY[n] for n in row) for row in batch["inputs"]]
    assert words == ["[CLS] the film [SEP] NA [SEP]", "[CLS] [SEP] dull [SEP] [PAD] [PAD]"]
    assert batch["segments"].tolist() == [[0, 0, 0, 0, 1, 1], [0, 0, 1, 1, 0, 0]]
    assert (prepared.info.problem, prepared.info.target_scale) == ("regression", (0.5,))


def test_long_texts_are_cut_with_one_note(make, bert, tmp_path):
    frame = pd.DataFrame({"t": ["a a a", "a a a a", "a", "a a a a a"], "y": [0, 1, 0, 1]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    prepared = make(train=str(tmp_path / "t.csv"), target="y", tokenizer=bert, max_length=5)
    assert rows_in(prepared.open().train) == [[2, *[10] * n, 3] for n in (3, 3, 1, 3)]
    (note,) = [note for note in prepared.notes if not note.startswith("The positive class")]
    assert "2 text(s) are over data.max_length" in note and "t.csv, row 3" in note


def test_without_a_target_texts_are_packed_and_each_label_is_the_next_token(make, gpt2, tmp_path):
    (tmp_path / "a.txt").write_text("the film\nwas fine\n\n\na dull plot\n")
    (tmp_path / "b.txt").write_text("poor cast", "utf-16")
    prepared = make(train=str(tmp_path / "*.txt"), tokenizer=gpt2, max_length=5)
    stream = "the film was fine [SEP] a dull plot [SEP] poor cast [SEP]"
    tokens = [VOCABULARY.index(word) for word in stream.split()]
    assert rows_in(prepared.open().train) == [tokens[:5], tokens[5:10], tokens[10:]]
    labels = next(prepared.open().train.batches(3))["labels"].tolist()
    assert labels == [[*tokens[1:5], -100], [*tokens[6:10], -100], [tokens[11], *[-100] * 4]]
    assert (prepared.info.next_token, prepared.info.num_classes) == (True, len(VOCABULARY))


def test_folders_name_the_classes_of_files_and_bytes_are_the_default_tokens(make, tmp_path):
    for name, text in {"no/1.txt": "né\n\nx", "yes/1.txt": "ja"}.items():
        (tmp_path / "texts" / name).parent.mkdir(parents=True)
        (tmp_path / "texts" / name).write_text(text)
    prepared = make(train=str(tmp_path / "texts"), target="label")
    assert prepared.info.classes == ("no", "yes")
    decode = reloaded(prepared).encoder.tokenizer.backend().decode
    assert [(len(row), decode(row)) for row in rows_in(prepared.open().train)] == [
        (6, "né\n\nx"),
        (2, "ja"),
    ]


def test_the_fingerprint_follows_the_tokenizer_and_not_its_place(make, bert, gpt2, tmp_path):
    moved = str(shutil.copytree(bert, tmp_path / "moved"))
    one, same, other = (
        make(train=reviews(), target="label", tokenizer=t) for t in (bert, moved, gpt2)
    )
    assert one.fingerprint == same.fingerprint != other.fingerprint
    shutil.rmtree(moved)
    batch = next(reloaded(same).batches(["fine"], 1, labelled=False))
    assert batch["inputs"].equal(torch.tensor([[2, VOCABULARY.index("fine"), 3]]))


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"max_length": 99}, "takes at most 24 tokens"),
        ({"max_length": 2}, "leaves no room"),
        ({"features": ["reviw"]}, "Did you mean 'review'"),
        ({"features": ["label"]}, "is the target"),
        ({"normalize": False}, "data.normalize would have no effect"),
        ({"tokenizer": "./absent"}, "there is no folder"),
        ({"tokenizer": "nobody/no such model"}, "cannot be downloaded"),
    ],
)
def test_a_mistake_gets_one_line(settings, message, make, bert):
    with pytest.raises(InputError, match=message) as caught:
        make(train=reviews(), target="label", **{"tokenizer": bert} | settings)
    assert "\n" not in str(caught.value)


def test_a_missing_extra_gets_one_line(make, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: n != "transformers" and find(n))
    with pytest.raises(InputError, match=r"needs transformers.*\[transformers\]"):
        make(train=reviews(), target="label")


def test_init_knows_texts_from_a_table_that_has_names(bert, gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(init_texts, "ENCODER", bert)
    monkeypatch.setattr(init_texts, "DECODER", gpt2)

    def written(name, target):
        text = file_for_data(str(tmp_path / name), target, tmp_path / "e.yaml", [])
        return yaml_io.parse(text, "e.yaml")

    frame = reviews().assign(id=range(120))
    frame.to_csv(tmp_path / "reviews.csv", index=False)
    found = written("reviews.csv", "label")
    assert (found["model"]["name"], found["model"]["lora"]) == ("transformers", {"r": 8})
    assert (found["data"]["kind"], found["data"]["features"]) == ("text", ["review"])
    (tmp_path / "book.txt").write_text("\n\n".join(frame["review"]))
    assert written("book.txt", None)["model"]["pretrained"].endswith(gpt2.rpartition("/")[2])
    names = [f"Mr John Smith{n}" for n in range(120)]
    frame.assign(review=names, age=frame["id"] % 7).to_csv(tmp_path / "people.csv", index=False)
    assert written("people.csv", "label")["model"]["name"] == "tabm"
