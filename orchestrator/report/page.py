"""The report and the comparison: each one file that loads nothing else. No Ray, no torch."""

import base64
import hashlib
import re
from datetime import UTC, datetime
from functools import cache
from typing import Any

import jinja2

from orchestrator.config import yaml_io
from orchestrator.redact import redact
from orchestrator.report import curves, failures, next_space, search_results
from orchestrator.report.ablation import overview
from orchestrator.report.baselines import comparison
from orchestrator.report.certainty import certainty
from orchestrator.report.comparison import Comparison, overlaid_curves
from orchestrator.report.job import JobView
from orchestrator.report.lineage import lineage
from orchestrator.report.outputs import outputs, pictures
from orchestrator.report.text import clock, tally
from orchestrator.report.winner import command
from orchestrator.runs import layout
from orchestrator.runs.display import held_out, show
from orchestrator.runs.leaderboard import leaderboard
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder


def write_report(state: JobState, run: Folder) -> None:
    """Write the report of a job in any state. Nothing is read but `run`, which may have moved."""
    run.write(layout.REPORT, _rendered("page.html", _contents(JobView(state, run))))


def write_comparison(comparison: Comparison, file: Folder) -> None:
    contents = {"comparison": comparison, "charts": overlaid_curves(comparison)}
    file.parent.write(file.name, _rendered("comparison.html", contents))


def _rendered(template: str, contents: dict[str, Any]) -> bytes:
    # A file name that is not valid UTF-8 reaches Python with lone surrogates in it.
    return templates().get_template(template).render(contents).encode(errors="replace")


def _contents(job: JobView) -> dict[str, Any]:
    state = job.state
    ablation = overview(state)
    return {
        "ablation": ablation,
        "bands": curves.bands(job, ablation),
        "job": job,
        "state": state,
        "tally": tally(state),
        "scores": held_out(job.scores, state.metric),
        "certainty": certainty(job),
        "baselines": comparison(state),
        "edges": next_space.edge_warnings(job),
        "next_space": next_space.write_next(job),
        "front": search_results.front(job),
        "command": command(job),
        "curves": curves.sweep_curves(job),
        "lineage": lineage(job),
        "savings": curves.savings(job),
        "leaderboard": leaderboard(state),
        "parameters": search_results.parameter_charts(job),
        "importance": search_results.importance(job),
        "history": curves.trial_curves(job),
        "outputs": outputs(job),
        "pictures": pictures(job),
        "troubles": failures.troubles(job),
        "settings": yaml_io.dump(state.settings),
    }


@cache
def templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_without_passwords,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"show": show, "clock": clock, "date": _date, "grouped": "{:,}".format}
    environment.filters["parts"] = _parts
    style, script = (loader.get_source(environment, name)[0] for name in ("style.css", "sort.js"))
    # The page's security policy lets this one script run, by its hash, and nothing be fetched.
    environment.globals |= {"style": style, "script": script, "digest": script_digest(script)}
    return environment


def script_digest(script: str) -> str:
    """Hash a script as a Content-Security-Policy names it."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _without_passwords(value: Any) -> Any:
    return redact(value) if type(value) is str and "://" in value else value


def _parts(name: str) -> list[str]:
    """Split a name where a line may break. Secrets go first, as a split URI would hide them."""
    return re.split(r"(?<=[./_])", redact(name))


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"
