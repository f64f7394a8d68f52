import random

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, TensorDataset

from orchestrator.config.model import ModelConfig
from orchestrator.data.prepare.cache import fingerprint
from orchestrator.errors import InputError
from orchestrator.training.build import build_task
from tests.data import user_code
from tests.data.helpers import assert_same, everything, experiment, joined, numbered, reloaded


def named(function):
    return f"{user_code.__file__}:{function}"


def assert_workers_change_nothing(rows, size):
    whole = list(rows.batches(size, seed=1, epoch=1))
    parts = [rows.batches(size, seed=1, epoch=1, start=1, rank=r, workers=3) for r in range(3)]
    for batch, *own in zip(whole[1:], *parts, strict=True):
        assert_same(joined(own), joined([batch]))
        assert all(part[name].dtype == batch[name].dtype for part in own for name in batch)


def test_a_function_makes_the_same_dataset_everywhere_and_it_is_stratified(make):
    prepared = make(train=named("random_pairs"))
    assert (prepared.info.input_shape, prepared.info.classes) == ((3,), (0, 1, 2, 3, 4))
    first = everything(prepared.open().validation)
    torch.manual_seed(123)
    assert_same(everything(prepared.open().validation), first)
    assert np.bincount(first["labels"]).tolist() == [2] * 5


def test_a_function_may_give_a_frame(make):
    assert make(train=named("frame"), target="y").info.classes == ("no", "yes")
    unlabelled = make(train=named("frame")).info  # which a task of the user's may train on
    for model in ("mlp", "torch.nn:Identity"):
        with pytest.raises(InputError, match=r"data\.target"):
            build_task(ModelConfig(name=model), unlabelled).step({"inputs": torch.zeros(1, 2)})


def test_named_tensors_keep_their_dtypes_also_in_a_batch_without_rows(make):
    prepared = make(train=named("Masked"), validation=0)
    assert prepared.info.input_shape == ()
    assert prepared.info.named_inputs == {"ids": (6,), "mask": (6,), "weight": ()}
    *_, empty = prepared.open().train.batches(8, rank=2, workers=3)
    dtypes = {
        "ids": torch.int32,
        "mask": torch.bool,
        "weight": torch.float32,
        "labels": torch.int64,
    }
    assert {name: values.dtype for name, values in empty.items()} == dtypes
    assert empty["ids"].shape == (0, 6)
    assert_workers_change_nothing(prepared.open().train, 8)
    new = joined(reloaded(prepared).batches(user_code.Masked(), 8, labelled=False))
    assert (new["ids"][:, 0].tolist(), "labels" in new) == (list(range(25)), False)


def test_collate_pads_and_draws_alike_for_any_number_of_workers(make):
    with pytest.raises(InputError, match=r"Give data\.collate"):
        make(train=named("ragged"))
    assert_workers_change_nothing(
        make(train=named("ragged"), collate=named("pad"), validation=0).open().train, 4
    )


def test_a_transform_is_seeded_by_step_and_augments_only_in_training(make):
    prepared = make(
        train=numbered([0, 1] * 20), target="y", transform=named("jitter"), shuffle=False
    )
    data = prepared.open()
    assert prepared.info.input_shape == (2,)
    assert all(note.startswith("The positive class") for note in prepared.notes)
    before = random.getstate(), np.random.get_state()[1].copy(), torch.get_rng_state()
    noise = [
        everything(data.train, seed=s, epoch=e)["inputs"][:, 1] for s, e in [(0, 0), (0, 1), (1, 0)]
    ]
    assert len(np.unique(noise)) == 3 * 32
    assert random.getstate() == before[0]
    assert np.array_equal(np.random.get_state()[1], before[1])
    assert torch.equal(torch.get_rng_state(), before[2])
    assert_workers_change_nothing(data.train, 10)
    assert not everything(data.validation)["inputs"][:, 1].any()
    new = joined(reloaded(prepared).batches(numbered([0, 1]), 8, labelled=False))["inputs"]
    assert (new.shape, new[:, 1].any()) == ((2, 2), False)


@pytest.mark.parametrize(
    ("labels", "problem", "classes"),
    [
        (torch.linspace(0, 1, 20), "regression", ()),
        (torch.arange(20.0)[:, None] % 2, "classification", (0, 1)),
        (torch.arange(40).reshape(20, 2) % 3, "classification", (0, 1, 2)),
        (None, None, ()),
    ],
)
def test_the_problem_follows_from_a_datasets_labels(
    make, labels, problem, classes, overlap_allowed
):
    dataset = TensorDataset(torch.ones(20, 2), *([] if labels is None else [labels]))
    info = make(train=dataset, test=dataset).info
    assert (info.kind, info.problem, info.classes) == ("dataset", problem, classes)


def test_listed_targets_spare_reading_every_item(make):
    class Photos(torch.utils.data.Dataset):
        classes, targets, reads = ("cat", "dog"), [0, 1] * 2000, 0

        def __len__(self):
            return 4000

        def __getitem__(self, index):
            self.reads += 1
            return torch.zeros(2), self.targets[index]

    photos = Photos()
    assert make(train=photos).info.classes == ("cat", "dog")
    assert photos.reads < 400


def test_one_changed_item_changes_the_fingerprint():
    def of(inputs):
        return fingerprint(experiment(train=TensorDataset(inputs, torch.arange(500) % 2)))

    changed = torch.zeros(500, 2)
    changed[333, 1] = 1
    assert of(torch.zeros(500, 2)) == of(torch.zeros(500, 2)) != of(changed)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": lambda: 3}, "returned a int"),
        ({"train": lambda: ChainDataset([])}, "__len__ and __getitem__"),
        ({"train": list}, "has no items"),
        ({"train": lambda: [("text", 0)]}, "'inputs' is a str"),
        ({"train": lambda: [(0.0, 1.0, 2)]}, "has 3 parts"),
        ({"train": lambda: [(0.0, -1), (1.0, 1)] * 5}, "count from 0"),
        ({"train": user_code.ragged, "collate": lambda items: torch.ones(99)}, "first axis"),
        ({"train": user_code.random_pairs, "transform": lambda inputs: None}, "returned None"),
        ({"train": user_code.random_pairs, "target": "y", "ignore": "x"}, "data.ignore would"),
    ],
)
def test_mistakes_in_user_code_are_explained(make, settings, message):
    with pytest.raises(InputError, match=message):
        make(**settings)
