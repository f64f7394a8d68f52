"""Turning a page's contents into HTML, with the report's templates beside the dashboard's own."""

import time
from functools import cache
from typing import Any
from urllib.parse import urlencode

import jinja2

from orchestrator.dashboard.pages import Query
from orchestrator.report.page import script_digest, templates
from orchestrator.runs.state import ENDED
from orchestrator.storage import Folder

_AGES = (("day", 86400), ("hour", 3600), ("minute", 60))


def render(template: str, contents: dict[str, Any], root: Folder, query: Query) -> bytes:
    def link(path: str, **parameters: Any) -> str:
        return _address(path, {"token": query.get("token"), **parameters})

    def link_here(**changes: Any) -> str:
        return _address("", {**query.values, **changes})

    common = {"root": root, "query": query, "link": link, "link_here": link_here, "ENDED": ENDED}
    page = _templates().get_template(template).render(common | contents, live_script=_script())
    # A file name that is not valid UTF-8 reaches Python with lone surrogates in it.
    return page.encode(errors="replace")


@cache
def security_policy() -> str:
    """Let the page run its one script and ask its own server, and let no other page frame it."""
    return (
        f"default-src 'none'; script-src 'sha256-{script_digest(_script())}'; connect-src 'self'; "
        "style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )


def compile_templates() -> None:
    """Compile the templates ahead of the first request, which would otherwise wait for that."""
    for name in _dashboard_templates().list_templates():
        if name.endswith(".html"):
            _templates().get_template(name)


def _address(path: str, parameters: dict[str, Any]) -> str:
    """Make a relative address, which also holds behind a forwarded port."""
    return f"{path}?{_encoded(parameters)}"


def _encoded(parameters: dict[str, Any]) -> str:
    return urlencode(parameters, doseq=True, errors="surrogateescape")


def _dashboard_templates() -> jinja2.PackageLoader:
    return jinja2.PackageLoader(__package__)


@cache
def _templates() -> jinja2.Environment:
    report = templates()
    assert report.loader
    loader = jinja2.ChoiceLoader([_dashboard_templates(), report.loader])
    environment = report.overlay(loader=loader, auto_reload=False)
    environment.filters = report.filters | {"ago": _ago, "query": _encoded}
    return environment


@cache
def _script() -> str:
    return _dashboard_templates().get_source(_templates(), "live.js")[0]


def _ago(moment: float) -> str:
    age = time.time() - moment
    for unit, seconds in _AGES:
        if (count := int(age // seconds)) >= 1:
            return f"{count} {unit}{'' if count == 1 else 's'} ago"
    return "just now"
