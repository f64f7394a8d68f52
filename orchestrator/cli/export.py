"""The command that writes a model for use elsewhere."""

import os
from typing import Annotated

from typer import Option

import orchestrator
from orchestrator.cli.arguments import Directory


def export(
    directory: Directory,
    format: Annotated[
        str,
        Option(
            "--format",
            metavar="mlflow|onnx",
            help="An MLflow model takes raw rows. An ONNX graph takes encoded ones.",
        ),
    ],
    output: Annotated[
        str, Option("--output", "-o", metavar="PATH", help="A folder for mlflow, a file for onnx.")
    ],
    register: Annotated[
        str | None, Option("--register", metavar="NAME", help="Add it to MLflow's registry.")
    ] = None,
    model: Annotated[
        str | None,
        Option("--model", metavar="FILE.py:NAME", help="The model's class, if the run lacks it."),
    ] = None,
    example: Annotated[
        str | None,
        Option("--example", metavar="DATA", help="Try the model on this, not on random inputs."),
    ] = None,
) -> None:
    """Write the best model as an MLflow model or an ONNX graph."""
    # MLflow would call its copying of two local files a download.
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    done = orchestrator.export(
        directory, format, output, register=register, model=model, example=example
    )
    print(f"Wrote {output}.")
    if done.model_uri:
        print(f"Registered {done.model_uri} in {done.tracking_uri}.")
