import numpy as np
import pandas as pd
import pytest

from orchestrator.data.io import delimited
from orchestrator.data.prepare import cached_parts
from tests.data.helpers import prepared_in


@pytest.fixture
def table(tmp_path, monkeypatch):
    """It is several chunks longer than the sample that the check for leaks reads first."""
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 2**14)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 2**12)
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=6000), "y": random.integers(0, 2, 6000)})
    frame["colour"] = random.choice(["red", "green", None], 6000)
    frame.loc[::7, "x"] = np.nan
    frame.to_csv(tmp_path / "table.csv", index=False)
    return {"train": str(tmp_path / "table.csv"), "target": "y", "folds": 2}


@pytest.fixture
def whole_reads(monkeypatch):
    """Gets an entry whenever a CSV file has been read to its end."""
    reads, real = [], delimited._blocks

    def counting(file, *arguments):
        yield from real(file, *arguments)
        reads.append(file)

    monkeypatch.setattr(delimited, "_blocks", counting)
    return reads


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*.*")}


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_CACHED_BYTES"])
def test_a_csv_is_parsed_once_unless_it_is_large_and_gives_the_same_shards(
    table, whole_reads, tmp_path, monkeypatch, limit
):
    prepared_in(tmp_path / "once", **table)
    assert len(whole_reads) == 1

    monkeypatch.setattr(cached_parts, limit, 50_000)
    prepared_in(tmp_path / "again", **table)
    assert len(whole_reads) >= 1 + 2 * 3  # At least three passes for each fold.
    assert files_in(tmp_path / "once") == files_in(tmp_path / "again") != {}
