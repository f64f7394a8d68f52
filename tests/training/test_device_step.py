"""The GPU's arithmetic on the CPU: every number a tensor, and none of them read."""

import contextlib
import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator import InputError, Step, Task, Updater
from orchestrator.training import scalars
from orchestrator.training.build import build_task
from orchestrator.training.capturable import Attributes, Watch
from orchestrator.training.update import MOST_SKIPS
from tests.models.cases import CASES
from tests.models.test_contract import data, settings
from tests.training.helpers import assert_same, experiment, net, run, saved, table, tokens

CAPTURABLE = [case for case in CASES if case.id != "ssm-sequence-to-sequence"]
MOMENTUM = {"name": "sgd", "lr": 0.02, "momentum": 0.9}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(scalars, "HOST", ())


class NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("optimizer", [MOMENTUM, {"name": "adamw", "lr": 0.01}])
@pytest.mark.parametrize("compile", [False, "cuda_graphs"])
def test_it_trains_as_with_floats(
    optimizer, precision, compile, as_on_a_gpu, monkeypatch, tmp_path
):
    chosen = experiment(net, optimizer, "cosine", precision=precision, ema_decay=0.9, log_every=1)
    _, floats = run(chosen, table(), tmp_path / "floats")
    as_on_a_gpu()
    monkeypatch.setattr(torch, "compile", lambda step, **_: step)
    _, tensors = run(chosen._with({"train.compile": compile}), table(), tmp_path)
    assert_same(saved(tmp_path), saved(tmp_path / "floats"), 1e-4)
    for name in ("train/loss", "train/grad_norm", "train/loss_scale"):
        assert tensors.series(name) == pytest.approx(floats.series(name), rel=1e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_host_reads_no_number_in_an_update(precision, as_on_a_gpu):
    as_on_a_gpu()
    rows = tokens()
    task = build_task(experiment({"name": "ssm", "hidden_size": 8}).model, rows.info)
    optimizer = torch.optim.AdamW(task.parameters(), fused=True)
    updater = Updater(task, optimizer, precision=precision, ema_decay=0.9, loss_scale="dynamic")
    updater._device_step.optimizer_step.for_graphs = True
    batch = next(rows.train.batches(8))
    with NoReading():
        updates = [updater.update(task.step, [batch]) for _ in range(8)]
    assert updates[-1].loss < updates[0].loss


@pytest.mark.parametrize("fault", ["overflow", "no items"])
def test_a_skip_on_the_device_leaves_the_weights_and_the_optimizer(fault, as_on_a_gpu):
    as_on_a_gpu()
    model = nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    precision = {"precision": "fp16", "loss_scale": 8} if fault == "overflow" else {}
    updater = Updater(model, optimizer, ema_decay=0.9, **precision)
    updater._device_step.optimizer_step.for_graphs = True
    updater.update(lambda x: model(x).mean(), [torch.ones(3, 2)])

    def state():
        watched = [*model.parameters(), *optimizer.state[model.weight].values()]
        watched += updater.average.parameters() if precision else []
        return [tensor.tolist() for tensor in watched]

    def loss_of(x):
        loss = model(x).float().mean()
        return loss * 1e30 if precision else Step(loss / 0, count=torch.tensor(0))

    before = state()
    with NoReading():
        update = updater.update(loss_of, [torch.ones(3, 2)])
    assert (state(), bool(update.skipped), updater.divergence()) == (before, bool(precision), None)
    if precision:  # A good update before the next look does not hide it.
        for _ in range(MOST_SKIPS):
            updater.update(loss_of, [torch.ones(3, 2)])
        updater.update(lambda x: model(x).mean(), [torch.ones(3, 2)])
        assert "overflowed" in updater.divergence()


def on_meta(task, batch):
    return task.to("meta"), {name: value.to("meta") for name, value in batch.items()}


def watched(task, batch):
    """What stands in the way of a graph, after two updates."""
    task.step(batch)
    attributes, watches = Attributes(task, torch.optim.SGD(task.parameters())), []
    for watch in (Watch(task), Watch(task)):
        with watch.update(attributes), watch.forward():
            task.step(batch).loss.backward()
        watches.append(watch)
    return watches[1].obstacle or (watches[0].calls != watches[1].calls and "differ")


@pytest.mark.parametrize("case", CAPTURABLE, ids=lambda case: case.id)
def test_a_shipped_step_needs_no_value_and_nothing_on_the_host(case, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # not on meta
    task = build_task(settings(case).model, case.info)
    assert not watched(*on_meta(task, case.batch(4)))


@pytest.mark.parametrize("case", CAPTURABLE[:2] + CAPTURABLE[-2:], ids=lambda case: case.id)
def test_a_shipped_step_compiles_to_one_graph(case):
    task, batch = build_task(settings(case).model, case.info).eval(), case.batch(4)
    compiled = torch.compile(task.step, fullgraph=True, backend="eager")
    assert compiled(batch).loss == task.step(batch).loss
    torch.compiler.reset()


GLOBAL_COUNT = itertools.count()
GAIN = 1.0


class Annealer:
    heat = 1.0


class Habit(Task):
    def __init__(self, habit):
        super().__init__()
        self.weight, self.habit, self.calls = nn.Parameter(torch.ones(1)), habit, 0
        self.annealer = Annealer()

    def step(self, batch):
        return Step((self.weight * self.habit(self)).sum())


def counting(task):
    task.calls += 1
    return 1.0


def annealing(task):
    task.annealer.heat *= 0.9
    return task.annealer.heat


@pytest.mark.parametrize(
    "habit, why",
    [
        (lambda task: 2.0 if task.position.update > 1000 else 1.0, "position"),
        (lambda task: float(random.random() > 1e-9), "random numbers"),
        (lambda task: torch.ones(1).to("meta"), "on the CPU"),
        (counting, "attributes"),
        (annealing, "attributes"),
        (lambda task: float(next(GLOBAL_COUNT)), "differ"),
    ],
)
def test_what_a_graph_would_freeze_is_noticed(habit, why):
    assert why in watched(Habit(habit).to("meta"), {})


def test_a_change_between_updates_is_noticed(monkeypatch):
    task = build_task(experiment().model, table().info)
    optimizer, task.module.annealer = torch.optim.AdamW(task.parameters()), Annealer()
    task.module.register_forward_hook(
        lambda model, _, outputs: outputs * model.annealer.heat * GAIN
    )
    changes = [
        lambda: setattr(task.module[3], "p", 0.3),
        lambda: task.module[0].weight.requires_grad_(False),
        lambda: setattr(task.module.annealer, "heat", 0.5),
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        lambda: task.module[0].register_forward_hook(print),
        lambda: optimizer.param_groups[0].update(weight_decay=0.5),
    ]
    for change in changes:
        attributes = Attributes(task, optimizer)
        optimizer.param_groups[0]["lr"] *= 0.5
        assert not attributes.changed()
        change()
        assert attributes.changed()


def test_runs_that_differ_only_in_numbers_compile_once(as_on_a_gpu, monkeypatch, tmp_path):
    as_on_a_gpu()
    graphs, compile_ = [], torch.compile

    def backend(graph, _, options):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **how: compile_(f, backend=backend, **how))
    case, counts = CASES[0], []
    for number, (lr, width) in enumerate([(0.1, 8), (0.01, 8), (0.02, 8), (0.1, 16)]):
        chosen = settings(case, {"lr": lr}, compile=True)._with({"model.hidden_size": width})
        run(chosen._with({"seed": number}), data(case), tmp_path / str(number))
        counts.append(len(graphs))
    assert counts == [2, 2, 2, 4]  # a full batch, and the last of an epoch


class Unsteady(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, inputs):
        return super().forward(inputs.clone().put_(torch.tensor([0]), torch.ones(1)))


def test_deterministic_names_an_operation_without_such_a_kernel_and_is_undone(tmp_path):
    with pytest.raises(InputError, match=r"train\.deterministic: the model uses put_"):
        run(experiment(Unsteady, deterministic=True), table(), tmp_path)
    assert run(experiment(Unsteady), table(), tmp_path)[0].status == "completed"
