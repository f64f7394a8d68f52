import functools
import importlib.metadata

import pytest

_installed = functools.cache(importlib.metadata.packages_distributions)


@pytest.fixture(scope="module", autouse=True)
def _installed_packages_are_listed_once():
    """The listing is three quarters of an export's time, and no test here installs anything."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(importlib.metadata, "packages_distributions", _installed)
        yield
