"""Large inputs go through Ray Data, and give what one process gives."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest

import orchestrator
from orchestrator import InputError, RunError
from orchestrator.checkpoint.model_folder import read_description
from orchestrator.cli.main import run as command
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.inference import size_estimate
from orchestrator.inference.predictor import Predictor
from orchestrator.inference.reading import read_pieces
from orchestrator.storage import Folder
from tests.inference.helpers import customers, train

CODE = """
import os
from pathlib import Path

import torch

from orchestrator import Prediction


class Net(torch.nn.Linear):
    def __init__(self, data):
        super().__init__(data.input_shape[0], data.output_size)
        with Path(__file__).with_name("loads").open("a") as loads:
            print(os.getpid(), file=loads)

    def forward(self, inputs):
        if inputs.max() > 1000:
            raise ZeroDivisionError("too old")
        return Prediction(super().forward(inputs), inputs)


def jitter(inputs, training):
    return inputs + 0.1 * torch.randn(inputs.shape)
"""
NEW = customers(2500, seed=1).assign(id=[f"{n:05}" for n in range(2500)])
NEW.loc[[900, 2400], "plan"] = "gold"
NEW.loc[::7, "churn"] = None


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streaming")
    (folder / "net.py").write_text(CODE)
    data = {"train": customers(), "target": "churn", "transform": f"{folder}/net.py:jitter"}
    return train(folder, model=f"{folder}/net.py:Net", data=data)[0]


@pytest.fixture
def large(monkeypatch, ray_cluster):
    monkeypatch.setattr(size_estimate, "LARGE_BYTES", 1000)


@pytest.fixture
def one_actor(monkeypatch, large):
    """Each takes seconds to import torch."""
    monkeypatch.setattr("orchestrator.inference.streaming.MOST_ACTORS", 1)


def in_files(frame, folder):
    """Of sizes that are no multiple of a batch's."""
    (folder := folder / "new").mkdir()
    for number, start in enumerate(range(0, len(frame), 333)):
        frame[start : start + 333].to_csv(folder / f"part-{number}.csv", index=False)
    return folder


# First, since Ray may report the end of an earlier test's actor as a death, and late.
@pytest.mark.ray
def test_the_command_scores_the_whole_set_and_keeps_stdout_clean(run, one_actor, tmp_path, capfd):
    data = in_files(NEW, tmp_path)
    assert command(["evaluate", str(run), str(data), "--json"]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out) == pytest.approx(Predictor(run).evaluate(data), rel=1e-12)
    assert json.loads(out)["rows"] == NEW.churn.count() and "auc" in json.loads(out)
    assert "Using the Ray cluster" in err and err.count("'gold'") == 1 and "Evaluating" not in err
    assert err.splitlines().count("The positive class is 'stayed'.") == 1
    assert len(err.splitlines()) == 3, "Ray has nothing to say"


@pytest.mark.ray
def test_predictions_and_warnings_are_those_of_one_process(run, large, tmp_path, caplog):
    data, loads = in_files(NEW, tmp_path), run.parent / "loads"
    predictor, done = orchestrator.load(run), []
    expected = predictor.predict(data, embeddings=True)
    assert expected.id.tolist() == NEW.id.tolist()
    [warning] = caplog.messages
    caplog.clear()
    loads.unlink()
    predictor.predict_to(data, tmp_path / "out.parquet", embeddings=True, progress=done.append)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), expected)
    assert [r.message for r in caplog.records if r.name.startswith("orchestrator")] == [warning]
    assert done == [512, 1024, 1536, 2048, 2500]
    processes = loads.read_text().split()
    assert 1 <= len(processes) == len(set(processes)) and str(os.getpid()) not in processes


@pytest.mark.ray
def test_the_first_bad_row_is_named_and_no_output_is_left(run, one_actor, tmp_path):
    frame = NEW.astype({"age": object})
    frame.loc[1400, "age"] = "old"
    data = in_files(frame, tmp_path)
    (data / "part-5.csv").write_text("age,plan,bill,churn\n" + "1,plus,1,left\n" * 300 + "1,2\n")
    with pytest.raises(InputError, match=r"part-4\.csv, row 70: 'old'"):
        orchestrator.load(run).predict_to(data, tmp_path / "out.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


@pytest.mark.ray
def test_an_error_in_the_model_shows_the_users_frames_alone(run, one_actor, tmp_path):
    frame = NEW.copy()
    frame.loc[1401, "age"] = 1e6
    with pytest.raises(RunError, match=r'(?s)net\.py", line \d+, in forward.*too old$') as raised:
        orchestrator.load(run).evaluate(in_files(frame, tmp_path))
    assert "site-packages" not in str(raised.value)


def test_pieces_are_whole_batches_and_end_with_the_readers_error(run, tmp_path):
    data = in_files(NEW[:999], tmp_path)
    (data / "part-3.csv").write_text("age,plan,bill,churn\n" + "1,plus,1,left\n" * 300 + "1,2\n")
    preprocessing = read_description(Folder.at(run / "best"))["preprocessing"]
    source = Preprocessor.from_json(preprocessing).open(data, labelled=False)
    pieces = []
    with pytest.raises(InputError, match=r"part-3\.csv, row 302 has 2 cell"):
        pieces.extend(read_pieces(preprocessing, source.parts, [], 100, labelled=False))
    places = [(piece.first, sum(map(len, piece.chunks))) for piece in pieces]
    assert places == [(0, 300), (300, 300), (600, 300), (900, 99)]


def test_small_files_frames_and_early_mistakes_start_no_ray(run, tmp_path):
    NEW.to_csv(tmp_path / "new.csv", index=False)
    NEW.drop(columns="age").to_csv(tmp_path / "bad.csv", index=False)
    code = """if True:
        import sys, pandas, pytest, orchestrator
        from orchestrator.cli.main import run
        from orchestrator.inference import size_estimate
        assert run(["predict", sys.argv[1], "new.csv", "-o", "out.csv"]) == 0
        assert run(["evaluate", sys.argv[1], "new.csv"]) == 0
        size_estimate.LARGE_BYTES = 1
        predictor, frame = orchestrator.load(sys.argv[1]), pandas.read_csv("new.csv")
        predictor.predict(frame), predictor.predict("new.csv"), predictor.evaluate(frame)
        with pytest.raises(orchestrator.InputError, match="'age'"):
            predictor.evaluate("bad.csv")
        assert "ray" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, run], cwd=tmp_path, check=True, timeout=120)
    assert len(pd.read_csv(tmp_path / "out.csv")) == len(NEW)


def test_an_address_is_used_for_small_data_too(run, tmp_path):
    asked = []

    def connect(address, say):
        asked.append(address)
        raise InputError("Nobody is there.")

    with pytest.raises(InputError, match="Nobody is there"):
        Predictor(run, connect=connect).predict_to(NEW, tmp_path / "o.csv", address="head:1")
    assert asked == ["head:1"]


def test_rows_are_estimated_from_a_glance(run, tmp_path):
    predictor, frame = orchestrator.load(run), customers(40_000)
    for name in ("new.csv", "new.csv.gz"):
        frame.to_csv(tmp_path / name, index=False)
    frame.to_parquet(tmp_path / "new.parquet")
    assert predictor.estimate_rows(tmp_path / "new.parquet") == 40_000
    assert predictor.estimate_rows(tmp_path / "new.csv") == pytest.approx(40_000, rel=0.02)
    assert predictor.estimate_rows(in_files(NEW, tmp_path)) == pytest.approx(2500, rel=0.05)
    assert predictor.estimate_rows(tmp_path / "new.csv.gz") is None


def test_a_terminal_gets_a_bar_on_stderr(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    NEW.to_parquet(tmp_path / "new.parquet")
    output = str(tmp_path / "out.csv")
    assert command(["predict", str(run), str(tmp_path / "new.parquet"), "-o", output]) == 0
    out, err = capsys.readouterr()
    assert out == f"Wrote {output}.\n"
    assert "Predicting" in err and "━" in err and "2,500 rows" in err
