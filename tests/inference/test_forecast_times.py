"""A forecast's rows have the times that continue their series."""

import numpy as np
import pandas as pd
import pytest

import orchestrator
from orchestrator.cli.main import run as command
from tests.inference.helpers import train

HORIZON = 6


def forecaster(folder, frame, **data):
    data = {"train": frame, "target": "load", "window": 3, "horizon": HORIZON, **data}
    return train(folder, data=data, train={"max_steps": 1})[0]


def series(times, name="time"):
    return pd.DataFrame({name: times, "load": np.arange(len(times)) % 7 + 0.5})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    days = pd.date_range("2020-01-01", periods=80)
    return forecaster(tmp_path_factory.mktemp("days"), series(days))


@pytest.mark.parametrize(
    "frequency", ["D", "B", "W", "4W", "MS", "ME", "BME", "QS", "QE", "YS", "h", "15min", "bh"]
)
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_dates_go_on_as_pandas_counts_them(run, frequency, zone):
    times = pd.date_range(end="2024-04-02", periods=80, freq=frequency, tz=zone)[-60 - HORIZON :]
    found = orchestrator.load(run).predict(series(times[:60]))
    assert found.columns.tolist() == ["time", "prediction"]
    assert found.time.tolist() == times[60:].tolist()


@pytest.mark.parametrize(
    ("frequency", "written", "expected"),
    [
        ("D", "%d.%m.%Y", "%Y-%m-%d"),
        ("D", "%m/%d/%Y", "%Y-%m-%d"),
        ("MS", "%d/%m/%Y", "%Y-%m-%d"),
        ("MS", "%m/%d/%Y", "%Y-%m-%d"),
        ("MS", "%Y-%m", "%Y-%m"),
        ("D", "%Y%m%d", "%Y-%m-%d"),
        ("h", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S"),
        ("h", "%Y-%m-%dT%H:%M:%S+02:00", "%Y-%m-%d %H:%M:%S+02:00"),
    ],
)
def test_the_command_writes_dates_in_iso_form(run, tmp_path, frequency, written, expected):
    times = pd.date_range("2021-01-01", periods=40 + HORIZON, freq=frequency)
    series(times[:40].strftime(written))[::-1].to_csv(tmp_path / "new.csv", index=False)
    assert command(["predict", str(run), f"{tmp_path}/new.csv", "-o", f"{tmp_path}/out.csv"]) == 0
    assert pd.read_csv(tmp_path / "out.csv").time.tolist() == times[40:].strftime(expected).tolist()


MONTHS = pd.date_range("2015-01-01", periods=88, freq="MS")
WEEKS = pd.date_range("2019-05-06", periods=88, freq="7D").isocalendar()


@pytest.mark.parametrize(
    "clock",
    [
        {"step": 10 * np.arange(88)},
        {"step": np.arange(88) / 10},
        {"year": MONTHS.year, "month": MONTHS.month},
        {"year": 2000 + np.arange(88) // 4, "quarter": 1 + np.arange(88) % 4},
        {"week": (100 * WEEKS.year + WEEKS.week).to_numpy(int)},
    ],
    ids=["tens", "tenths", "months", "quarters", "weeks"],
)
def test_numbers_go_on(tmp_path, clock):
    frame = pd.DataFrame(clock).assign(load=np.arange(88) % 7 + 0.5)
    run = forecaster(tmp_path, frame[:-HORIZON], time=list(clock))
    found = orchestrator.load(run).predict(frame[:-HORIZON])
    assert found[list(clock)].to_dict("list") == frame[list(clock)][-HORIZON:].to_dict("list")


def test_each_series_goes_on_from_its_own_end(tmp_path):
    days = pd.date_range("2021-01-01", periods=90)
    ends = {"007": 80, "008": 70}
    frame = pd.concat(series(days[:end]).assign(shop=shop) for shop, end in ends.items())
    found = orchestrator.load(forecaster(tmp_path, frame, series_id="shop")).predict(frame)
    assert found.shop.tolist() == ["007"] * HORIZON + ["008"] * HORIZON
    assert found.time.tolist() == [*days[80:86], *days[70:76]]
