"""Projects whose scripts say what has reached them."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from orchestrator import Experiment, InputError
from orchestrator.cli.main import run
from orchestrator.jobs.preflight import preflight
from orchestrator.programs.invocation import Arguments, invocation


class Project:
    def __init__(self, folder: Path):
        self.folder, self.file = folder / "project", str(folder / "project/e.yaml")
        self.out = folder / "run"
        self.folder.mkdir()

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def experiment(self, params=None, space=None, **settings):
        defaults = {"run": "train.py", "tracking": False, "metrics": {"val/loss": r"loss (\S+)"}}
        settings = defaults | {"params": params or {}} | settings
        if space:
            space = {f"params.{name}": values for name, values in space.items()}
            settings["sweep"] = settings.get("sweep", {}) | {"space": space}
        Path(self.file).write_text(json.dumps(settings))
        return Experiment.from_file(self.file)

    def checked(self, params=None, space=None, **settings):
        return preflight(self.experiment(params, space, **settings), "sweep" if space else "train")

    def received(self, params=None, space=None, drawn=None, **settings):
        """The JSON that the script prints last, when Python runs it with a trial's words."""
        values = {f"params.{name}": value for name, value in (drawn or {}).items()}
        trial = self.checked(params, space, **settings)._with(values)
        place = {"directory": str(self.folder), "files": self.out, "seed": 5, "record": None}
        with invocation(trial.run, trial.params, Arguments.of(trial), **place) as call:
            words = call.words if call.words[0] == sys.executable else [sys.executable, *call.words]
            done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    def refusal(self, params=None, space=None, **settings):
        with pytest.raises(InputError) as raised:
            self.checked(params, space, **settings)
        assert "\n" not in str(raised.value)
        return str(raised.value)

    def command(self, kind, params=None, space=None, **settings):
        self.experiment(params, space, **settings)
        return run([kind, self.file, "--in-process", "--out", str(self.out)])

    def loss(self, params=None, **settings):
        assert self.command("train", params, **settings) == 0
        return json.loads((self.out / "result.json").read_text())["best"]["metrics"]["val/loss"]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
