"""The commands that run jobs and look at them."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.arguments import Address, Directory, ExperimentName, Json, Out, Overrides
from orchestrator.errors import Interrupted
from orchestrator.redact import redact
from orchestrator.runs import layout
from orchestrator.runs.journal import current_state
from orchestrator.runs.result import Result, result_of
from orchestrator.storage import Folder

InProcess = Annotated[
    bool, typer.Option("--in-process", help="Run one trial in this process, without Ray.")
]


def train(
    experiment: ExperimentName,
    overrides: Overrides = None,
    out: Out = None,
    address: Address = None,
    as_json: Json = False,
    in_process: InProcess = False,
) -> None:
    """Train once. The search space is ignored."""
    loaded = orchestrator.Experiment.from_file(experiment, overrides or [])
    _run(lambda: orchestrator.train(loaded, out, address=address, in_process=in_process), as_json)


def sweep(
    experiment: ExperimentName,
    overrides: Overrides = None,
    out: Out = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Search for the best settings, stopping poor trials early."""
    loaded = orchestrator.Experiment.from_file(experiment, overrides or [])
    _run(lambda: orchestrator.sweep(loaded, out, address=address), as_json)


def resume(
    directory: Directory,
    overrides: Overrides = None,
    address: Address = None,
    as_json: Json = False,
    in_process: InProcess = False,
) -> None:
    """Go on with an interrupted job, or extend a sweep with sweep.trials=N."""
    _run(
        lambda: orchestrator.resume(
            directory, overrides or [], address=address, in_process=in_process
        ),
        as_json,
    )


def status(directory: Directory, as_json: Json = False) -> None:
    """Show a job's progress and leaderboard, also while it runs."""
    from orchestrator.report.console import open_console
    from orchestrator.report.summary import problems, summary

    run = Folder.at(directory)
    state = current_state(run)
    if as_json:
        _print_json(result_of(state, run))
    else:
        open_console(sys.stdout).print(*problems(state, run), summary(state, run))


def report(directory: Directory) -> None:
    """Write the job's report.html again."""
    from orchestrator.report.page import write_report

    run = Folder.at(directory)
    write_report(current_state(run), run)
    print(f"Wrote {redact(str(run / layout.REPORT))}")


def ui(
    directory: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help="A run, to open the store that it used.")
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 5000,
) -> None:
    """Open MLflow's UI on the default store, for this machine only."""
    from orchestrator.tracking.ui import ui_command

    command = ui_command(directory, port)
    print(f"MLflow is starting at http://127.0.0.1:{port}. Ctrl-C stops it.", flush=True)
    os.execv(command[0], command)


def run_job(job: Callable[[], Result], deliver: Callable[[Result], None] | None) -> None:
    """A job that fails or is interrupted has a result too."""
    result = None
    try:
        with contextlib.redirect_stdout(sys.stderr if deliver else sys.stdout):
            result = job()
    except Interrupted as interruption:
        result = interruption.result
        raise typer.Exit(128 + interruption.signal) from None
    except Exception as error:
        result = vars(error).get("result")
        raise
    finally:
        if deliver and result:
            deliver(result)


def _run(job: Callable[[], Result], as_json: bool) -> None:
    run_job(job, _print_json if as_json else None)


def _print_json(result: Result) -> None:
    print(json.dumps(result.to_dict(), indent=2))
