"""A text is cut only where the model takes no more, or where the user says."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from orchestrator import Experiment, InputError, hub
from orchestrator.cli.main import run as command
from orchestrator.data.kinds import text_lengths
from orchestrator.data.prepare.cache import prepare
from orchestrator.storage import Folder
from tests.data.helpers import reloaded
from tests.text.helpers import VOCABULARY, reviews, save_tiny

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
LLAMA = {"model_type": "llama", "max_position_embeddings": 131_072, **SIZES}


def prepared(tmp_path, config, texts, format=3, **data):
    """Each byte is a token."""
    frame = pd.DataFrame({"text": texts, "label": np.arange(len(texts)) % 2})
    data = {"train": frame, "target": "label", "validation": 0, "shuffle": False, **data}
    model = {"name": "transformers", "config": config} if isinstance(config, dict) else config
    experiment = Experiment.from_dict({"model": model, "data": {"kind": "text", **data}})
    return prepare(experiment, Folder.at(tmp_path / "cache"), engine="local", format=format)


def stored_lengths(data, split="train"):
    return next(getattr(data.open(), split).batches(99))["lengths"].tolist()


def new_lengths(data, texts):
    return next(reloaded(data).batches(texts, 99, labelled=False))["lengths"].tolist()


def test_roberta_refuses_the_positions_that_it_skips_and_by_default_uses_the_rest(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    frame = reviews(30)
    frame.assign(review=frame["review"] * 5).to_csv("reviews.csv", index=False)
    config = {"model_type": "roberta", "max_position_embeddings": 66, **SIZES}
    (tmp_path / "e.yaml").write_text(
        f"model: {{name: transformers, config: {config}}}\n"
        "data: {train: reviews.csv, target: label}\ntracking: false"
    )
    assert command(["check", "e.yaml", "data.max_length=66"]) == 2
    assert "data.max_length: the model takes at most 64 tokens." in capsys.readouterr().err
    assert command(["check", "e.yaml"]) == 0
    assert "of up to 64 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    "family, more",
    [
        *((family, {}) for family in ("bert", "xlm-roberta", "camembert", "data2vec-text")),
        ("roberta", {"pad_token_id": 0}),
        ("mpnet", {"pad_token_id": 0}),
        ("longformer", {"attention_window": 4}),
    ],
)
def test_the_limit_is_the_last_length_that_the_library_runs(family, more):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=20, max_position_embeddings=34, **SIZES, **more
    )
    model, most = transformers.AutoModel.from_config(config), hub.most_tokens(config)
    assert model(torch.full((1, most), 9)).last_hidden_state.shape[1] == most
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, most + 1), 9))


@pytest.mark.parametrize("model", [LLAMA, "ssm"])
def test_rows_are_as_wide_as_the_longest_text_of_any_split_and_new_ones_may_be_longer(
    model, tmp_path
):
    held_out = pd.DataFrame({"text": ["é" * 450], "label": [1]})
    data = prepared(tmp_path, model, ["a" * 700, "b"], validation=held_out)
    assert (stored_lengths(data), stored_lengths(data, "validation")) == ([700, 1], [900])
    assert data.info.input_shape == (900,)
    assert not any("cut" in note for note in data.notes)
    assert new_lengths(data, ["c" * 5000, "d"]) == [5000, 1]


def test_a_model_of_the_users_gets_no_text_longer_than_it_was_told(tmp_path):
    data = prepared(tmp_path, "mlp", ["a" * 700, "b"])
    assert (data.info.input_shape, new_lengths(data, ["c" * 5000])) == ((700,), [700])


def test_a_given_length_cuts_new_texts_too_and_does_not_widen_the_rows(tmp_path):
    data = prepared(tmp_path, LLAMA, ["a" * 700, "b"], max_length=100_000)
    assert (data.info.input_shape, new_lengths(data, ["c" * 100_001])) == ((700,), [100_000])


def test_a_language_model_packs_short_rows_and_continues_a_whole_prompt(tmp_path):
    data = prepared(tmp_path, LLAMA, ["a" * 700, "b"], target=None, features=["text"])
    assert (stored_lengths(data), new_lengths(data, ["c" * 5000])) == ([512, 191], [5000])


def test_a_job_of_format_2_keeps_its_512_tokens(tmp_path):
    data = prepared(tmp_path, LLAMA, ["a" * 700, "b"], format=2)
    assert (stored_lengths(data), new_lengths(data, ["c" * 5000])) == ([512, 1], [512])


def test_one_text_that_would_swell_every_row_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(text_lengths, "_HARMLESS_BYTES", 10**6)
    with pytest.raises(InputError, match=r"data\.max_length: the text at .*row 100 has 9,000"):
        prepared(tmp_path, LLAMA, [f"{n}" for n in range(99)] + ["a" * 9000])


def test_predict_reads_the_end_of_a_long_text_and_says_when_it_cannot(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "base", "bert", max_position_embeddings=800)
    reviews(30).to_csv("reviews.csv", index=False)
    (tmp_path / "e.yaml").write_text(
        "model: {name: transformers, pretrained: base}\ntrain: {epochs: 1}\n"
        "data: {train: reviews.csv, target: label}\ntracking: false"
    )
    texts = ["a " * 512 + "fine " * 200, "a " * 900]
    pd.DataFrame({"review": texts}).to_csv("new.csv", index=False)
    for line in (
        "train e.yaml --out run --in-process",
        "export run --format transformers -o out",
        "predict run new.csv -o out.csv",
    ):
        assert command(line.split()) == 0
    assert "cut to 800 tokens, first at" in capsys.readouterr().err
    tokens = torch.tensor([[2, *map(VOCABULARY.index, texts[0].split()), 3]])
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    expected = model(tokens).logits.softmax(1)[0, 0].item()
    assert pd.read_csv("out.csv")["probability_bad"][0] == pytest.approx(expected, abs=1e-5)
