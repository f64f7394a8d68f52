import json
import textwrap

import pytest

from orchestrator import Experiment


@pytest.fixture
def write(tmp_path):
    """Writes `source` as a file of a project, and returns an experiment that runs it."""
    project = tmp_path / "project"
    project.mkdir()

    def write(source, run="code.py", **settings):
        name = "fit" if source.startswith("#!") else "code.py"
        (project / name).write_text(textwrap.dedent(source))
        settings = {"run": run, "tracking": False} | settings
        (project / "e.yaml").write_text(json.dumps(settings))
        return Experiment.from_file(project / "e.yaml")

    write.folder, write.file = project, str(project / "e.yaml")
    return write
