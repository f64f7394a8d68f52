"""A job goes on with its pretrained model and its tokenizer in other folders, and no others."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from orchestrator.cli.main import run
from tests.text.helpers import reviews, save_tiny


def alter(file):
    save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file)


def weights(folder):
    return Path(folder, "last/model.safetensors").read_bytes()


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny("base", "bert")
    shutil.copytree("base", "words")
    reviews(30).to_csv("reviews.csv", index=False)
    settings = {
        "model": {"name": "transformers", "pretrained": "base", "lora": {"r": 2}},
        "data": {"train": "reviews.csv", "target": "label", "tokenizer": "words"},
        "train": {"epochs": 1},
        "tracking": False,
    }
    Path("e.yaml").write_text(json.dumps(settings))
    assert run(["train", "e.yaml", "--in-process", "--out", "run"]) == 0
    return ["resume", "run", "--in-process"]


def test_moved_folders_give_the_weights_of_an_unbroken_run(job):
    assert run(["train", "e.yaml", "train.epochs=3", "--in-process", "--out", "whole"]) == 0
    shutil.copytree("base", "old base")
    Path("base/config.json").write_text("{}")  # Another model has taken its place.
    shutil.move("words", "old words")
    moved = ["model.pretrained=old base", "data.tokenizer=old words"]
    assert run([*job, *moved, "train.epochs=2"]) == 0
    assert run([*job, "train.epochs=3"]) == 0
    assert weights("run") == weights("whole")


def test_other_content_is_refused(job, capsys):
    shutil.move("base", "other")
    alter("other/model.safetensors")
    assert run([*job, "model.pretrained=other"]) == 2
    assert "model.safetensors has changed" in " ".join(capsys.readouterr().err.split())

    # A finished job that learns of the move trains nothing, and still holds to the first files.
    save_tiny("same", "bert")
    assert run([*job, "model.pretrained=same"]) == 0
    Path("same/config.json").write_text(Path("same/config.json").read_text() + " ")
    assert run([*job, "train.epochs=2"]) == 2
    assert "config.json has changed" in " ".join(capsys.readouterr().err.split())

    vocabulary = Path("other/tokenizer.json")
    vocabulary.write_text(vocabulary.read_text().replace('"great"', '"grand"'))
    assert run([*job, "data.tokenizer=other"]) == 2
    assert "A tokenizer counts as data" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(("lora", "code"), [("true", 0), ("false", 2)])
def test_folds_without_a_record_of_the_files_need_frozen_weights_to_tell(job, capsys, lora, code):
    train = ["train", "e.yaml", "data.folds=2", f"model.lora={lora}", "--in-process", "--resume"]
    assert run([*train, "--out", "folds"]) == 0
    shutil.rmtree("folds/pretrained")  # as in a job of format 2
    shutil.move("base", "moved")
    assert run([*train, "model.pretrained=moved", "--out", "folds"]) == code
    assert ("has no checksum" in " ".join(capsys.readouterr().err.split())) == bool(code)
