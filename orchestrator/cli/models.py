"""The commands that use a trained model."""

import contextlib
import json
import math
import os
import sys
from typing import Annotated

from typer import Option

import orchestrator
from orchestrator.cli.arguments import Data, Directory, Json

Cluster = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="A Ray cluster to work on. Else only large files use Ray."),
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
    if predictor.positive_class is not None:
        print(f"The positive class is {predictor.positive_class!r}.", file=sys.stderr)
    if as_json:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in metrics.items()}))
        return
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{name:{width}}  {value:.0f}" if name == "rows" else f"{name:{width}}  {value:.6g}")


def predict(
    directory: Directory,
    data: Data,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="CSV or Parquet.")],
    embeddings: Annotated[bool, Option(help="Add each row's embedding.")] = False,
    raw: Annotated[
        bool, Option("--raw", help="In CSV, put no ' before text that looks like a formula.")
    ] = False,
    address: Cluster = None,
) -> None:
    """Write the best model's prediction for each row, in order."""
    from orchestrator.cli.progress import row_bar

    with contextlib.redirect_stdout(sys.stderr):
        predictor = orchestrator.load(directory)
        with row_bar("Predicting", predictor.estimate_rows(data)) as progress:
            predictor.predict_to(data, output, embeddings, progress, address=address, raw=raw)
    print(f"Wrote {output}.")


def export(
    directory: Directory,
    format: Annotated[
        str, Option(metavar="mlflow|onnx|transformers", help="Only MLflow's takes raw rows.")
    ],
    output: Annotated[
        str, Option("--output", "-o", metavar="PATH", help="A folder; for onnx a file.")
    ],
    register: Annotated[
        str | None, Option(metavar="NAME", help="Add it to MLflow's registry.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="The model's class, if the run lacks it.")
    ] = None,
    example: Annotated[
        str | None, Option(metavar="DATA", help="Try the model on this, not on random inputs.")
    ] = None,
    adapter: Annotated[
        bool, Option("--adapter", help="For transformers: keep the LoRA adapter apart.")
    ] = False,
) -> None:
    """Write the best model as an MLflow model, an ONNX graph or a transformers folder."""
    # MLflow would call its copying of two local files a download.
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    done = orchestrator.export(
        directory, format, output, register=register, model=model, example=example, adapter=adapter
    )
    print(f"Wrote {output}.")
    if done.model_uri:
        print(f"Registered {done.model_uri} in {done.tracking_uri}.")
