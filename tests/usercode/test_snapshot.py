"""A run's copy of the user's code."""

import json
import shutil
import sys

import pandas as pd
import pytest

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.config.references import source_file
from orchestrator.data.prepare.cache import prepare
from orchestrator.storage import Folder
from orchestrator.training.loop import Trainer
from orchestrator.usercode.resolving import resolve
from orchestrator.usercode.snapshot import edited_sources, locate_code, snapshot_code
from tests.inference.helpers import customers, train

FRAME = customers()
PROJECT = {
    "net.py": """
import torch
from models.layers import head

class Net(torch.nn.Module):
    def __init__(self, data):
        super().__init__()
        self.head = head(data)

    def forward(self, inputs):
        import gains
        return gains.OUTPUT * self.head(inputs)
""",
    "gains.py": "OUTPUT = 1.0\nINPUT = 2.0\n",
    "hooks.py": "from gains import INPUT\n\ndef scale(inputs):\n    return INPUT * inputs\n",
    "models/__init__.py": "",
    "models/layers.py": "from . import linear\n\nhead = linear.make\n",
    "models/linear.py": "import torch\n\ndef make(data):\n"
    "    return torch.nn.Linear(data.input_shape[0], data.output_size)\n",
    "models/unused.py": "",
    "secrets_of_mine.py": "",
}


@pytest.fixture(autouse=True)
def _imports_as_before(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    forget_project()
    yield
    forget_project()


def forget_project():
    for name in [
        n for n in sys.modules if n.split(".")[0] in ("gains", "models") or n[:6] == "_user_"
    ]:
        del sys.modules[name]


@pytest.fixture
def project(tmp_path):
    for name, text in PROJECT.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    return tmp_path / "project"


def experiment_of(project, **more):
    data = {"train": FRAME, "target": "churn", "transform": f"{project}/hooks.py:scale"}
    settings = {"model": f"{project}/net.py:Net", "data": data, "train": {"epochs": 1}}
    return Experiment.from_dict(settings | more)


def copies(run):
    return sorted(
        name.partition("/")[2].removeprefix("project/")
        for name in Folder.at(run / "code").files()
        if "/" in name
    )


def test_what_the_sources_import_is_copied_and_nothing_else(project, tmp_path):
    snapshot_code(experiment_of(project), Folder.at(tmp_path / "run"))
    assert copies(tmp_path / "run") == sorted(
        {*PROJECT} - {"models/unused.py", "secrets_of_mine.py"}
    )


def test_a_source_in_a_package_or_in_the_search_space_is_copied(project, tmp_path):
    space = {"model": {"choice": ["mlp", f"{project}/models/layers.py:head"]}}
    settings = {"model": "mlp", "data": {"train": "builtin:digits"}, "sweep": {"space": space}}
    experiment, run = Experiment.from_dict(settings), Folder.at(tmp_path / "run")
    snapshot_code(experiment, run)
    assert copies(run.local) == ["models/__init__.py", "models/layers.py", "models/linear.py"]
    shutil.rmtree(project)
    choice = locate_code(experiment, run).sweep.space["model"].extremes()[1]
    assert resolve(choice, "model").__name__ == "make"


def test_a_package_without_an_init_file_is_copied(project, tmp_path):
    (project / "models/__init__.py").unlink()
    (project / "models/net.py").write_text(PROJECT["net.py"])
    experiment = Experiment.from_dict(
        {"model": f"{project}/models/net.py:Net", "data": {"train": FRAME, "target": "churn"}}
    )
    run, _ = train(tmp_path, experiment)
    forget_project()
    shutil.rmtree(project)
    assert len(orchestrator.load(run).predict(FRAME)) == len(FRAME)


def test_a_run_without_code_of_its_own_gets_no_folder(tmp_path):
    experiment = Experiment.from_dict({"model": "mlp", "data": {"train": "builtin:digits"}})
    snapshot_code(experiment, Folder.at(tmp_path))
    assert locate_code(experiment, Folder.at(tmp_path)) is experiment
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("change", ["moved", "edited", "behind a URI"])
def test_a_model_predicts_as_trained_after_its_source_changed(project, tmp_path, bucket, change):
    run, _ = train(tmp_path, experiment_of(project))
    expected = orchestrator.load(run).predict(FRAME)
    forget_project()
    if change == "edited":
        (project / "gains.py").write_text("OUTPUT = -100.0\nINPUT = 0.0\n")
        import gains
    else:
        shutil.rmtree(project)
    run = shutil.move(run, bucket / "elsewhere")
    path = [*sys.path]
    predictor = orchestrator.load("s3://bucket/elsewhere" if change == "behind a URI" else run)
    pd.testing.assert_frame_equal(predictor.predict(FRAME), expected)
    # The caller's own imports are as they were.
    assert sys.path == path
    assert sys.modules.get("gains") is (gains if change == "edited" else None)


def test_an_unchanged_source_is_used_where_it_lies(project, tmp_path):
    (project / "gains.py").write_text(f"{PROJECT['gains.py']}open(__file__[:-2] + 'txt').close()\n")
    (project / "gains.txt").touch()
    run, _ = train(tmp_path, experiment_of(project))
    forget_project()
    assert len(orchestrator.load(run).predict(FRAME)) == len(FRAME)


def test_a_run_goes_on_from_the_copy_and_its_model_still_loads(project, tmp_path):
    experiment, run = experiment_of(project), Folder.at(tmp_path / "run")
    prepared = prepare(experiment, Folder.at(tmp_path / "cache"), engine="local")
    snapshot_code(experiment, run)
    assert locate_code(experiment, run) is experiment
    shutil.rmtree(project)
    forget_project()
    snapshot_code(experiment, run)  # Keeps the copies of what is gone.
    located = locate_code(experiment, run)
    assert source_file(located.model.name).read_text() == PROJECT["net.py"]
    assert locate_code(prepared, run).config.transform == located.data.transform
    Trainer(located, locate_code(prepared, run).open(), run).run()
    moved = shutil.move(run.local, tmp_path / "moved")
    forget_project()
    assert orchestrator.load(moved).evaluate(FRAME)["rows"] == len(FRAME)


def test_a_run_keeps_to_its_copy_after_an_edit_until_it_copies_again(project, tmp_path):
    experiment, run = experiment_of(project), Folder.at(tmp_path / "run")
    snapshot_code(experiment, run)
    (project / "models/linear.py").write_text("make = None\n")
    located = locate_code(experiment, run)
    assert edited_sources(run) == [f"{project}/net.py"]
    assert "def make" in (source_file(located.model.name).parent / "models/linear.py").read_text()
    assert located.data.transform == experiment.data.transform
    snapshot_code(experiment, run)
    assert locate_code(experiment, run) is experiment


def test_an_index_that_is_newer_or_damaged_is_refused(project, tmp_path):
    run, _ = train(tmp_path, experiment_of(project))
    for text, message in {json.dumps({"format": 2}): "Upgrade", "{": "damaged"}.items():
        (run / "code/index.json").write_text(text)
        with pytest.raises(InputError, match=message):
            orchestrator.load(run)


READS_BESIDE = """
import pathlib, torch

class Net(torch.nn.Linear):
    def __init__(self, data):
        super().__init__(data.input_shape[0], data.output_size)
        self.gain = float(pathlib.Path(__file__).with_name("gain.txt").read_text())

    def forward(self, inputs):
        return self.gain * super().forward(inputs)
"""


def test_the_copy_of_edited_code_finds_the_files_beside_the_original(tmp_path, caplog):
    file = tmp_path / "own" / "net.py"
    file.parent.mkdir()
    file.write_text(READS_BESIDE)
    file.with_name("gain.txt").write_text("3")
    run, _ = train(tmp_path, model=f"{file}:Net", data={"train": FRAME, "target": "churn"})
    before = orchestrator.load(run).predict(FRAME)
    file.write_text(READS_BESIDE.replace("self.gain *", "-self.gain *"))
    pd.testing.assert_frame_equal(orchestrator.load(run).predict(FRAME), before)
    assert "net.py has changed" in caplog.text
