"""The commands that start, resume and stop jobs."""

import contextlib
import json
import shlex
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.arguments import (
    Address,
    Directory,
    ExperimentName,
    Json,
    Out,
    Overrides,
    Priority,
)
from orchestrator.errors import Interrupted
from orchestrator.redact import redact
from orchestrator.runs.journal import current_state
from orchestrator.runs.result import Result, result_of
from orchestrator.storage import Folder

Detach = Annotated[
    bool,
    typer.Option("--detach", help="Check the job, start it in the background, print its folder."),
]


def go_to_background(context: typer.Context, as_json: bool) -> None:
    """Start the job in a background process and exit. Only that process returns from here."""
    from orchestrator.jobs import detaching

    if detaching.is_the_background_process():
        return
    job = detaching.start(context.obj)
    if not job.run:
        print(job.out, end="")
        print(job.err, end="", file=sys.stderr)
        raise typer.Exit(job.exit_code)
    # Its notices and warnings so far. Under --json they are all in `err`.
    print(job.err if as_json else job.err + job.out, end="", file=sys.stderr)
    folder = redact(str(job.run))
    if as_json:
        print_json(result_of(current_state(job.run), job.run))
    else:
        print(folder)
    follow = f"orchestrator logs {shlex.quote(folder)} --follow"
    print(f"The job runs in the background. Follow it with: {follow}", file=sys.stderr)
    raise typer.Exit


InProcess = Annotated[
    bool, typer.Option("--in-process", help="Run the trials in this process, without Ray.")
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Go on with the job in --out if there is one, or start it.")
]


def train(
    context: typer.Context,
    experiment: ExperimentName,
    overrides: Overrides = None,
    out: Out = None,
    address: Address = None,
    as_json: Json = False,
    in_process: InProcess = False,
    resume: Resume = False,
    detach: Detach = False,
    priority: Priority = 0,
) -> None:
    """Train once. The search space is ignored."""
    if detach:
        go_to_background(context, as_json)
    _start("train", experiment, overrides, out, address, as_json, resume, in_process, priority)


def sweep(
    context: typer.Context,
    experiment: ExperimentName,
    overrides: Overrides = None,
    out: Out = None,
    address: Address = None,
    as_json: Json = False,
    in_process: InProcess = False,
    resume: Resume = False,
    detach: Detach = False,
    priority: Priority = 0,
) -> None:
    """Search for the best settings, stopping poor trials early."""
    if detach:
        go_to_background(context, as_json)
    _start("sweep", experiment, overrides, out, address, as_json, resume, in_process, priority)


def resume(
    context: typer.Context,
    directory: Directory,
    overrides: Overrides = None,
    address: Address = None,
    as_json: Json = False,
    in_process: InProcess = False,
    detach: Detach = False,
    priority: Priority = 0,
) -> None:
    """Go on with an interrupted job, or extend a sweep with sweep.trials=N."""
    if detach:
        go_to_background(context, as_json)
    _run(
        lambda: orchestrator.resume(
            directory, overrides or [], address=address, in_process=in_process, priority=priority
        ),
        as_json,
    )


def stop(
    directory: Directory,
    trial: Annotated[
        str | None, typer.Option(metavar="N", help="Stop this trial for good. The others go on.")
    ] = None,
) -> None:
    """Interrupt a running job, or stop one trial of it, from any terminal that sees its folder."""
    from orchestrator.jobs.stopping import stop_job, stop_trial

    run = Folder.at(directory)
    print(stop_job(run) if trial is None else stop_trial(run, trial))


def run_job(job: Callable[[], Result], deliver: Callable[[Result], None] | None) -> None:
    """Run a job and deliver its result, which one that fails or is interrupted has too."""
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


def _start(
    kind: str,
    file: str,
    overrides: list[str] | None,
    out: str | None,
    address: str | None,
    as_json: bool,
    resume: bool,
    in_process: bool,
    priority: int,
) -> None:
    loaded = orchestrator.Experiment.from_file(file, overrides or [])
    from orchestrator.jobs.start import start_job, start_or_resume

    start = start_or_resume if resume else start_job
    _run(lambda: start(kind, loaded, out, address, False, in_process, priority), as_json)


def _run(job: Callable[[], Result], as_json: bool) -> None:
    run_job(job, print_json if as_json else None)


def print_json(result: Result) -> None:
    print(json.dumps(result.to_dict(), indent=2))
