import pytest

from tests.jobs.project import Project


@pytest.fixture
def project(tmp_path, empty_mlflow_store):
    return Project(tmp_path / "project", empty_mlflow_store)
