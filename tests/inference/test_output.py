import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import orchestrator
from orchestrator.cli.main import run as main
from orchestrator.inference.output import write_tables
from orchestrator.storage import Folder
from tests.inference.helpers import customers, train


def cells(path):
    return list(csv.reader(path.open(newline="")))


def test_a_label_that_looks_like_a_formula_stays_text_unless_raw(tmp_path):
    frame = customers().replace({"left": "=SUM(1)", "stayed": "-1"})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    run, _ = train(tmp_path, data={"train": frame, "target": "churn"})
    for flags, expected in [([], "'=SUM(1)"), (["--raw"], "=SUM(1)")]:
        out = tmp_path / "out.csv"
        assert main(["predict", str(run), str(tmp_path / "rows.csv"), "-o", str(out), *flags]) == 0
        assert {row[0] for row in cells(out)[1:]} == {expected, "-1"}


def test_names_are_escaped_too_and_numbers_and_parquet_are_not(tmp_path):
    harmful, harmless = ["@x", "+a", "-2+3", "\t=1", "=1\n=2"], ["+1", "-1.5e3", "-", "a=b", "-5%"]
    table = pa.table({"=name": harmful + harmless})
    for name in ("out.csv", "out.parquet"):
        write_tables(iter([table]), Folder.at(tmp_path / name))
    written = [cell for [cell] in cells(tmp_path / "out.csv")]
    assert written == ["'=name", *(f"'{cell}" for cell in harmful), *harmless]
    assert pd.read_parquet(tmp_path / "out.parquet")["=name"].tolist() == harmful + harmless


def test_each_series_is_forecast_as_it_would_be_alone(tmp_path):
    days = pd.date_range("2021-01-01", periods=40)
    parts = {
        n: pd.DataFrame({"shop": n, "day": days, "sales": n * np.arange(40.0)}) for n in (7, 3)
    }
    frame = pd.concat(parts.values()).sort_values("day", kind="stable")
    data = {"train": frame, "series_id": "shop", "window": 5, "horizon": 2}
    predictor = orchestrator.load(train(tmp_path, data=data)[0])
    forecast = predictor.predict(frame)
    assert forecast.columns.tolist() == ["shop", "day", "prediction"]
    assert forecast.shop.tolist() == [7, 7, 3, 3]
    alone = pd.concat([predictor.predict(part[-5:]) for part in parts.values()])
    assert forecast.prediction.tolist() == pytest.approx(alone.prediction.tolist(), abs=1e-3)
    assert predictor.evaluate(frame)["rows"] == 2 * 34


@pytest.fixture(scope="module")
def churn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("churn")
    customers(5).assign(id=range(5)).to_csv(folder / "new.csv", index=False)
    run, _ = train(folder, data={"train": customers(), "target": "churn"})
    return ["predict", str(run), str(folder / "new.csv"), "-o"]


def save(frame, path):
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False, sep="\t" if path.suffix == ".tsv" else ",")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.parquet"])
def test_only_earlier_predictions_are_replaced(churn, tmp_path, capsys, name):
    out = tmp_path / name
    earlier = pd.DataFrame({"prediction": ["a"], "probability_a": [1.0]})
    for frame in (
        customers(),
        customers().rename(columns={"churn": "prediction"}),
        earlier.assign(checked="by me"),
        pd.DataFrame({"id": [1], "churn": ["left"]}),
    ):
        save(frame, out)
        before = out.read_bytes()
        assert main([*churn, str(out)]) == 2
        assert "is not a file of predictions" in capsys.readouterr().err
        assert out.read_bytes() == before
    out.write_bytes(b"\xff\x00 no table")
    assert main([*churn, str(out)]) == 2
    assert list(tmp_path.iterdir()) == [out]

    for prepare in (lambda: save(earlier, out), lambda: None, lambda: out.write_text("")):
        prepare()
        assert main([*churn, str(out)]) == 0
        assert b"probability_left" in out.read_bytes()


def test_nor_is_a_users_file_in_a_bucket(churn, bucket):
    save(customers(), bucket / "train.csv")
    assert main([*churn, "s3://bucket/train.csv"]) == 2
    assert (bucket / "train.csv").read_text() == customers().to_csv(index=False)
    assert [main([*churn, "s3://bucket/out.csv"]) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("data", [{"window": 4}, {"target": ["age", "bill"]}])
def test_true_values_are_not_taken_for_predictions_of_the_same_columns(tmp_path, name, data):
    frame = customers()[["age", "bill"]] if "window" in data else customers()
    predictor = orchestrator.load(train(tmp_path, data={"train": frame, **data})[0])
    out = tmp_path / name
    for _ in range(2):
        predictor.predict_to(frame, out)
    save(frame[["age", "bill"]], out)
    with pytest.raises(orchestrator.InputError, match="is not a file of predictions"):
        predictor.predict_to(frame, out)


def test_compare_replaces_only_a_comparison(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(customers(), tmp_path / "rows.csv")
    (tmp_path / "e.yaml").write_text(
        "model: mlp\ndata: {train: rows.csv, target: churn}\ntrain: {epochs: 1}\ntracking: false\n"
    )
    assert main(["train", "e.yaml", "--in-process", "--out", "a"]) == 0
    (tmp_path / "mine.html").write_text("<title>Mine</title>")
    codes = [main(["compare", "a", "a", "-o", page]) for page in ("mine.html", "c.html", "c.html")]
    assert codes == [2, 0, 0]
    assert (tmp_path / "mine.html").read_text() == "<title>Mine</title>"
