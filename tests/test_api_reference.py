"""The generated reference of the Python API."""

import re

import orchestrator
from orchestrator.api_reference import api_page
from tests.manual import ROOT


def test_the_page_is_current():
    assert (ROOT / "docs" / "api.md").read_text() == api_page(), "run `make docs`"


def test_the_page_has_every_public_name():
    page = api_page()
    for name in orchestrator.__all__:
        assert re.search(rf"^(###|-) `{name}[`(]", page, re.M), name


def test_members_are_shown_as_they_are_called():
    page = api_page()
    assert "- `from_file(path, overrides=())`: Read a YAML file" in page
    assert "- `output_size`: " in page and "- `couples_rows`: " in page
    assert "- `Updater(model, optimizer, *, precision='fp32', " in page
    assert "_reducer" not in page and "estimate_rows" not in page
