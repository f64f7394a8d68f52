"""The commands that use a trained model."""

import contextlib
import json
import math
import sys
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.arguments import Data, Directory, Json


def evaluate(directory: Directory, data: Data, as_json: Json = False) -> None:
    """Score the best model on labelled data."""
    with contextlib.redirect_stdout(sys.stderr):  # whatever the user's model prints
        metrics = orchestrator.load(directory).evaluate(data)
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
) -> None:
    """Write the best model's prediction for each row, in order."""
    from rich.console import Console

    predictor = orchestrator.load(directory)
    with Console(stderr=True).status("Predicting") as shown:
        predictor.predict_to(
            data, output, embeddings, lambda rows: shown.update(f"Predicting: {rows:,} rows")
        )
    print(f"Wrote {output}.")
