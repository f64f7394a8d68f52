import pytest
from pyarrow import fs

from orchestrator import storage


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The local folder that stands behind s3://bucket."""
    filesystem = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    monkeypatch.setattr(storage, "_filesystem", lambda root: filesystem)
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"
