import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import ray

from orchestrator.data.io import engines
from orchestrator.data.io.shards import StoredSplit
from orchestrator.data.prepare.cache import fingerprint
from orchestrator.errors import InputError
from tests.data.helpers import assert_same, everything, experiment, joined, numbered, prepared_in
from tests.data.prepare.test_leaks import days, visits

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("ray_cluster")]


def test_both_engines_give_the_same_rows_while_every_cpu_is_held(make, in_files, tmp_path):
    @ray.remote(num_cpus=2)
    class Slot:
        def ready(self):
            return True

    settings = {"train": in_files(numbered(np.repeat([0, 1], 200)), 3), "target": "y"}
    slot = Slot.remote()
    try:
        ray.get(slot.ready.remote(), timeout=120)
        with ThreadPoolExecutor(1) as pool:
            prepared = pool.submit(prepared_in, tmp_path / "ray", "ray", **settings).result()
    finally:
        ray.kill(slot)
    expected = everything(make(**settings).open().train)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoredSplit, "read", None)
        assert_same(everything(prepared.open().train), expected)

    lost = ray.remote(num_cpus=0)(lambda: 1 / 0).remote()
    assert_same(everything(replace(prepared, held={"train": [lost]}).open().train), expected)


@pytest.mark.parametrize("dated", [False, True])
def test_both_engines_keep_the_same_patients_apart(make, in_files, tmp_path, dated):
    frame = visits(shuffled=False).assign(**{"date": days().date} if dated else {})
    settings = {"train": in_files(frame, 3), "target": "y"}
    on_ray, local = prepared_in(tmp_path / "ray", "ray", **settings), make(**settings)
    assert (on_ray.split, on_ray.preprocessing) == (local.split, local.preprocessing)
    assert_same(everything(on_ray.open().validation), everything(local.open().validation))


def test_results_keep_their_order_when_one_part_is_slow():
    def slow_first(number):
        time.sleep(2 if number == 0 else 0)
        return number

    assert list(engines.run("ray", slow_first, range(8))) == list(range(8))


def test_a_stream_through_ray_data_has_the_same_batches(make, streamed):
    local = make(train=numbered(np.repeat([0, 1], 1000)), target="y", validation=0)
    rows = replace(local, engine="ray").open().train
    next(rows.batches(8))  # A stopped trial leaves its stream unfinished.
    options = {"seed": 1, "epoch": 3, "start": 9, "rank": 1, "workers": 2}
    before = random.getstate(), np.random.get_state()[1].copy()
    assert_same(everything(rows, **options), everything(local.open().train, **options))
    assert random.getstate() == before[0]
    assert np.array_equal(np.random.get_state()[1], before[1])


def test_a_window_in_which_a_worker_has_no_rows_still_arrives(make, streamed):
    local = make(train=numbered(np.repeat([0, 1], 1000)), target="y", validation=0)
    rows, options = replace(local, engine="ray").open().train, {"rank": 1, "workers": 3}
    expected = joined(local.open().train.batches(1500, **options))
    assert_same(joined(rows.batches(1500, **options)), expected)


def test_a_stream_has_the_object_store_to_itself(make, streamed, tmp_path):
    settings = {"train": numbered(np.repeat([0, 1], 1000)), "target": "y", "validation": 0.01}
    prepared = prepared_in(tmp_path / "ray", "ray", **settings)
    assert prepared.splits["train"].piece_rows and prepared.splits["validation"].fits
    assert not prepared.held
    expected = everything(make(**settings).open().validation)
    assert_same(everything(prepared.open().validation), expected)


def test_a_ray_dataset_reads_like_its_frame_and_errors_arrive_plain(make, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(100, 3))
    items = [{"vector": vector, "y": "ab"[n % 2]} for n, vector in enumerate(vectors)]
    dataset = ray.data.from_items(items, override_num_blocks=3)
    frame = numbered(list("ab") * 50).assign(vector=list(vectors))[["vector", "y"]]
    prepared = make(train=dataset, target="y", engine="ray")
    assert prepared.fingerprint == fingerprint(experiment(train=dataset, target="y"))
    expected = everything(make(train=frame, target="y").open().train)
    np.testing.assert_allclose(
        everything(prepared.open().train)["inputs"], expected["inputs"], atol=1e-6
    )

    others = frame.assign(vector=list(vectors + 1), y="c")
    with pytest.raises(InputError, match="row 1: 'c'") as caught:
        make(train=frame, test=others, target="y", engine="ray")
    assert type(caught.value) is InputError
