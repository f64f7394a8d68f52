"""Importing users' files, several of them in one process."""

import os

from orchestrator.usercode.resolving import resolve


def project(folder, value):
    folder.mkdir(exist_ok=True)
    (folder / "widths.py").write_text(f"WIDTH = {value}")
    (folder / "net.py").write_text("from widths import WIDTH\n\ndef width():\n    return WIDTH\n")
    return f"{folder}/net.py:width"


def test_each_project_gets_its_own_siblings(tmp_path):
    first, second = project(tmp_path / "a", 1), project(tmp_path / "b", 2)
    assert [resolve(name, "model")() for name in (first, second, first)] == [1, 2, 1]


def test_a_sibling_is_imported_again_only_after_an_edit(tmp_path):
    name = project(tmp_path, 1)
    assert resolve(name, "model") is resolve(name, "model")
    project(tmp_path, 300)
    os.utime(tmp_path / "widths.py", (0, 0))
    assert resolve(name, "model")() == 300
