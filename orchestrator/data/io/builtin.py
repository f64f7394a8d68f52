"""The small real datasets that come with scikit-learn, as `builtin:NAME`."""

import importlib.util
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, suggest

BUILTIN = {
    "digits": "1,797 handwritten digits of 8 x 8 pixels, 10 classes",
    "breast_cancer": "569 tumours with 30 measurements, benign or malignant",
    "wine": "178 wines with 13 measurements, 3 classes",
    "diabetes": "442 patients with 10 measurements, regression",
}
TARGET = "target"

_MEASURES = (
    "radius,texture,perimeter,area,smoothness,compactness,concavity,concave points,symmetry,"
    "fractal dimension"
)
_COLUMNS = {
    "digits": [f"pixel_{row}_{column}" for row in range(8) for column in range(8)],
    "breast_cancer": [
        form.format(measure)
        for form in ("mean {}", "{} error", "worst {}")
        for measure in _MEASURES.split(",")
    ],
    "wine": [
        *("alcohol", "malic_acid", "ash", "alcalinity_of_ash", "magnesium", "total_phenols"),
        *("flavanoids", "nonflavanoid_phenols", "proanthocyanins", "color_intensity", "hue"),
        *("od280/od315_of_diluted_wines", "proline"),
    ],
    "diabetes": ["age", "sex", "bmi", "bp", "s1", "s2", "s3", "s4", "s5", "s6"],
}


def load_builtin(name: str) -> Any:
    """The set as an Arrow table, with scikit-learn's column names and labels."""
    import numpy as np
    import pyarrow as pa

    if name not in BUILTIN:
        raise InputError(f"There is no dataset builtin:{name}. {suggest(name, BUILTIN)}")
    # Read from the files, since importing scikit-learn takes longer than a small trial.
    spec = importlib.util.find_spec("sklearn")
    assert spec is not None and spec.origin is not None
    folder = Path(spec.origin).parent / "datasets" / "data"
    if name == "diabetes":
        features = np.loadtxt(folder / "diabetes_data_raw.csv.gz")
        target = np.loadtxt(folder / "diabetes_target.csv.gz")
    else:
        file = {"digits": "digits.csv.gz", "wine": "wine_data.csv"}.get(name, f"{name}.csv")
        rows = np.loadtxt(folder / file, delimiter=",", skiprows=int(name != "digits"))
        features, target = rows[:, :-1], rows[:, -1].astype(np.int64)
    return pa.table([*features.T, target], names=[*_COLUMNS[name], TARGET])
