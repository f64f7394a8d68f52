import pytest

from tests.training.pool import Pool


@pytest.fixture(scope="package")
def pool(tmp_path_factory, pytestconfig):
    workers = Pool(tmp_path_factory.mktemp("pool"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(pytestconfig.rootpath)  # The workers import `tests` too.
        yield workers
    workers.close()
