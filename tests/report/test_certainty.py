"""What the report says about the sampling error of a score."""

import json
from pathlib import Path

import pytest

from orchestrator.cli.main import run


@pytest.mark.parametrize(
    ("data", "has_interval"), [({"ignore": ["ward"]}, True), ({"group": "ward"}, False)]
)
def test_grouped_rows_get_no_interval_by_rows(tmp_path, monkeypatch, data, has_interval):
    monkeypatch.chdir(tmp_path)
    rows = [f"{row // 4},{row * 0.37 % 1:.3f},{'ab'[row % 2]}" for row in range(80)]
    Path("d.csv").write_text("\n".join(["ward,x,y", *rows]))
    data = {"train": "d.csv", "target": "y", **data}
    settings = {"model": "mlp", "data": data, "train": {"epochs": 1}, "tracking": False}
    Path("e.yaml").write_text(json.dumps(settings))
    assert run(["train", "e.yaml", "--in-process", "--out", "run"]) == 0
    assert ("95% interval" in Path("run/report.html").read_text()) == has_interval
