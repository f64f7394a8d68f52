import subprocess
import sys

import numpy as np
import pytest

from orchestrator.config.data import DataConfig
from orchestrator.data.prepare.cache import check_sources
from orchestrator.errors import InputError
from tests.data.helpers import experiment, numbered


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validation": 1}, "data.validation"),
        ({"validation": True}, "data.validation"),
        ({"validation": {"rows": [5, 5]}}, "start < stop"),
        ({"validation": 0.6, "test": 0.4}, "no rows to train on"),
        ({"validation": {"rows": [0, 6]}, "test": {"rows": [5, 9]}}, "overlap"),
        ({"features": ["a"], "ignore": ["b"]}, "not both"),
        ({"kind": "series"}, "window"),
        ({"stride": 2}, "data.stride would have no effect"),
        ({"window": 4, "group": "g"}, "data.group would have no effect"),
        (
            {"train": "a.npz", "target": None, "group": "g", "validation": 0},
            "no split is a fraction",
        ),
        ({"kind": "images", "normalize": False, "mean": 0.5}, "data.mean would have no effect"),
    ],
)
def test_wrong_settings_are_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        experiment(**{"train": "rows.csv", "target": "y"} | settings)


def test_a_dumped_section_reads_back_the_same_with_no_idle_key():
    config = DataConfig(train="a.csv", target=2024, test={"rows": [3, 9]}, missing=-999)
    again = DataConfig(**config.model_dump(mode="json"))
    assert (again, again.idle_keys()) == (config, {})
    assert (again.targets, again.missing) == (["2024"], ["-999"])


def test_data_from_python_is_saved_as_a_placeholder_that_is_refused():
    saved = DataConfig(train=numbered([0, 1]), target="y").model_dump(mode="json")
    with pytest.raises(InputError, match="was a DataFrame given from Python"):
        check_sources(DataConfig(**saved))


def test_the_kind_follows_from_the_files(tmp_path):
    for name in ("pictures/cat/1.PNG", "puzzles/all__inputs.npy", "rows/part.csv"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    names = ("pictures", "puzzles", "rows", "a.npz", "a.csv.gz", "mine.py:make")
    kinds = [DataConfig(train=str(tmp_path / name)).inferred_kind() for name in names]
    assert kinds == ["images", "tokens", "table", "arrays", "table", "dataset"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "absent.csv"}, r"data.train: There is no file"),
        ({"train": "builtin:digit"}, "Did you mean 'digits'"),
        ({"train": "mine.py:make"}, r"data.train: there is no file .*mine.py"),
        ({"train": "a.npz", "target": None}, "has no array 'labels'"),
        ({"target": None}, "data.target is missing"),
        ({"target": "yy"}, "data.target: there is no column 'yy'"),
        ({"ignore": ["numbr"]}, "Did you mean 'number'"),
        ({"test": "other.csv"}, "data.test: there is no column 'number'"),
        ({"transform": "mine.py:noise"}, "data.transform: there is no file"),
    ],
)
def test_a_missing_file_or_column_is_found_at_a_glance(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    numbered([0, 1] * 5).to_csv("rows.csv", index=False)
    numbered([0, 1] * 5).rename(columns={"number": "size"}).to_csv("other.csv", index=False)
    np.savez("a.npz", inputs=np.ones((4, 2)))
    with pytest.raises(InputError, match=message):
        check_sources(experiment(**{"train": "rows.csv", "target": "y"} | settings).data)


def test_preparation_imports_neither_torch_nor_ray_nor_sklearn(tmp_path):
    script = f"""
import sys
from orchestrator.config.experiment import Experiment
from orchestrator.data.prepare.cache import check_sources, prepare
from orchestrator.storage import Folder
experiment = Experiment.from_dict(dict(model="mlp", data=dict(train="builtin:wine")))
check_sources(experiment.data)
prepare(experiment, Folder.at({str(tmp_path)!r}), engine="local")
print(sorted(sys.modules.keys() & {{"torch", "ray", "sklearn"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120).strip() == b"[]"
