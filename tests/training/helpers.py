"""Small generated data, a recording observer, and a hand-written loop to compare with."""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from orchestrator import DataInfo
from orchestrator.config.experiment import Experiment
from orchestrator.storage import Folder
from orchestrator.training.contract import Observer, TrialData, share
from orchestrator.training.loop import Trainer

FEATURES = 6


class TensorRows:
    def __init__(self, shuffle=False, **tensors):
        self.tensors, self.shuffle = tensors, shuffle

    def __len__(self):
        return len(next(iter(self.tensors.values())))

    def batches(self, batch_size, *, seed=0, epoch=0, start=0, rank=0, workers=1):
        order = torch.arange(len(self))
        if self.shuffle:
            generator = torch.Generator().manual_seed(seed * 1000 + epoch)
            order = torch.randperm(len(self), generator=generator)
        mine = share(batch_size, rank, workers)
        for rows in order.split(batch_size)[start:]:
            yield {
                name: value[rows[mine.start : mine.stop]] for name, value in self.tensors.items()
            }


def table(rows=50, validation=21, classes=3, test=0):
    """A noisy linear problem. With `classes=0` it is a regression on two targets."""
    generator = torch.Generator().manual_seed(1)
    weights = torch.randn(FEATURES, classes or 2, generator=generator)

    def split(size, shuffle=False):
        inputs = torch.randn(size, FEATURES, generator=generator)
        values = inputs @ weights + torch.randn(size, classes or 2, generator=generator)
        labels = values.argmax(1) if classes else values
        return TensorRows(shuffle, inputs=inputs, labels=labels) if size else None

    info = DataInfo(
        kind="table",
        input_shape=(FEATURES,),
        problem="classification" if classes else "regression",
        classes=tuple(range(classes)),
        label_shape=() if classes else (2,),
        target_scale=() if classes else (2.0, 10.0),
    )
    return TrialData(info, split(rows, True), split(validation), split(test), {"note": "café"})


def tokens(rows=30, validation=11, length=5, vocabulary=7):
    """Rows whose numbers of counted labels differ widely. The first has none."""
    generator = torch.Generator().manual_seed(2)

    def split(size, shuffle=False):
        inputs = torch.randint(vocabulary, (size, length), generator=generator)
        ignored = torch.arange(length) >= torch.arange(size)[:, None] % (length + 1)
        labels = (inputs % (vocabulary - 1) + 1).masked_fill(ignored, 0)
        return TensorRows(shuffle, inputs=inputs, labels=labels)

    info = DataInfo(
        kind="tokens",
        input_shape=(length,),
        problem="classification",
        label_shape=(length,),
        classes=tuple(range(vocabulary)),
        vocab_size=vocabulary,
        ignore_label=0,
    )
    return TrialData(info, split(rows, True), split(validation))


def net(data, hidden=8, dropout=0.0, norm=False, outputs=None):
    return nn.Sequential(
        nn.Linear(FEATURES, hidden),
        nn.BatchNorm1d(hidden) if norm else nn.Identity(),
        nn.Tanh(),
        nn.Dropout(dropout),
        nn.Linear(hidden, outputs or data.output_size),
    )


def token_net(data, sparse=False):
    embedding = nn.Embedding(data.vocab_size, 4, sparse=sparse)
    return nn.Sequential(embedding, nn.Linear(4, data.output_size))


def experiment(model=net, optimizer=None, schedule="constant", seed=0, **train):
    """Keywords are settings of `train`. The data section is never read."""
    length = {} if "max_steps" in train else {"epochs": 2}
    return Experiment.from_dict(
        {
            "seed": seed,
            "model": model,
            "data": {"train": "builtin:digits"},
            "train": {**length, "batch_size": 16, **train},
            "optimizer": optimizer or {"name": "adamw", "lr": 0.02},
            "schedule": schedule,
        }
    )


class Recorder(Observer):
    def __init__(self, stop_at=None, interrupt_after=None, pause_at=None):
        self.stop_at, self.interrupt_after, self.pause_at = stop_at, interrupt_after, pause_at
        self.logs, self.validations, self.bests = {}, {}, []
        self.notices, self.checkpoints, self.artifacts = [], [], []

    def started(self, step, total_steps):
        self.start = self.step = step

    def logged(self, step, metrics):
        self.logs.setdefault(step, {}).update(metrics)

    def validated(self, step, metrics, best):
        self.validations[step] = dict(metrics)
        self.bests += [step] * best
        return "stop" if step == self.stop_at else "pause" if step == self.pause_at else "continue"

    def checkpointing(self, step):
        self.checkpoints.append(step)

    def artifact(self, name):
        self.artifacts.append(name)

    def notice(self, text):
        self.notices.append(text)

    def interrupted(self):
        self.step += 1
        return self.step == self.interrupt_after

    def series(self, name):
        return {step: logged[name] for step, logged in self.logs.items() if name in logged}


def run(settings, data, path, observer=None):
    """The outcome, and the observer. Workers of a pool run this too."""
    observer = observer or Recorder()
    return Trainer(settings, data, Folder.at(path), observer).run(), observer


def saved(path, which="last"):
    return load_file(path / which / "model.safetensors")


def checkpoints(path):
    return sorted((path / "checkpoints").iterdir())


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def seeded(factory, data, **arguments):
    torch.manual_seed(0)
    return factory(data.info, **arguments)


def by_hand(model, optimizer, data, *, loss=None, clip=1.0, epochs=2, before=None, after=None):
    """Plain PyTorch on the trainer's batches. Returns each update's loss and gradient norm."""
    loss = loss or (lambda outputs, batch: F.cross_entropy(outputs, batch["labels"]))
    record = []
    for epoch in range(epochs):
        for batch in data.train.batches(16, epoch=epoch):
            if before:
                before(len(record))
            optimizer.zero_grad()
            value = loss(model(batch["inputs"]), batch)
            value.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
            optimizer.step()
            if after:
                after(len(record))
            record.append((value.item(), norm.item()))
    return record


def assert_same(weights, expected, tolerance=1e-5):
    expected = expected.state_dict() if isinstance(expected, nn.Module) else expected
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=tolerance)
