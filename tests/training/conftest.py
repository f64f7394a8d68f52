import pytest

from tests.training.pool import Pool


@pytest.fixture(scope="package")
def pool(tmp_path_factory):
    workers = Pool(tmp_path_factory.mktemp("pool"))
    yield workers
    workers.close()
