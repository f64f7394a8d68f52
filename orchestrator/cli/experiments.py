"""The commands that help to write an experiment file."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.arguments import ExperimentName, Overrides
from orchestrator.config.paths import describe_experiments
from orchestrator.config.references import SHIPPED_MODELS
from orchestrator.errors import InputError
from orchestrator.storage import Folder


def init(
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="A file, folder, glob or URI; or a script.py.")
    ],
    target: Annotated[
        str | None, typer.Option(metavar="COL", help="The column to predict, in a table.")
    ] = None,
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")] = Path(
        "experiment.yaml"
    ),
) -> None:
    """Look at the data, or a training script, and write an experiment file that runs as it is."""
    from orchestrator.scaffold.from_data import file_for_data
    from orchestrator.scaffold.from_script import file_for_script

    if output.exists():
        raise InputError(f"{output} exists already. Delete it, or name another file with -o.")
    if not data.endswith(".py"):
        text = file_for_data(data, target, output, overrides or [])
    elif target:
        raise InputError("--target would have no effect: a script reads its own data.")
    else:
        text = file_for_script(Path(data), output, overrides or [])
    Folder.at(output.parent).write(output.name, text.encode())
    if data.endswith(".py"):
        command = "check"
    elif "\nsweep:" in text:
        command = "sweep"
    else:
        command = "train"
    print(f"Wrote {output}.\nNext: orchestrator {command} {shlex.quote(str(output))}")


def check(
    experiment: ExperimentName,
    overrides: Overrides = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also print every setting, with the defaults.")
    ] = False,
) -> None:
    """Without Ray: validate, show how the columns are read, and try one update or report."""
    from orchestrator.jobs.checking import check_experiment

    loaded = orchestrator.Experiment.from_file(experiment, overrides or [])
    for paragraph in check_experiment(loaded, verbose):
        print(paragraph, flush=True)


def list_shipped() -> None:
    """List the shipped models, experiments and datasets."""
    from rich.table import Table

    from orchestrator.data.io.builtin import BUILTIN
    from orchestrator.report.console import open_console
    from orchestrator.report.text import plain

    console = open_console(sys.stdout)
    console.print(f"Models\n  {', '.join(SHIPPED_MODELS)}", highlight=False)
    datasets = {f"builtin:{name}": text for name, text in BUILTIN.items()}
    for title, entries in (("Experiments", describe_experiments()), ("Datasets", datasets)):
        table = Table.grid(padding=(0, 2))
        for name, text in entries.items():
            table.add_row(f"  {name}", plain(text))
        console.print("", title, table, sep="\n", soft_wrap=False)
