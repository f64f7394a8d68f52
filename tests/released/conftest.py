import tarfile

import pytest

from tests.released.recorded import ARCHIVE


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The release's project folder, moved here. The user's own source files are gone."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path
