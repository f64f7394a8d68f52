"""One prediction for each row, beside the row's ID."""

import json

import numpy as np
import pandas as pd
import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.cli.main import run as command
from orchestrator.data.io import delimited
from tests.inference.helpers import customers, train

IDS = ["007", "NA", "1.50", "", "12345678901234567890"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    data = {"train": customers(), "target": "churn", "features": ["age"]}
    return train(tmp_path_factory.mktemp("age"), data=data)[0]


def predicted(run, source):
    out = source.parent / "out" / "predictions.csv"
    assert command(["predict", str(run), str(source), "-o", str(out)]) == 0
    return pd.read_csv(out, dtype=str, keep_default_na=False)


@pytest.mark.parametrize(
    ("text", "ages"),
    [
        ("age\n20\n\n70\n30\n", [20, None, 70, 30]),
        ("age\r\n\r\n20\r\n\r\n\r\n70\r\n\r\n", [None, 20, None, None, 70]),
        ('age\n20\n70\n""\n', [20, 70, None]),
        ("age,plan\n20,a\n,\n70,b\n,\n", [20, None, 70, None]),
        ("age,plan\n20,a\n\n70,b\n\n", [20, 70]),
    ],
)
def test_an_empty_row_is_predicted_in_its_place(run, tmp_path, text, ages):
    (tmp_path / "new.csv").write_text(text, newline="")
    expected = orchestrator.load(run).predict(pd.DataFrame({"age": ages}))
    found = predicted(run, tmp_path / "new.csv")
    np.testing.assert_allclose(found.probability_left.astype(float), expected.probability_left)


def test_so_is_one_in_a_workbook(run, tmp_path):
    frame = pd.DataFrame({"age": [20, None, 70]})
    frame.to_excel(tmp_path / "new.xlsx", index=False)
    predictor = orchestrator.load(run)
    assert predictor.predict(tmp_path / "new.xlsx").equals(predictor.predict(frame))


def test_and_an_empty_text(tmp_path):
    frame = pd.DataFrame({"text": ["it is very good", "it is very bad"] * 9, "label": [1, 0] * 9})
    data = {"train": frame, "kind": "text", "target": "label", "max_length": 16}
    run, _ = train(tmp_path, model="ssm", data=data, train={"max_steps": 1})
    (tmp_path / "one.csv").write_text("text\nit is good\n\nit is bad\n")
    assert len(predicted(run, tmp_path / "one.csv")) == 3
    (tmp_path / "two.csv").write_text("review_id,text\n01,it is good\n02,\n")
    assert predicted(run, tmp_path / "two.csv").review_id.tolist() == ["01", "02"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_ids_are_carried_over_as_they_are_written(run, tmp_path, suffix):
    frame, file = customers(5).assign(customer_id=IDS), tmp_path / f"new.{suffix}"
    {
        "csv": lambda: frame.to_csv(file, index=False),
        "jsonl": lambda: frame.to_json(file, orient="records", lines=True),
        "parquet": lambda: frame.to_parquet(file),
    }[suffix]()
    found = predicted(run, file)
    assert found.columns[:2].tolist() == ["customer_id", "prediction"]
    assert found.customer_id.tolist() == IDS


@pytest.mark.parametrize(("name", "carried"), [("customer_no", 1), ("sample", 1), ("remark", 0)])
def test_a_first_column_that_names_the_rows_is_carried_over(run, tmp_path, name, carried):
    (tmp_path / "new.csv").write_text(f"{name},age\n01,20\n02,30\n")
    found = predicted(run, tmp_path / "new.csv")
    assert found.columns.get_loc("prediction") == carried
    assert not carried or found[name].tolist() == ["01", "02"]


def test_so_are_leading_codes_that_training_left_out(tmp_path):
    frame = customers()
    frame.insert(0, "booking", [f"B-{n}" for n in range(len(frame))])
    run, _ = train(tmp_path, data={"train": frame, "target": "churn"})
    assert orchestrator.load(run).predict(frame).booking.tolist() == frame.booking.tolist()


def test_ids_stay_with_their_rows_across_chunks_and_batches(run, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 3000)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 3000)
    frame = customers(1300).assign(id=[f"{n:05}" for n in range(1300)])
    frame.to_csv(tmp_path / "new.csv", index=False)
    found = predicted(run, tmp_path / "new.csv")
    assert found.id.tolist() == frame.id.tolist()
    assert found.prediction.tolist() == orchestrator.load(run).predict(frame).prediction.tolist()


def test_a_frame_keeps_its_index_and_the_type_of_its_ids(run):
    frame = customers(4).assign(id=[9, 3, 5, 1]).set_axis(list("wxyz"))
    predictor = orchestrator.load(run)
    pd.testing.assert_series_equal(predictor.predict(frame).id, frame.id)
    found = predictor.predict(frame.set_index("id"))
    assert (found.index.tolist(), found.columns[0]) == ([9, 3, 5, 1], "prediction")


@pytest.mark.parametrize("data", [{}, {"group": "patient"}])
def test_the_entity_of_a_grouped_table_is_carried_over(tmp_path, data):
    name = data.get("group", "patient_id")
    frame = customers().assign(**{name: [f"{n // 4:03}" for n in range(120)]})
    frame.to_csv(tmp_path / "visits.csv", index=False)
    run, _ = train(tmp_path, data={"train": tmp_path / "visits.csv", "target": "churn", **data})
    assert predicted(run, tmp_path / "visits.csv")[name].tolist() == frame[name].tolist()
    assert len(orchestrator.load(run).predict(frame.drop(columns=name))) == 120


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_file_that_lacks_an_input_is_refused_among_others(run, tmp_path, suffix):
    for name, frame in {"a": customers(3), "b": customers(3).drop(columns="age")}.items():
        lines = "\n".join(map(json.dumps, frame.to_dict("records")))
        text = lines if suffix == "jsonl" else frame.to_csv(index=False)
        (tmp_path / f"{name}.{suffix}").write_text(text)
    with pytest.raises(InputError, match=rf"b\.{suffix} has no column 'age'"):
        orchestrator.load(run).predict(tmp_path)


def test_padding_never_counts_as_data(tmp_path):
    full = np.random.default_rng(0).normal(size=(20, 4, 2))
    padded, lengths = full.copy(), np.full(20, 4)
    padded[2, 3:], lengths[2] = 0, 3
    np.savez(tmp_path / "with.npz", inputs=padded, lengths=lengths, labels=np.arange(20) % 2)
    np.savez(tmp_path / "without.npz", inputs=full, labels=np.arange(20) % 2)
    masking, plain = (
        orchestrator.load(train(tmp_path / name, data={"train": tmp_path / f"{name}.npz"})[0])
        for name in ("with", "without")
    )
    with pytest.raises(InputError, match=r"row \d: it ends in zeros.*`lengths`"):
        masking.predict(padded)
    with pytest.raises(InputError, match="`lengths` marks padding"):
        plain.predict({"inputs": padded, "lengths": lengths})
    for predictor in (masking, plain):
        whole = predictor.predict({"inputs": full, "lengths": np.full(20, 4)})
        assert predictor.predict(full).equals(whole)
