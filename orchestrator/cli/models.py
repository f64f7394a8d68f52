"""The commands that use a trained model."""

import contextlib
import json
import math
import sys
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.arguments import Data, Directory, Json

Cluster = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        help="A Ray cluster to do the work on. Without it, only large files go through Ray.",
    ),
]


def evaluate(
    directory: Directory, data: Data, address: Cluster = None, as_json: Json = False
) -> None:
    """Score the best model on labelled data."""
    from orchestrator.cli.progress import row_bar

    with contextlib.redirect_stdout(sys.stderr):  # whatever the user's model prints
        predictor = orchestrator.load(directory)
        with row_bar("Evaluating", predictor.estimate_rows(data)) as progress:
            metrics = predictor.evaluate(data, progress, address=address)
    if as_json:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in metrics.items()}))
        return
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{name:{width}}  {value:.0f}" if name == "rows" else f"{name:{width}}  {value:.6g}")


def predict(
    directory: Directory,
    data: Data,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="CSV or Parquet.")],
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Add each row's embedding.")
    ] = False,
    address: Cluster = None,
) -> None:
    """Write the best model's prediction for each row, in order."""
    from orchestrator.cli.progress import row_bar

    with contextlib.redirect_stdout(sys.stderr):
        predictor = orchestrator.load(directory)
        with row_bar("Predicting", predictor.estimate_rows(data)) as progress:
            predictor.predict_to(data, output, embeddings, progress, address=address)
    print(f"Wrote {output}.")
