"""The archive that a submitted job unpacks: this package, the user's code and their small data.

It is zipped here, because Ray's own packing leaves out whatever a `.gitignore` hides.
"""

import contextlib
import hashlib
import itertools
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.checkpoint.model_folder import find_model
from orchestrator.config import paths, tree
from orchestrator.config.experiment import Experiment
from orchestrator.config.program import is_script, words_of
from orchestrator.config.references import source_file
from orchestrator.environment import VERSION
from orchestrator.errors import InputError
from orchestrator.jobs.submission import interpreter
from orchestrator.redact import VARIABLE
from orchestrator.runs import journal, layout
from orchestrator.storage import Folder, is_uri
from orchestrator.usercode.frozen_project import home_of, survey
from orchestrator.usercode.imports import needed_files
from orchestrator.usercode.package_files import own_files

REQUEST = "request.json"
MOST_BYTES = 95 * 2**20
"""Ray's Jobs API takes uploads of up to 100 MiB."""
_IF_ONLY_THERE = "If it exists only on the cluster, name its folder with --shared."
_AS_IF_INSTALLED = {
    "METADATA": f"Metadata-Version: 2.1\nName: experiment-orchestrator\nVersion: {VERSION}\n",
    "entry_points.txt": "[lightning.pytorch.callbacks_factory]\n"
    "orchestrator = orchestrator.integrations.lightning:callbacks\n"
    "[pytorch_lightning.callbacks_factory]\n"
    "orchestrator = orchestrator.integrations.lightning:standalone_callbacks\n",
}
"""The archive has this package's metadata, so that Lightning finds its callback."""


class Bundle:
    def __init__(self, shared: Sequence[str] = ()) -> None:
        self._shared = [Folder.at(folder).local or Path(folder) for folder in shared]
        self._shared += map(Path, shared)  # on the cluster it may be no link
        self._files = own_files() | {"sitecustomize.py": Path(interpreter.__file__)}
        self._folders: list[str] = []
        """The project's folders are shipped too, since its code may write into an empty one."""
        self._inputs: dict[str, str] = {}
        self.reads_elsewhere = False
        """Some input is not shipped, but read where it lies."""
        self.imports_elsewhere = False
        """Some code lies only on the cluster."""
        self.left_behind: list[str] = []
        """Files that `run` or `params` name, of which only the user's code knows the use."""

    def take(self, settings: tree.Tree, out: Folder) -> tree.Tree:
        """Add the files that the settings name. Returns the settings as the job should see them."""

        def shipped(key: str, text: str) -> str:
            if paths.is_model_argument(key):
                return text
            if VARIABLE.search(text):  # it has its value on the cluster
                self.imports_elsewhere |= bool(source_file(text))
                self.reads_elsewhere |= key in paths.FILES
                return text
            if key in ("project", "workdir", "config_file") and not self._is_shared(text):
                if key == "config_file":
                    self._files[f"code{os.path.realpath(text)}"] = Path(text)
                return f"code{os.path.realpath(text)}"
            if key == "run" and is_script(text) and not self._is_shared(text):
                return self._take_code(key, Path(text))
            if key == "run" and text.startswith("/") and not source_file(text):
                self.imports_elsewhere |= self._is_shared(text)
                name = f"code{os.path.realpath(text)}"
                return f"./{name}" if name in self._files else text
            if file := source_file(text):
                if not self._is_shared(text):
                    attribute = text.rpartition(":")[2]
                    return f"{self._take_code(key, file)}:{attribute}"
                self.imports_elsewhere |= not file.is_file()
                return text
            if key not in paths.FILES or not (is_uri(text) or text.startswith("/")):
                return text
            if is_uri(text) or self._is_shared(text):
                self.reads_elsewhere = True
                return text
            if text not in self._inputs:
                self._inputs[text] = self._take_input(key, Path(text))
            return str(out / self._inputs[text])

        return dict(paths.map_texts("", settings, shipped))

    def take_project(self, experiment: Experiment) -> None:
        """Add the project's files that a run would keep a copy of. Call this before `take`."""
        home = home_of(experiment)
        if self._is_shared(home):
            return
        project = survey(experiment, runs_here=False)
        files = [Path(project.path(name)) for name in project.files]
        self._files |= {f"code{file}": file for file in files}
        self._folders = [home, *map(project.path, project.folders)]
        if experiment.workdir:
            self._folders.append(os.path.realpath(experiment.workdir))
        if files:
            largest = max(files, key=lambda file: file.stat().st_size)
            self._check_size("project", largest, "the project")
        if not self._is_shared(experiment.workdir or ""):
            here = os.path.realpath(experiment.workdir or home)
            named = _named_files(experiment, here)
            places = {name: f"code{os.path.normpath(Path(here, name))}" for name in named}
            self.left_behind = [name for name in named if places[name] not in self._files]

    def take_wheel(self, file: Path) -> str | None:
        """Add a wheel and return its name in the archive, or None if the cluster has it."""
        if self._is_shared(str(file)):
            return None
        if not file.is_file():
            raise InputError(f"--pip: there is no file {file}. {_IF_ONLY_THERE}")
        # Ray reuses an environment whose requirements read the same, so a rebuilt wheel must not.
        with file.open("rb") as content:
            name = f"wheels/{hashlib.file_digest(content, 'sha256').hexdigest()[:16]}/{file.name}"
        self._files[name] = file
        self._check_size("--pip", file, "the wheel")
        return name

    def write(self, archive: Path, request: Mapping[str, Any]) -> None:
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
            zipped.writestr(REQUEST, json.dumps(request))
            for name, text in _AS_IF_INSTALLED.items():
                zipped.writestr(f"experiment_orchestrator-{VERSION}.dist-info/{name}", text)
            for folder in dict.fromkeys(self._folders):
                zipped.mkdir(f"code{folder}")
            for name, file in self._files.items():
                zipped.write(file, name)

    def _is_shared(self, text: str) -> bool:
        return any(Path(text).is_relative_to(folder) for folder in self._shared)

    def _take_code(self, key: str, file: Path) -> str:
        """Add code under its whole path, so that imports between files work as they do here."""
        if not file.is_file():
            raise InputError(f"{key}: there is no file {file}.")
        if key != "run" or not self._folders:  # or else it has come with the project
            self._files |= {f"code{path}": path for path in needed_files(file.resolve())}
        return f"code{file.resolve()}"

    def _take_input(self, key: str, path: Path) -> str:
        """Add a file, a folder or a glob. Return its name in the archive and the run folder."""
        root = next(folder for folder in path.parents if folder.is_dir())
        pattern = path.relative_to(root)
        matches = [path] if path.exists() else sorted(root.glob(str(pattern)))
        if key == paths.START_FROM:
            matches = [path / journal.FOLDER]
        elif not key.startswith("data."):
            with contextlib.suppress(InputError):  # of a run, only its model and its code
                matches = [Path(find_model(Folder(str(path))).location), path / layout.CODE]
        found = itertools.chain.from_iterable([match, *match.rglob("*")] for match in matches)
        files = [file for file in found if file.is_file()]
        if not files:
            raise InputError(f"{key}: there is nothing at {path}. {_IF_ONLY_THERE}")
        folder = f"{layout.INPUTS}/{len(self._inputs)}"
        self._files |= {f"{folder}/{file.relative_to(root)}": file for file in files}
        self._check_size(key, max(files, key=lambda file: file.stat().st_size), "the data")
        return f"{folder}/{pattern}"

    def _check_size(self, key: str, largest: Path, what: str) -> None:
        if (total := sum(file.stat().st_size for file in self._files.values())) > MOST_BYTES:
            raise InputError(
                f"{key}: with {largest} the upload comes to {total / 2**20:,.0f} MiB, and a job "
                f"takes {MOST_BYTES // 2**20}. Put {what} where the cluster can read it: at a "
                "URI, or in a folder that you name with --shared."
            )


def _named_files(experiment: Experiment, here: str) -> list[str]:
    words = [*words_of(experiment.run), *tree.flatten(experiment.params).values()]
    relative = (word for word in words if isinstance(word, str) and word.strip("./"))
    # os.path takes any text, however long.
    return [w for w in relative if w[0] != "/" and os.path.exists(f"{here}/{w}")]  # noqa: PTH110
