"""Rows per second in steady training: the trainer beside a hand-written loop, with no Ray.

    python benchmarks/steps.py [--device cuda] [--precision bf16] [--compile false] [MODEL ...]
    torchrun --nproc-per-node 2 benchmarks/steps.py [MODEL ...]

Both train the model of the shipped experiment, with AdamW, clipping and a cosine schedule.
`sequential` and `module` are a user's models, on the MLP's data. The trainer records all that it
does in a job. The hand-written loop indexes tensors that are on the device already, uses the fused
AdamW, and logs nothing. With `--torch-compile` it also runs with its model and loss under
`torch.compile`. Compiling is not timed. Prints one line of JSON last.
"""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator import DataInfo, Experiment, Task
from orchestrator.data.prepare.cache import prepare
from orchestrator.storage import Folder
from orchestrator.task import Position
from orchestrator.training.build import ModuleTask, build_task
from orchestrator.training.contract import Observer, TrialData
from orchestrator.training.loop import Trainer
from orchestrator.training.plan import Plan

MODELS = ("mlp", "sequential", "module", "fastgrnn", "tabm", "ssm", "trm", "dragon")
WARM_UP = 10
clock: Callable[[], float] = time.perf_counter


def sequential(data: DataInfo) -> nn.Module:
    return nn.Sequential(
        nn.Linear(data.input_shape[0], 128), nn.ReLU(), nn.Linear(128, data.output_size)
    )


class Residual(nn.Module):
    def __init__(self, data: DataInfo) -> None:
        super().__init__()
        self.first = nn.Linear(data.input_shape[0], 64)
        self.second = nn.Linear(64, 64)
        self.head = nn.Linear(64, data.output_size)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = F.gelu(self.first(inputs))
        return self.head(hidden + torch.tanh(self.second(hidden)))


USERS_MODELS = {"sequential": sequential, "module": Residual}


class Stopwatch(Observer):
    """Lets a run that is planned to be long go on for `last` updates."""

    def __init__(self, last: int) -> None:
        self.times: dict[int, float] = {}
        self.notices: list[str] = []
        self._step, self._last = 0, last

    def notice(self, text: str) -> None:
        self.notices.append(text)

    def interrupted(self) -> bool:
        self._step += 1
        if self._step in (WARM_UP, self._last):  # Both are logged, so a GPU has caught up.
            self.times[self._step] = clock()
        return self._step >= self._last


class Loss(nn.Module):
    """What DDP wraps. A plain module gets plain cross-entropy, and a task its own loss."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task, self.plain = task, isinstance(task, ModuleTask)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        if self.plain:
            return F.cross_entropy(self.task.module(batch["inputs"]), batch["labels"])
        return self.task.step(batch).loss


def by_trainer(experiment: Experiment, data: TrialData, steps: int) -> tuple[float, list[str]]:
    """Seconds for `steps` updates, and the notices. There is no validation among them."""
    watch = Stopwatch(steps + WARM_UP)
    unvalidated = experiment._with({"train.eval_every": "100%", "train.keep_checkpoints": 0})
    with tempfile.TemporaryDirectory() as scratch:
        Trainer(unvalidated, data, Folder.at(scratch), watch).run()
    seconds = watch.times[steps + WARM_UP] - watch.times[WARM_UP] if watch.times else math.nan
    return seconds, watch.notices


def by_hand(experiment: Experiment, data: TrialData, steps: int, compiled: bool = False) -> float:
    train, total = experiment.train, steps + WARM_UP
    rank, workers = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    device = torch.device(train.device)
    task = build_task(experiment.model, data.info, train).to(device)
    model = nn.parallel.DistributedDataParallel(Loss(task)) if workers > 1 else Loss(task)
    loss_of = torch.compile(model, dynamic=False) if compiled else model
    tensors = {k: v.to(device) for k, v in next(data.train.batches(len(data.train))).items()}
    optimizer = torch.optim.AdamW(model.parameters(), experiment.optimizer.lr, fused=True)
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: (1 + math.cos(math.pi * t / total)) / 2
    )
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(train.precision)
    scaler = torch.amp.GradScaler(device.type) if dtype == torch.float16 else None
    parameters = list(model.parameters())
    own, order, began = train.batch_size // workers, torch.Generator(), 0.0
    placed = not isinstance(task, ModuleTask)
    waiting: list[Tensor] = []
    for step in range(total):
        if step == WARM_UP:
            began = now(device)
        if not waiting:
            shuffled = torch.randperm(len(data.train), generator=order).to(device)
            waiting = list(shuffled.split(train.batch_size))[::-1]
        rows = waiting.pop()[rank::workers]
        if placed:
            task.__dict__["position"] = Position(step, total, 0, step, train.batch_size, rank * own)
        optimizer.zero_grad()
        forward = loss_of if waiting else model  # The short last batch would compile again.
        with torch.autocast(device.type, dtype) if dtype else nullcontext():
            loss = forward({name: values[rows] for name, values in tensors.items()})
        if scaler:
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, 1.0)
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
        rates.step()
    return now(device) - began


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return clock()


def endless(name: str, device: str, precision: str, compile: str = "auto") -> Experiment:
    if name == "module" and compile == "auto":  # which leaves a user's own `forward` alone
        compile = "true"
    settings = [f"train.device={device}", f"train.precision={precision}", "train.epochs=1000000"]
    settings.append(f"train.compile={compile}")
    changes: dict[str, object] = {"schedule": {"name": "cosine", "warmup_steps": 0}}
    if name in USERS_MODELS:
        changes["model"] = {"name": USERS_MODELS[name]}
    return Experiment.from_file("mlp" if name in USERS_MODELS else name, settings)._with(changes)


def hand_steps(experiment: Experiment, data: TrialData, seconds: float) -> int:
    """Updates that take about so long, in the tens that the trainer logs."""
    return 10 * math.ceil(seconds / by_hand(experiment, data, 10))


def measure(name: str, options: argparse.Namespace, cache: Path) -> dict[str, float | bool]:
    """Short rounds in turn, so that a slow moment of the machine falls on all alike."""
    experiment = endless(name, options.device, options.precision, options.compile)
    data = prepare(experiment, Folder.at(cache), engine="local").open()
    agreed = [hand_steps(experiment, data, options.seconds)]
    if dist.is_initialized():
        dist.broadcast_object_list(agreed)
    (steps,) = agreed
    _, notices = by_trainer(experiment, data, steps)  # This round compiles.
    ours, fused, compiled = [], [], []
    for _ in range(options.rounds):
        ours.append(by_trainer(experiment, data, steps)[0])
        fused.append(by_hand(experiment, data, steps))
        if options.torch_compile:
            compiled.append(by_hand(experiment, data, steps, compiled=True))
    torch.compiler.reset()

    def speed_beside(others: list[float]) -> float:
        return statistics.median(other / own for other, own in zip(others, ours, strict=True))

    rows = steps * len(data.train) / Plan.of(experiment.train, len(data.train)).epoch
    found = {
        "rows_per_s": rows / statistics.median(ours),
        "microseconds": 1e6 * statistics.median(ours) / steps,
        "beside_fused": speed_beside(fused),
        "fell_back": any("eager" in notice for notice in notices),
    }
    if compiled:
        found["beside_torch_compile"] = speed_beside(compiled)
    return found


def main() -> None:
    global clock
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--compile", default="auto", help="for the trainer alone")
    parser.add_argument("--torch-compile", action="store_true", help="a third, compiled loop")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.2, help="of one round")
    options = parser.parse_args()
    if options.cpu_time:
        clock = time.thread_time
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        if options.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("cpu:gloo,cuda:nccl" if options.device == "cuda" else "gloo")
    with tempfile.TemporaryDirectory() as cache:
        found = {name: measure(name, options, Path(cache)) for name in options.models}
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"workers": int(os.environ.get("WORLD_SIZE", 1)), **found}))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
