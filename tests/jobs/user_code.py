"""Models and callbacks that a user might write, with the misbehaviour that the tests need."""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import ray
import torch
from torch import nn

import orchestrator


class Net(nn.Module):
    def __init__(self, data, width=16, fault=None, tag=None):
        super().__init__()
        self.fault = fault
        self.layers = nn.Sequential(
            nn.Linear(data.input_shape[0], width),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Linear(width, data.output_size),
        )

    def forward(self, inputs):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if self.fault == "raise" or (self.fault == "raise on rank 1" and rank == 1):
            raise ValueError("the model's own complaint")
        if self.fault == "hang on rank 1" and rank == 1:
            time.sleep(1000)
        return self.layers(inputs) * (float("nan") if self.fault == "nan" else 1)


class Sentences(torch.utils.data.Dataset):
    """Padded token ids. The label says whether the first is odd."""

    def __init__(self):
        self.ids, self.lengths = torch.randint(1, 9, (200, 6)), torch.randint(1, 7, (200,))

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        mask = torch.arange(6) < self.lengths[index]
        return {"ids": self.ids[index] * mask, "mask": mask, "labels": self.ids[index, 0] % 2}


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8), nn.Linear(48, 2)

    def forward(self, ids, mask):
        assert (ids.dtype, mask.dtype) == (torch.int64, torch.bool)
        words = self.embedding(ids) * mask[..., None]
        return self.head(nn.functional.dropout(words.flatten(1), 0.1, self.training))


class Scripted(orchestrator.Task):
    """Its validation loss is read from a list, by a count that is saved with the weights."""

    def __init__(self, losses):
        super().__init__()
        self.losses = losses
        self.weight = nn.Parameter(torch.ones(1))
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    def step(self, batch):
        if self.training:
            return orchestrator.Step(self.weight.square().sum())
        return orchestrator.Step(torch.tensor(self.losses[int(self.updates) - 1]))

    def after_update(self, average):
        self.updates += 1

    def predict(self, batch):
        return torch.zeros(len(batch["inputs"]), 3)


class Witness(orchestrator.Callback):
    """Notes each run's process in a file. At step `pause_at` of run `pause_in`, it waits."""

    def __init__(self, folder, pause_at=None, pause_in=0):
        self.folder, self.pause_at, self.pause_in = Path(folder), pause_at, pause_in

    def on_start(self, run):
        with (self.folder / "starts").open("a") as file:
            seen = {"rank": run.rank, "pid": os.getpid(), "step": run.step, "python": sys.prefix}
            seen |= {"node": ray.util.get_node_ip_address(), "package": orchestrator.__file__}
            seen |= {"mood": os.getenv("MOOD"), "gpus": os.getenv("CUDA_VISIBLE_DEVICES")}
            file.write(json.dumps(seen | {"memory": psutil.Process().memory_info().rss}) + "\n")

    def on_update(self, run, loss):
        paused = self.folder / "paused"
        if run.step == self.pause_at and run.rank == 0 and not paused.exists():
            if (self.folder / "starts").read_text().count('"rank": 0') <= self.pause_in:
                return
            paused.touch()
            while not (self.folder / "go").exists():
                time.sleep(0.02)
            time.sleep(1.2)  # for the driver's word to arrive
