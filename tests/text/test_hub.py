"""Where a pretrained model comes from, and what happens when that changes."""

import json
import shutil
from unittest import mock

import huggingface_hub
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import orchestrator
from orchestrator import InputError
from orchestrator.cli.main import run as command
from orchestrator.storage import Folder
from orchestrator.training.build import build_task
from orchestrator.training.pretrained_source import as_at_first
from tests.text.helpers import reviews, save_tiny
from tests.text.test_transformers import TEXTS, opened, settings

OLD, NEW = "a" * 40, "b" * 40
WEIGHT = "embeddings.word_embeddings.weight"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The hub's cache of `some/model`, offline. Its two commits differ in every file."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "hub" / "models--some--model"
    save_tiny(folder / "snapshots" / OLD, "bert")
    save_tiny(folder / "snapshots" / NEW, "gpt2")
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text(NEW)
    (folder / "refs" / "v1").write_text(OLD)
    return folder


def test_a_revision_reaches_the_configuration_the_weights_and_the_tokenizer(repository, tmp_path):
    experiment = settings("some/model", model={"revision": "v1", "lora": None})
    data = opened(experiment, tmp_path)
    assert (next(data.train.batches(4))["inputs"][:, 0] == 2).all()  # Only BERT's has [CLS].
    task = build_task(experiment.model, data.info)
    expected = load_file(repository / "snapshots" / OLD / "model.safetensors")[WEIGHT]
    assert task.config.model_type == "bert"
    assert task.model.get_input_embeddings().weight.equal(expected)


def test_later_trials_get_the_commit_that_the_job_began_with(repository, tmp_path):
    experiment, job = settings("some/model"), Folder.at(tmp_path / "run")
    info = opened(experiment, tmp_path).info
    assert as_at_first(experiment, job, resuming=False) is experiment
    (repository / "refs" / "main").write_text(OLD)
    assert build_task(experiment.model, info).config.model_type == "bert"
    later = as_at_first(experiment, job, resuming=False)
    task = build_task(later.model, info)
    assert (task.config.model_type, task.saved_arguments()["lora"]["revision"]) == ("gpt2", NEW)


@pytest.mark.parametrize(
    "revision, message", [("v1", "would have no effect"), (1234567, "Put 1234567 in quotes")]
)
def test_a_revision_that_cannot_be_used_is_refused(revision, message, bert, tmp_path):
    with pytest.raises(InputError, match=rf"model\.revision .*{message}"):
        opened(settings(bert, model={"revision": revision}), tmp_path)


def test_a_gated_model_has_its_link_and_the_way_to_log_in(tmp_path, monkeypatch, capsys):
    def refuse(*arguments, **options):
        response = mock.Mock(status_code=401, headers={})
        raise huggingface_hub.errors.GatedRepoError("401 Client Error.", response=response)

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    reviews().to_csv("reviews.csv", index=False)
    (tmp_path / "e.yaml").write_text(
        "model: {name: transformers, pretrained: some/gated}\n"
        "data: {train: reviews.csv, target: label}\ntracking: false"
    )
    assert command(["check", "e.yaml"]) == 2
    said = " ".join(capsys.readouterr().err.split())
    assert "Ask for access at https://huggingface.co/some/gated" in said
    assert "`hf auth login` or set HF_TOKEN" in said


def test_a_changed_folder_alters_no_prediction_and_no_job_goes_on_with_it(bert, tmp_path):
    base = shutil.copytree(bert, tmp_path / "base")
    reviews(30).to_csv(tmp_path / "reviews.csv", index=False)
    data = {"train": str(tmp_path / "reviews.csv")}
    experiment = settings(str(base), data=data, epochs=1)._with({"tracking": False})
    run = tmp_path / "run"
    orchestrator.train(experiment, run, in_process=True, quiet=True)
    before = orchestrator.load(run).predict(TEXTS)

    weights = load_file(base / "model.safetensors")
    save_file(weights | {WEIGHT: torch.zeros_like(weights[WEIGHT])}, base / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors has changed since this job began"):
        as_at_first(experiment, Folder.at(run), resuming=False)
    # A checkpoint has all the weights.
    assert as_at_first(experiment, Folder.at(run), resuming=True) is experiment

    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"hidden_act": "tanh"}))
    with pytest.raises(InputError, match=r"config\.json has changed since this job began"):
        orchestrator.resume(run, ["train.epochs=2"])
    pd.testing.assert_frame_equal(orchestrator.load(run).predict(TEXTS), before)
