"""The commands that find runs and look at them. None of them loads torch or Ray."""

import contextlib
import json
import os
import sys
from pathlib import PurePath
from typing import Annotated

import typer

from orchestrator.cli.arguments import Directory, Json
from orchestrator.cli.jobs import print_json
from orchestrator.errors import InputError
from orchestrator.overwriting import require_ours
from orchestrator.redact import redact
from orchestrator.runs import layout
from orchestrator.runs.journal import current_state
from orchestrator.runs.result import result_of
from orchestrator.storage import Folder

RunsFolder = Annotated[
    str | None, typer.Argument(metavar="[FOLDER]", help="A folder or URI. By default runs/.")
]


def _runs_folder(given: str | None) -> Folder:
    root = Folder.at(given or "runs")
    if given and not root.is_folder():
        raise InputError(f"There is no folder {root}.")
    return root


def runs(
    folder: RunsFolder = None,
    as_json: Json = False,
) -> None:
    """List the runs under a folder, each with its status and its best score."""
    from orchestrator.report.listing import run_lines
    from orchestrator.runs.listing import list_runs

    root = _runs_folder(folder)
    found = list_runs(root)
    if as_json:
        print(json.dumps([entry.to_dict() for entry in found], indent=2))
    else:
        print(*run_lines(found, root), sep="\n")


def status(
    directory: Directory,
    as_json: Json = False,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep the leaderboard live until the job ends.")
    ] = False,
) -> None:
    """Show a job's progress and leaderboard, also while it runs."""
    from orchestrator.report.console import follow, open_console
    from orchestrator.report.summary import problems, summary

    run = Folder.at(directory)
    console = open_console(sys.stderr if as_json else sys.stdout)
    state = follow(run, console) if watch else current_state(run)
    if as_json:
        print_json(result_of(state, run))
    else:
        console.print(*problems(state, run), summary(state, run))


def logs(
    directory: Directory,
    trial: Annotated[
        str | None, typer.Option(metavar="N", help="The output of this trial of a sweep.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job, or the trial, ends.")
    ] = False,
) -> None:
    """Print what a job or one of its trials has printed, also while it runs."""
    from orchestrator.report.logs import read_log

    for text in read_log(Folder.at(directory), trial, follow):
        print(text, end="", flush=True)


def table(
    directory: Directory,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="A .csv, .md or .tex file to write."),
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Only the best configuration of each variant.")
    ] = False,
    metrics: Annotated[
        list[str] | None,
        typer.Option("--metric", metavar="NAME", help="Only this metric. May be repeated."),
    ] = None,
) -> None:
    """Show each configuration's mean and standard deviation over its seeds or folds."""
    from orchestrator.report.ablation import ablation
    from orchestrator.report.console import open_console
    from orchestrator.report.table_formats import FORMATS, as_lines
    from orchestrator.report.text import plain

    suffix = PurePath(output or "").suffix.lower()
    if output is not None and suffix not in FORMATS:
        raise InputError(f"-o {output}: end its name in .csv, .md or .tex.")
    state = current_state(Folder.at(directory))
    if not state.searched:
        raise InputError(f"The job in {redact(directory)} has no trial yet.")
    found = ablation(state, best=best, metrics=metrics or (), everything=suffix == ".csv")
    if output is None:
        console = open_console(sys.stdout)
        console.print(plain("\n".join(as_lines(found, console.width))))
        return
    file = Folder.at(output)
    require_ours(file, FORMATS[suffix].mark, "an earlier table")
    try:
        file.parent.write(file.name, FORMATS[suffix].write(found).encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror or error}.") from None
    print(plain("\n".join([*found.notes, f"Wrote {file}"])).plain)


def compare(
    directories: Annotated[
        list[str], typer.Argument(metavar="DIR DIR...", help="Run folders or their URIs.")
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="An HTML page with their curves."),
    ] = None,
) -> None:
    """Show the scores of several runs side by side, and the settings in which they differ."""
    from orchestrator.report.comparison import Comparison, as_table
    from orchestrator.report.console import open_console

    if len(directories) < 2:
        raise InputError("compare takes two run folders or more. `status` shows one.")
    file = Folder.at(output) if output else None
    if file and not file.name.lower().endswith((".html", ".htm")):
        raise InputError(f"-o {output}: the comparison is a web page, so end its name in .html.")
    if file:
        ours = b'<link rel="icon" href="data:,">\n<title>Comparison of '
        require_ours(file, ours, "an earlier comparison")
    comparison = Comparison.of([Folder.at(directory) for directory in directories])
    open_console(sys.stdout).print(as_table(comparison), soft_wrap=False)
    if file:
        from orchestrator.report.page import write_comparison

        try:
            write_comparison(comparison, file)
        except OSError as error:
            raise InputError(f"Cannot write {file}: {error.strerror or error}.") from None
        print(f"\nWrote {redact(str(file))}")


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
    # MLflow would start a process for each kind of its background jobs, which no run here needs.
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    os.execv(command[0], command)


def dashboard(
    folder: RunsFolder = None,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, max=65535, help="On 127.0.0.1. By default 8420, or else a free one."
        ),
    ] = None,
) -> None:
    """Serve a live page of all runs under a folder, for this machine only."""
    from orchestrator.dashboard.server import Dashboard

    root = _runs_folder(folder)
    with contextlib.suppress(KeyboardInterrupt):
        server = Dashboard(root, port)
        print(server.address)
        print(f"It shows the runs in {redact(str(root))}. Ctrl-C closes it.", flush=True)
        server.serve()
