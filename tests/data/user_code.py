"""What a user might put in my_data.py."""

import random

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset

from tests.data.helpers import numbered


def random_pairs():
    return TensorDataset(torch.randn(50, 3), torch.arange(50) % 5)


def frame():
    return numbered(["no", "yes"] * 25)


class Masked(Dataset):
    def __len__(self):
        return 25

    def __getitem__(self, index):
        ids = np.full(6, index, np.int32)
        return {"ids": ids, "mask": torch.arange(6) < 3, "weight": 0.5, "label": index % 2}


def ragged():
    return [([index] * (index % 7 + 1), index % 2) for index in range(25)]


def pad(items, training):
    ids = pad_sequence([torch.tensor(tokens) for tokens, _ in items], True, -1)
    labels = torch.tensor([label for _, label in items])
    return {"ids": ids, "noise": torch.rand(len(items)) * training, "labels": labels}


def jitter(inputs, training):
    noise = torch.rand(()) + np.random.rand() + random.random()
    return torch.stack([inputs[0], noise * training])


def always_jitter(inputs):
    return inputs + torch.rand(())
