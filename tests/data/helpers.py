import json

import numpy as np
import pandas as pd
import pytest
import torch

from orchestrator.config.experiment import Experiment
from orchestrator.data.prepare import overlap
from orchestrator.data.prepare.cache import prepare
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.storage import Folder


def experiment(seed=0, teacher=None, **data):
    train = {"distill": {"teacher": str(teacher)}} if teacher else {}
    return Experiment.from_dict({"model": "mlp", "seed": seed, "data": data, "train": train})


def prepared_in(cache, engine="local", sample=None, **settings):
    return prepare(experiment(**settings), Folder.at(cache), engine=engine, sample=sample)


@pytest.fixture
def overlap_allowed(monkeypatch):
    """For a test that scores the training rows, since it knows what the answer must be there."""
    monkeypatch.setattr(overlap, "check_rows", lambda *arguments: [])
    monkeypatch.setattr(overlap, "refuse_shared_files", lambda *arguments: None)


def joined(batches):
    batches = list(batches)
    return {name: torch.cat([batch[name] for batch in batches]).numpy() for name in batches[0]}


def everything(rows, **options):
    return joined(rows.batches(64, **options))


def numbers_in(rows, **options):
    """The `number` column of a `numbered` table that was prepared without normalisation."""
    return everything(rows, **options)["inputs"][:, 0].astype(int).tolist()


def numbered(labels):
    return pd.DataFrame({"number": np.arange(len(labels)), "y": labels})


def reloaded(prepared):
    """Through JSON, as a saved model has it."""
    return Preprocessor.from_json(json.loads(json.dumps(prepared.preprocessing)))


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])
