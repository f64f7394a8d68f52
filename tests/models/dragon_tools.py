"""What the tests of Vision Dragon share."""

import torch
from torch.nn import functional as F

from orchestrator import Step
from orchestrator.models.dragon import VisionDragon
from orchestrator.task import Position
from tests.models.cases_dragon import TINY, images


def dragon(info=None, **arguments):
    torch.manual_seed(0)
    model = VisionDragon(info or images(), **{**TINY, **arguments})
    model.objective = lambda outputs, batch: Step(F.cross_entropy(outputs, batch["labels"]))
    return model


def value(metric):
    return float(metric[0] if isinstance(metric, tuple) else metric)


def part(batch, start, stop):
    return {name: rows[start:stop] for name, rows in batch.items()}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weights.grad.clone() for name, weights in model.named_parameters()}


def fit(model, data, updates, batch_size, lr=1e-2):
    """A plain loop over random batches, with a falling rate. Leaves the model in eval mode."""
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    random = torch.Generator().manual_seed(0)
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = lr * min((update + 1) / 10, 1 - update / updates)
        chosen = torch.randint(len(data["inputs"]), (batch_size,), generator=random)
        model.position = Position(update=update, seed=update, batch_size=batch_size)
        optimizer.zero_grad()
        model.step({name: rows[chosen] for name, rows in data.items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
    return model.eval()
