"""Models and callbacks with one peculiarity each. They are here so that workers can import them."""

import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from orchestrator import Artifact, Step, Task
from orchestrator.training.callbacks import Callback
from tests.training.helpers import FEATURES, net


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Scored(Task):
    def __init__(self, data, **arguments):
        super().__init__()
        self.net = net(data, **arguments)

    def predict(self, batch):
        return self.net(batch["inputs"])

    def step(self, batch):
        return self.score(self.predict(batch), batch)


class Scripted(Scored):
    """Its validation losses are given."""

    def __init__(self, data, losses, eligible_from=0):
        super().__init__(data)
        self.losses, self.eligible_from = losses, eligible_from

    def step(self, batch):
        if self.training:
            return super().step(batch)
        return Step(torch.tensor(float(self.losses[self.position.validations])))

    def may_be_best(self):
        return self.position.update >= self.eligible_from


class Faulty(Scored):
    """In some updates, on one rank, its loss is NaN or its gradient infinite."""

    def __init__(self, data, fault, first, last=10**6, on_rank=0):
        super().__init__(data)
        self.fault, self.updates, self.on_rank = fault, range(first, last + 1), on_rank

    def step(self, batch):
        outputs = self.predict(batch)
        if self.training and self.position.update in self.updates and rank() == self.on_rank:
            if self.fault == "loss":
                outputs = outputs * torch.nan
            else:
                outputs.register_hook(lambda grad: grad + torch.inf)
        return self.score(outputs, batch)


class Branching(Scored):
    """One layer serves only some rows, one only some updates, and one nothing."""

    def __init__(self, data):
        super().__init__(data)
        self.rare, self.odd, self.idle = (nn.Linear(FEATURES, data.output_size) for _ in range(3))

    def predict(self, batch):
        inputs = batch["inputs"]
        outputs, chosen = self.net(inputs), inputs[:, :1] > 1.2
        if chosen.any():
            outputs = outputs + self.rare(inputs) * chosen
        return outputs + self.odd(inputs) if self.position.update % 2 else outputs


class Restless(Scored):
    """Draws from every global generator, and carries a state that is no weight."""

    def __init__(self, data):
        super().__init__(data, dropout=0.3, norm=True)
        self.carry = torch.zeros(())

    def step(self, batch):
        inputs = batch["inputs"] + 0.1 * (random.random() + np.random.rand()) + self.carry
        if self.training:
            self.carry = inputs.mean() / 2
        return self.score(self.net(inputs), batch)

    def training_state(self):
        return {"carry": self.carry}

    def load_training_state(self, states):
        self.carry = states[rank() % len(states)]["carry"]


class Watched(Scored):
    """Notes each training call in `calls`, which is emptied when one is built."""

    calls = []  # noqa: RUF012

    def __init__(self, data, couples_rows=False):
        super().__init__(data)
        self.couples_rows = couples_rows
        self.calls.clear()

    def step(self, batch):
        if self.training:
            self.calls.append((self.position, batch["inputs"][:, 0].tolist(), torch.rand(1).item()))
        return super().step(batch)


class Reporting(Scored):
    def step(self, batch):
        outputs, first = self.predict(batch), batch["inputs"][:, 0]
        step = self.score(outputs, batch)
        metrics = {"positive_mean": (first[first > 0].mean(), (first > 0).sum()), "one": 1.0}
        observed = {**step.observed, "f1": (outputs.argmax(1), batch["labels"])}
        return Step(step.loss, {**step.metrics, **metrics}, step.count, observed)

    def whole_set_metrics(self):
        from torchmetrics.classification import MulticlassF1Score

        return {"f1": MulticlassF1Score(self.net[-1].out_features)}

    def artifacts(self, batch):
        note = f"{self.position.validations} {len(batch['inputs'])} {self.training}".encode()
        return [Artifact("each.txt", note), Artifact("latest.txt", note, overwrite=True)]


class Stopper(Callback):
    def __init__(self, at, on_rank=0):
        self.at, self.on_rank, self.updates = at, on_rank, 0

    def on_update(self, run, loss):
        self.updates += 1
        if self.updates == self.at and run.rank == self.on_rank:
            run.stop()

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]
