import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from orchestrator.data.prepare import cache as preparing
from orchestrator.data.prepare import passes
from orchestrator.data.prepare.cache import fingerprint
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.errors import InputError, RunError
from orchestrator.storage import Folder
from tests.data.helpers import assert_same, everything, experiment, numbered


@pytest.fixture
def table(in_files):
    return {"train": in_files(numbered([0, 1] * 100), 4), "target": "y"}


def test_the_fingerprint_follows_content_and_settings_but_not_paths(table, tmp_path):
    first = fingerprint(experiment(**table))
    moved = shutil.copytree(table["train"], tmp_path / "déjà vu")
    assert fingerprint(experiment(train=moved, target="y", normalize=True)) == first
    changes = [{"validation": 0.3}, {"normalize": False}, {"seed": 1}, {"test": {"rows": [0, 9]}}]
    others = {fingerprint(experiment(**table | change)) for change in changes}
    file = moved / "part-2.csv"
    file.write_text(file.read_text().replace("101,1", "101,0"))
    assert len({first, fingerprint(experiment(train=moved, target="y")), *others}) == 6


def test_fingerprints_are_those_that_released_runs_have_stored(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,y\n" + "1,x,p\n2,z,q\n" * 10)
    assert (
        fingerprint(experiment(train=tmp_path / "a.csv", target="y")) == "7c663877441e332a43bc3a54"
    )
    assert fingerprint(experiment(train="builtin:wine")) == "e8eb000812bc7f5d8fa2ad3e"


def test_frames_are_known_by_their_values():
    frames = [numbered([0, 1, 0]), numbered([0, 1, 0]), numbered([0, 1, 1])]
    first, twin, other = (fingerprint(experiment(train=frame, target="y")) for frame in frames)
    assert first == twin != other


def test_prepared_data_is_found_again_and_is_small(make, table, monkeypatch):
    first = make(**table)
    monkeypatch.setattr(preparing, "build", None)
    again = pickle.loads(pickle.dumps(make(**table)))
    assert again == first
    assert len(pickle.dumps(first)) < 5000
    assert_same(everything(again.open().train), everything(first.open().train))


def test_a_preparation_that_died_half_way_is_done_again(make, table, monkeypatch, tmp_path):
    real = passes.EncodePass._encode_part

    def dying(self, plan):
        if plan.number == 2:
            raise KeyboardInterrupt
        return real(self, plan)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(passes.EncodePass, "_encode_part", dying)
        make(**table)
    assert list(tmp_path.glob("cache/*/train-*.parquet"))
    assert len(everything(make(**table).open().train)["labels"]) == 160


def test_a_lost_or_cut_shard_is_made_again_and_a_damaged_one_is_named(make, table, tmp_path):
    expected = everything(make(**table).open().train)
    first, second = sorted(tmp_path.glob("cache/*/train-*.parquet"))[:2]
    first.unlink()
    second.write_bytes(second.read_bytes()[:-9])
    assert_same(everything(make(**table).open().train), expected)
    content = bytearray(first.read_bytes())
    content[100] ^= 1
    first.write_bytes(content)
    with pytest.raises(RunError, match=first.name):
        everything(make(**table).open().train)


def test_commands_that_prepare_at_once_agree(make, table, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: everything(make(**table).open().train), range(4)))
    for result in results:
        assert_same(result, results[0])
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_a_cache_behind_a_uri_works_through_its_file_system(table, monkeypatch, tmp_path):
    from pyarrow import fs

    def as_bucket(self, name=""):
        path = tmp_path / self.location.removeprefix("store://") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return fs.LocalFileSystem(), str(path)

    monkeypatch.setattr(Folder, "arrow", as_bucket)
    for _ in range(2):
        prepared = preparing.prepare(experiment(**table), Folder("store://bucket"), engine="local")
        assert len(everything(prepared.open().validation)["labels"]) == 40
        monkeypatch.setattr(preparing, "build", None)


def test_a_sample_reads_a_few_parts_and_skips_classes_that_it_missed(make, in_files):
    frame = numbered(np.repeat(list("abcdefghij"), 300))
    folder = in_files(frame, 10)
    with (folder / "part-8.csv").open("a") as file:
        file.write("1,2,3,ragged\n")
    held = frame.assign(number=frame.number + 3000)
    prepared = make(
        train=folder, validation=held, test={"rows": [2900, 3000]}, target="y", sample=100
    )
    assert prepared.info.classes == ("a", "d", "g", "j")
    assert 50 <= sum(prepared.rows.values()) <= 100
    assert len(everything(prepared.open().train)["labels"]) == prepared.rows["train"]


def test_a_sample_of_a_sorted_file_reads_on_to_a_second_class(make):
    frame = numbered(np.repeat(["no", "yes"], [140_000, 10]))
    assert make(train=frame, target="y", sample=100).info.classes == ("no", "yes")


def test_newer_preprocessing_is_refused(make):
    with pytest.raises(InputError, match="Upgrade"):
        Preprocessor.from_json({**make(train="builtin:wine").preprocessing, "format": 99})
