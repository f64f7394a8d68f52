"""Short ways to write a table, read it and fit an encoder."""

import csv
import functools
import io

import numpy as np
import pyarrow as pa

from orchestrator.data.columns import ColumnSpec, Profile, fit
from orchestrator.data.io import ReadOptions, open_table


def write(folder, content, name="data.csv"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def chunks(source, **options):
    """A mapping stands for an Arrow table."""
    source = pa.table(source) if isinstance(source, dict) else source
    return list(open_table(source, ReadOptions(**options)).read())


def chunk(source, **options):
    [only] = chunks(source, **options)
    return only


def records(source, **options):
    return [row for one in chunks(source, **options) for row in one.table.to_pylist()]


def profile_of(parts):
    return functools.reduce(Profile.merge, map(Profile.of, parts))


def encoder_of(parts, target="y", **spec):
    profile = profile_of(parts)
    return fit(
        profile, profile, ColumnSpec([target] if isinstance(target, str) else target, **spec)
    )


def features(encoder, parts):
    return np.vstack([encoder.features(one) for one in parts])


def checked(path, settings, capsys):
    """The exit code of `orchestrator check` for a file, and all that it prints on one line."""
    from orchestrator.cli.main import run

    model = "ssm" if "kind: text" in settings or "window" in settings else "mlp"
    data = f"{{train: {path.name}, {settings}}}"
    experiment = f"model: {model}\ndata: {data}\ntrain: {{epochs: 1}}\ntracking: false\n"
    code = run(["check", str(write(path.parent, experiment, "experiment.yaml"))])
    return code, " ".join("".join(capsys.readouterr()).split())
