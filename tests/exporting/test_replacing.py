"""An export replaces an earlier one, and nothing that a user made."""

import json

import onnx
import pytest

from orchestrator import InputError
from orchestrator.cli.main import run as command
from orchestrator.exporting.earlier_export import require_earlier_export
from tests.inference.helpers import customers, train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("churn"), data={"train": customers(), "target": "churn"})[
        0
    ]


def export(run, format, output):
    return command(["export", str(run), "--format", format, "-o", str(output)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_foreign_mlflow_model_stays(run, tmp_path, capsys):
    (tmp_path / "MLmodel").write_text("flavors: {sklearn: {}}\n")
    (tmp_path / "model.pkl").write_text("the only copy")
    before = contents(tmp_path)
    assert export(run, "mlflow", tmp_path) == 2
    assert "is not an earlier export" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("listed", [True, False], ids=["listed", "version 0.1"])
def test_an_earlier_export_is_replaced_unless_it_was_added_to(run, tmp_path, capsys, listed):
    model = tmp_path / "model"
    assert export(run, "mlflow", model) == 0
    if not listed:
        (model / "orchestrator.json").unlink()
    for name in ("notes.txt", "artifacts/run/best/notes.txt", "code/mine.py"):
        (model / name).write_text("mine")
        before = contents(tmp_path)
        assert export(run, "mlflow", model) == 2
        assert name in capsys.readouterr().err
        assert contents(tmp_path) == before
        (model / name).unlink()
    (model / "code/__pycache__").mkdir()
    (model / "code/__pycache__/left.pyc").touch()
    assert export(run, "mlflow", model) == 0
    (model / "requirements.txt").write_text("edited")
    assert export(run, "mlflow", model) == 2


def test_a_transformers_folder_of_version_0_1_is_known_by_its_mark(tmp_path):
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="is not an earlier export"):
        require_earlier_export(tmp_path, "transformers")
    (tmp_path / "orchestrator.json").write_text(json.dumps({"step": 1, "metrics": {}}))
    require_earlier_export(tmp_path, "transformers")
    (tmp_path / "README.md").touch()
    with pytest.raises(InputError, match=r"added or changed .*: README\.md\."):
        require_earlier_export(tmp_path, "transformers")


def test_only_our_own_graph_is_replaced(run, tmp_path):
    file = tmp_path / "model.onnx"
    foreign = onnx.helper.make_model(onnx.helper.make_graph([], "mine", [], []))
    for content in (foreign.SerializeToString(), b"no graph"):
        file.write_bytes(content)
        assert export(run, "onnx", file) == 2
        assert file.read_bytes() == content
    file.unlink()
    assert export(run, "onnx", file) == 0
    require_earlier_export(file, "onnx")


def test_a_refused_export_leaves_no_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for option in (["--example", "gone.csv"], ["--register", "a/b"]):
        assert command(["export", str(run), "--format", "mlflow", "-o", "a/b/m", *option]) == 2
    assert not list(tmp_path.iterdir())
