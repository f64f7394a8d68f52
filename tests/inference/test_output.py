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
    assert forecast.columns.tolist() == ["shop", "prediction"]
    assert forecast.shop.tolist() == [7, 7, 3, 3]
    alone = pd.concat([predictor.predict(part[-5:]) for part in parts.values()])
    assert forecast.prediction.tolist() == pytest.approx(alone.prediction.tolist(), abs=1e-3)
    assert predictor.evaluate(frame)["rows"] == 2 * 34
