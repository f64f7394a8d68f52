"""Only training rows are augmented."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from orchestrator.cli.main import run as command
from orchestrator.data.prepare.cache import prepare
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from tests.data import user_code
from tests.data.helpers import assert_same, everything, experiment, joined, numbered, reloaded

TABLE = {"train": numbered([0, 1] * 50), "target": "y", "normalize": False}
OWN_GENERATOR = np.random.default_rng(0)


class Items:
    def __init__(self, noise, first=0):
        self.noise, self.first = noise, first

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor([self.first + index + self.noise(index)]).float(), index % 2


def mix(items, training):
    inputs, labels = map(torch.stack, zip(*items, strict=True))
    return inputs + torch.rand(()) * training, labels


class Told(nn.Module):
    def forward(self, inputs, training):
        return inputs + torch.rand(()) * training


def assert_only_training_is_changed(prepared):
    def is_whole(batch):
        return bool((batch["inputs"] % 1 == 0).all())

    data = prepared.open()
    assert is_whole(everything(data.validation))
    assert not is_whole(everything(data.train))
    assert is_whole(everything(data.test))
    new = joined(reloaded(prepared).batches(numbered([0, 1, 0]), 8, labelled=False))
    assert new["inputs"].tolist() == [[0], [1], [2]]


@pytest.mark.parametrize(
    "transform",
    [
        user_code.always_jitter,
        lambda inputs: inputs.add_(np.random.rand()),
        lambda inputs: -inputs if random.random() < 0.01 else inputs,
        lambda inputs: inputs + OWN_GENERATOR.random(),
        lambda inputs: torch.nn.functional.dropout(inputs),
    ],
    ids=["torch", "in place", "seldom", "own generator", "dropout"],
)
def test_a_random_transform_that_is_not_told_of_training_is_refused(transform, make):
    with pytest.raises(InputError, match=r"data\.transform is random.* parameter `training`"):
        make(**TABLE, transform=transform)


@pytest.mark.parametrize(
    "transform", [lambda inputs: inputs.mul_(2), lambda inputs: 2 * inputs + 0 * torch.rand(())]
)
def test_a_transform_whose_result_does_not_vary_sees_every_split(transform, make):
    plain, doubled = (make(**TABLE, transform=own).open().validation for own in (None, transform))
    np.testing.assert_array_equal(everything(doubled)["inputs"], 2 * everything(plain)["inputs"])


DROPOUT, TOLD = nn.Sequential(nn.Dropout(0.3)), Told()


@pytest.mark.parametrize(
    "hook", [("transform", "DROPOUT"), ("transform", "TOLD"), ("collate", "mix")], ids=str
)
def test_a_module_and_a_collate_function_augment_only_training_rows(hook, make):
    key, name = hook
    assert_only_training_is_changed(make(**TABLE, test=0.2, **{key: f"{__name__}:{name}"}))


def test_a_module_that_was_put_in_eval_mode_stays_so(make):
    train = make(**TABLE, transform=nn.Dropout(0.3).eval()).open().train
    assert_same(everything(train), everything(make(**TABLE).open().train))


def test_a_random_collate_that_is_not_told_of_training_is_refused(make):
    with pytest.raises(InputError, match=r"data\.collate is random"):
        make(**TABLE, collate=lambda items: mix(items, True))


@pytest.mark.parametrize(
    "split", [{}, {"folds": 2}, {"validation": 0, "test": {"rows": [0, 9]}}], ids=str
)
def test_a_dataset_that_augments_cannot_be_split(split, make):
    with pytest.raises(InputError, match=r"data\.train gives another item each time"):
        make(train=Items(lambda _: random.random()), **split)


def test_a_dataset_may_augment_beside_its_own_validation_or_be_seeded_by_its_index(make):
    prepared = make(train=Items(lambda _: random.random()), validation=Items(lambda _: 0, 100))
    assert everything(prepared.open().validation)["inputs"][:, 0].tolist() == [*range(100, 140)]
    seeded = Items(lambda index: torch.rand((), generator=torch.manual_seed(index)))
    assert make(train=seeded).rows == {"train": 32, "validation": 8}


@pytest.mark.parametrize("sample", [None, 10])
def test_a_dataset_may_leave_a_range_of_its_items_for_validation(sample, make):
    items = Items(lambda index: 0 if index < 9 else random.random())
    assert make(train=items, validation={"rows": [0, 9]}, sample=sample).rows["validation"]


def test_a_job_of_format_2_goes_on_with_its_random_validation_which_repeats(tmp_path):
    settings = experiment(**TABLE, transform=user_code.always_jitter)
    validation = prepare(settings, Folder.at(tmp_path), engine="local", format=2).open().validation
    assert (everything(validation)["inputs"] % 1).all()
    assert_same(everything(validation, seed=1, epoch=2), everything(validation))


def test_the_command_names_the_random_transform(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "e.yaml").write_text(
        "model: mlp\ntracking: false\n"
        f"data: {{train: 'builtin:wine', transform: '{user_code.__file__}:always_jitter'}}"
    )
    assert command(["check", "e.yaml"]) == 2
    assert "data.transform is random" in capsys.readouterr().err
