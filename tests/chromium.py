"""Headless Chromium, for the tests of pages."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="There is no chromium on PATH.")

HOSTILE = """</title></pre>"'><img src=x onerror=alert(1)><script>alert(2)</script>{{ 7*7 }}&lt;"""


@contextlib.contextmanager
def offline_browser():
    """It reaches files and 127.0.0.1, and nothing else."""
    rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    arguments = ["--disable-gpu", "--disable-quic", "--no-proxy-server", rules]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
