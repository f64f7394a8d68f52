"""Held-out rows that a model has seen: through a shared file, shared rows, or another model."""

import contextlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import resolved_text
from orchestrator.data.prepare import trained_rows
from orchestrator.data.prepare.cache import prepare
from orchestrator.errors import InputError
from orchestrator.runs.journal import Journal
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder
from orchestrator.training.loop import Trainer
from tests.data.helpers import experiment
from tests.data.prepare.test_leaks import PLAIN, days, few_possible_rows, members, visits


def measured(rows=200, seed=0):
    values = np.random.default_rng(seed).normal(size=(rows, 3))
    return pd.DataFrame(values, columns=list("abc")).assign(y=np.arange(rows) % 2)


@pytest.mark.parametrize(
    ("sources", "said"),
    [
        (
            {"train": "d", "test": "d/test.csv"},
            "data.test: .*test.csv would be read for data.train",
        ),
        ({"train": "d/*.csv", "validation": "d/test.csv"}, "data.validation: .* data.train too"),
        ({"train": "d/train.csv", "test": "d/../d/train.csv"}, "data.test: .* data.train too"),
        ({"train": "d/train.csv", "test": "link.csv"}, "data.test: .* data.train too"),
        (
            {"train": "d/train.csv", "validation": "d/test.csv", "test": "d/test.csv"},
            "data.test: .* data.validation too",
        ),
    ],
)
def test_a_file_in_two_splits_is_refused(make, tmp_path, sources, said):
    (tmp_path / "d").mkdir()
    few_possible_rows(300, 0).to_csv(tmp_path / "d/train.csv", index=False)
    few_possible_rows(100, 1).to_csv(tmp_path / "d/test.csv", index=False)
    (tmp_path / "link.csv").symlink_to("d/train.csv")
    with pytest.raises(InputError, match=said):
        make(target="y", **{split: f"{tmp_path}/{name}" for split, name in sources.items()})


def test_images_in_two_splits_are_refused_also_as_copies(make, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(30, 4, 4), dtype=np.uint8)
    for folder, numbers in {"all": range(30), "copies": range(10)}.items():
        for n in numbers:
            (tmp_path / folder / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[n]).save(tmp_path / folder / "ab"[n % 2] / f"{n}.png")
    with pytest.raises(InputError, match=r"\.png and 11 more would be read for data\.train"):
        make(train=tmp_path / "all", test=f"{tmp_path}/all/*/*1*.png")
    with pytest.raises(InputError, match=r"100% of the rows of data\.test are in data\.train"):
        make(train=tmp_path / "all", test=tmp_path / "copies")


def test_shared_rows_are_refused_across_formats_and_ids_and_a_few_left_out(make, tmp_path):
    train = measured()
    train.assign(id=np.arange(200)).to_csv(tmp_path / "train.csv", index=False)

    def with_shared(count, **more):
        held = pd.concat([train[:count], measured(100 - count, 1)]).assign(id=np.arange(500, 600))
        held[held.columns[::-1]].to_parquet(tmp_path / "test.parquet", index=False)
        files = {"train": tmp_path / "train.csv", "test": tmp_path / "test.parquet"}
        return make(**files, target="y", validation=0, **more)

    with pytest.raises(InputError, match=r"30% of the rows of data\.test are in data\.train"):
        with_shared(30)
    assert with_shared(2).rows == {"train": 198, "test": 100}
    assert with_shared(2).split.leak is None
    assert with_shared(2, split="random").split.leak.startswith("2% of the rows of data.test")
    assert with_shared(0).rows == {"train": 200, "test": 100}


def test_duplicates_that_a_split_by_hand_has_parted_are_not_trained_on(make):
    rows = measured(300).assign(a=np.arange(300))
    train, test = pd.concat([rows[:200], rows[:80]]), rows[170:]
    prepared = make(train=train, test=test, validation=0, **PLAIN)
    [found] = members(prepared)
    assert (set(found["train"]), set(found["test"])) == (set(range(170)), set(range(170, 300)))
    assert prepared.split.leak is None
    assert "23% of the rows of data.test" in prepared.split.line


def test_a_series_file_may_begin_with_a_window_of_history_and_no_more(make):
    frame = days(200, 1)
    assert make(train=frame[:150], test=frame[130:], window=20).split.leak is None
    with pytest.raises(InputError, match=r"of the rows of data\.test are in data\.train"):
        make(train=frame, test=frame[130:], window=20)


def test_a_held_out_file_with_the_training_patients_is_refused_unless_that_is_meant(make):
    frame = visits()
    files = {"train": frame[:240], "test": frame[240:], "target": "y"}
    with pytest.raises(InputError, match=r"100% .* have a 'patient_id' of data\.train"):
        make(**files)
    assert "do not hold for new ones" in make(**files, split="random").split.leak
    dated = frame.assign(date=days().date)
    assert make(train=dated[:240], test=dated[240:], target="y").rows["test"] == 60


def test_a_range_of_rows_is_checked_like_a_file(make):
    last = {"test": {"rows": [240, 300]}, "target": "y"}
    with pytest.raises(InputError, match=r"have a 'patient_id' of data\.train"):
        make(train=visits(), **last)
    assert make(train=visits(shuffled=False), **last).split.leak is None
    with pytest.raises(InputError, match=r"100% of the rows of data\.test are in data\.train"):
        make(train=pd.concat([measured(240), measured(60)]), **last)


def test_the_rows_of_a_teacher_of_format_2_are_found_from_its_run(make, tmp_path):
    measured().to_csv(tmp_path / "rows.csv", index=False)
    data, run = {"train": str(tmp_path / "rows.csv"), "target": "y"}, Folder.at(tmp_path / "old")
    settings = experiment(**data)._with({"train.max_steps": 1})
    prepared = prepare(settings, Folder.at(tmp_path / "cache"), engine="local", format=2)
    Trainer(settings, prepared.open(), run).run()
    run.write("experiment.yaml", resolved_text(settings).encode())
    with contextlib.closing(Journal(run, JobState())) as journal:
        journal.record("data", fingerprint=prepared.fingerprint)
    assert make(**data, teacher=run.local).rows == {"train": 160, "validation": 40}
    with pytest.raises(InputError, match=r"about \d\d% of this job's valid.* data\.split: random"):
        make(**data, teacher=run.local, seed=1)


@pytest.fixture
def trained(make, tmp_path):
    def train(name, **data):
        settings = experiment(**data)._with({"train.max_steps": 1})
        Trainer(settings, make(**data).open(), Folder.at(tmp_path / name)).run()
        return str(tmp_path / name)

    return train


@pytest.mark.parametrize("key", ["distill.teacher", "init_from"])
def test_a_model_that_has_learnt_the_held_out_rows_is_refused(trained, in_files, tmp_path, key):
    def learn_from(model, sample=None, **data):
        settings = {"model": "mlp", "data": {"train": files, "target": "y", **data}}
        given = Experiment.from_dict(settings, [f"train.{key}={model}"])
        return prepare(given, Folder.at(tmp_path / "cache"), engine="local", sample=sample)

    rows = measured(5000)
    files = str(in_files(rows, 6))
    same, other = (
        trained("a", train=rows, target="y"),
        trained("b", train=measured(seed=1), target="y"),
    )
    assert learn_from(same, ignore=["c"]).rows == {"train": 4000, "validation": 1000}
    assert learn_from(same, sample=2000).split.leak is None
    assert learn_from(other, seed=1).rows["validation"] == 1000
    with pytest.raises(InputError, match=rf"train\.{key} .* about [78]\d% .* validation rows"):
        learn_from(same, seed=1)
    with pytest.raises(InputError, match=r"about (9\d|100)% of this job's test rows"):
        learn_from(same, test=0.1)


def fine_tuning(start, **data):
    settings = {"model": "mlp", "data": PLAIN | data, "train": {"init_from": start}}
    return prepare(Experiment.from_dict(settings), Folder.at(start) / "cache", engine="local")


@pytest.mark.parametrize("more", [{"test": 0.2}, {"folds": 2}, {"split": "random"}])
def test_fine_tuning_on_a_table_that_has_grown_holds_out_no_learnt_row(make, trained, more):
    rows = measured(400).assign(a=np.arange(400))
    [before] = members(make(train=rows[:300], **PLAIN))
    prepared = fine_tuning(trained("a", train=rows[:300], **PLAIN), train=rows[10:], **more)
    for fold in members(prepared):
        assert set(fold.pop("train")) >= set(before["train"]) - set(range(10))
        assert all(len(own) > 15 and not set(own) & set(before["train"]) for own in fold.values())
    assert prepared.split.leak is None


def test_nor_the_new_visits_of_a_learnt_patient(make, trained):
    frame = visits(people=100)
    old = frame[(frame.patient_id < "1060") & (frame.x < 400)]
    [before] = members(make(train=old, **PLAIN))
    [after] = members(fine_tuning(trained("a", train=old, **PLAIN), train=frame))
    assert len(after["validation"]) > 20
    assert not set(frame.patient_id[before["train"]]) & set(frame.patient_id[after["validation"]])


def test_learnt_rows_that_cannot_be_kept_for_training_are_refused(trained, monkeypatch):
    rows, said = measured(300), r"init_from was trained on .* Give data\.\w+ a source"
    start = trained("a", train=rows, validation=0, **PLAIN)
    for data in ({"train": rows[:200]}, {"train": measured(seed=1), "test": rows[:50]}):
        with pytest.raises(InputError, match=said):
            fine_tuning(start, **data)
    monkeypatch.setattr(trained_rows, "_MOST_RECORDED", 100)
    monkeypatch.setattr(trained_rows, "_SAMPLED", 100)
    with pytest.raises(InputError, match=said):
        fine_tuning(trained("b", train=rows[:250], **PLAIN), train=rows)


def test_a_teacher_of_other_rows_that_are_equal_by_chance_is_fine(make, trained):
    teacher = trained("a", train=few_possible_rows(3000, 0), target="y")
    student = make(train=few_possible_rows(200, 1), target="y", teacher=teacher)
    assert student.rows == {"train": 160, "validation": 40}
