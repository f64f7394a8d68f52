"""`train.compile`: how each update of a run is carried out.

Whether an update is compiled follows from the settings, the checkpoint and the batch, and never
from what this process has run before. So a run that is paused or resumed gets the same bits.
"""

import copy
import enum
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, cast

import torch

from orchestrator.config.experiment import Experiment
from orchestrator.config.train import LOSS_KEYS
from orchestrator.datainfo import DataInfo
from orchestrator.task import Batch, Step, Task
from orchestrator.training import compile_choice, inductor
from orchestrator.training.batch_norm import batch_norms
from orchestrator.training.batches import MicroBatcher, rows_of
from orchestrator.training.build import own_module
from orchestrator.training.compiled_step import (
    CHANGES_ITSELF,
    CompiledDescent,
    CompiledGradient,
    CompiledUpdate,
    CompiledValidation,
)
from orchestrator.training.contract import TrialData, share
from orchestrator.training.cuda_graphs import BatchStep, GraphedStep
from orchestrator.training.ddp import FlatAverage
from orchestrator.training.determinism import has_recurrent_dropout
from orchestrator.training.devices import device_of
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.evaluation import evaluating
from orchestrator.training.graph_passes import NotCompiled
from orchestrator.training.model_code import is_shipped
from orchestrator.training.model_state import ModelState
from orchestrator.training.optimizer_formulas import has_formula, has_state
from orchestrator.training.plan import Plan
from orchestrator.training.randomness import keeping_random_state
from orchestrator.training.scalars import on_host
from orchestrator.training.update import DeviceStep, Stepped

_SHORT_EPOCH = 50
"""In an epoch of at most so many updates, the short last batch is worth a graph of its own."""
_UPDATES_PER_VALIDATION_BATCH = 20
"""With more, validation takes too little of the time to be worth a graph."""


class Method(enum.Enum):
    EAGER = enum.auto()
    TRACED = enum.auto()
    """Our own trace, on a CPU: see `compiled_step`."""
    DYNAMO = enum.auto()
    """`torch.compile` of the task's step, where the device or the settings rule out a trace."""
    CUDA_GRAPHS = enum.auto()


class Compiler:
    """Runs one worker's updates in the way that `train.compile` asks for, or else eagerly."""

    def __init__(
        self,
        task: Task,
        device_step: DeviceStep,
        experiment: Experiment,
        data: TrialData,
        group: ProcessGroup,
        notice: Callable[[str], None],
        in_sweep: bool,
    ) -> None:
        self._task = task
        self._device_step = device_step
        self._group = group
        self._experiment = experiment
        self._train = experiment.train
        self._data = data
        self._notice = notice
        self._device = device_of(task)
        self._plan = Plan.of(self._train, len(data.train))
        self._micro_batches = MicroBatcher(
            self._train.batch_size, self._train.grad_accum_steps, group
        )
        self._full_rows = len(share(self._train.batch_size, group.rank, group.size))
        self._has_batch_norm = bool(batch_norms([task]))
        self.chosen = bool(self._train.compile)
        """This says whether to compile. Under `auto` a resumed run keeps its checkpoint's choice.
        """
        if self._train.compile == "auto":
            self.chosen = self._choose(in_sweep)
        self._gave_up = False
        self._predates_tracing = False
        self._method: Method | None = None
        """The method is settled at the first update, after the checkpoint and `on_start`."""
        self._update: CompiledUpdate | None = None
        self._gradient: CompiledGradient | None = None
        self._validation: CompiledValidation | None = None
        self._compiles_validation = self._validation_pays()
        self._graphed: GraphedStep | None = None
        self.model_step: Callable[[Batch], Step] = task.step
        """This is the task's step, perhaps under `torch.compile`."""
        self._batch_is_worth_compiling = False

    @property
    def uses_dynamo(self) -> bool:
        return self._method is Method.DYNAMO

    def state_dict(self) -> dict[str, bool]:
        """A change that the next update would find is found here, since a resume would miss it."""
        compiled = self._update or self._gradient
        try:
            if compiled:
                compiled.refresh()
        except NotCompiled as reason:
            self._give_up(str(reason))
        return {"chosen": self.chosen, "gave_up": self._gave_up, "dynamo": self._predates_tracing}

    def load_state_dict(self, state: Mapping[str, bool] | None) -> None:
        """A checkpoint of format 1 or 2 has none. Its run was eager, or used `torch.compile`."""
        state = state or {"chosen": False, "gave_up": False, "dynamo": True}
        self._gave_up, self._predates_tracing = state["gave_up"], state["dynamo"]
        if self._train.compile == "auto":
            self.chosen = state["chosen"]

    def run(self, eager: BatchStep, batch: Batch, is_first: bool) -> Stepped:
        """Run one device step. `eager` calls `compiled_gradient` and `model_step`."""
        if self._method is None:
            self._begin()
        if self._graphed:
            return self._graphed(eager, batch)
        if self._method is not Method.TRACED:
            return eager(batch, nullcontext)
        if is_first:
            return self._run_first(eager, batch)
        self._batch_is_worth_compiling = self._is_worth_compiling(batch)
        try:
            if self._update is None and self._gradient is None:
                self._choose_kernels()
                if self._update and self._batch_is_worth_compiling:
                    build_ahead = partial(self._build_later_kernels, self._update, batch)
                    with inductor.before_waiting(build_ahead):
                        return self._update(batch)
            if self._update and self._batch_is_worth_compiling:
                return self._update(batch)
        except NotCompiled as reason:
            self._give_up(str(reason))
        return eager(batch, nullcontext)

    def compiled_gradient(self, micro_batch: Batch) -> Step | None:
        """Return the task's step with its backward pass done, if that much is compiled."""
        if self._gradient is None or not self._batch_is_worth_compiling:
            return None
        try:
            return self._gradient(micro_batch)
        except NotCompiled as reason:
            self._give_up(str(reason))
            return None

    def compiled_validation(self, task: Task, batch: Batch) -> Step | None:
        """Return the step of `task` in eval mode, if that is compiled. A short batch never is."""
        if self._method is not Method.TRACED or not self._compiles_validation:
            return None
        if rows_of(batch) != math.ceil(self._full_rows / self._train.grad_accum_steps):
            return None
        try:
            if self._validation is None:
                self._validation = CompiledValidation(task)
            return self._validation(batch)
        except NotCompiled:
            self._compiles_validation = False
            return None

    def _choose(self, in_sweep: bool) -> bool:
        task = self._task
        if not (self._can_trace() and compile_choice.is_ours_or_stock(task)):
            return False
        if getattr(task, "has_varying_shapes", False):
            return False
        if not compile_choice.repays_compiling(self._experiment, self._data, task, in_sweep):
            return False
        state = ModelState(task)
        if state.obstacle or state.has_users_code or "position" in state.names:
            return False
        return self._has_compiler()

    def _can_trace(self) -> bool:
        """Return whether the device and the settings allow a trace."""
        train = self._train
        if not on_host(self._device) or self._experiment.scaling.strategy == "fsdp":
            return False
        if train.precision == "fp16" or train.gradient_checkpointing or self._task.couples_rows:
            return False
        return _has_fixed_shapes(self._experiment, self._data.info)

    def _has_compiler(self) -> bool:
        if self._device.type != "cpu" or inductor.compiler():
            return True
        self._notice("train.compile: training is eager, as there is no C++ compiler.")
        return False

    def _begin(self) -> None:
        self._method = self._settle_method()
        if self._group.size > 1 and self._train.compile and self._can_trace():
            self._agree_with_workers()
        if self._method is Method.CUDA_GRAPHS:
            self._graphed = GraphedStep(self._task, self._device_step, self._device, self._notice)
        elif self._method is Method.DYNAMO:
            self.model_step = _with_dynamo(
                self._task, self._experiment, self._data.info, not self._predates_tracing
            )
        elif self._method is Method.TRACED and self._train.compile == "auto":
            self._notice(
                "train.compile: the update is compiled, since the planned work repays that. "
                "It takes some seconds, once for each shape of model on this machine."
            )

    def _agree_with_workers(self) -> None:
        """Choose what all workers must do alike. `_method` is no guide: one may change it alone."""
        wanted = self.chosen and not self._predates_tracing
        wants_flat = wanted and FlatAverage.suits(self._task)
        wants_descent = wanted and bool(inductor.compiler())
        votes = self._group.gather((wants_flat, wants_descent))
        flat_votes, descent_votes = zip(*votes, strict=True)
        if all(flat_votes):
            self._device_step.gradients.average_with(FlatAverage(self._task))
        if all(descent_votes):
            self._device_step.compiled_descent = CompiledDescent(self._device_step)

    def _settle_method(self) -> Method:
        if not self.chosen or self._gave_up:
            return Method.EAGER
        if self._train.compile == "cuda_graphs":
            obstacle = self._obstacle_to_cuda_graphs()
            if obstacle is None:
                return Method.CUDA_GRAPHS
        if not self._has_compiler():
            return Method.EAGER
        if self._train.compile == "auto":  # It may have been resumed on another device.
            return Method.TRACED if self._can_trace() else Method.EAGER
        if self._train.compile == "cuda_graphs":
            self._notice(
                "train.compile: the model is compiled, but runs without CUDA graphs, "
                f"as {obstacle}."
            )
        if self._predates_tracing or not self._can_trace() or self._is_made_for_dynamo():
            return Method.DYNAMO
        return Method.TRACED

    def _is_made_for_dynamo(self) -> bool:
        """Our models that no trace can hold keep those parts from `torch.compile` themselves."""
        if not is_shipped(type(self._task).__module__):
            return False
        state = ModelState(self._task)
        return bool(state.obstacle) or "position" in state.names

    def _obstacle_to_cuda_graphs(self) -> str | None:
        if self._device.type != "cuda":
            return "this worker has no CUDA device"
        if self._group.size > 1:
            return "scaling.workers is above 1"
        if self._train.gradient_checkpointing:
            return "train.gradient_checkpointing is set"
        if has_recurrent_dropout(self._task):
            return "a recurrent layer has dropout"
        if not self._device_step.optimizer_step.on_device:
            return "that takes a fused adamw, adam or sgd"
        return None

    def _run_first(self, eager: BatchStep, batch: Batch) -> Stepped:
        """A run's first update is eager. It makes the optimizer's state, and checks the model."""
        before = ModelState(self._task)
        stepped = eager(batch, nullcontext)
        if before.obstacle:
            self._give_up(before.obstacle)
        elif not before.is_untouched() and not before.equals(ModelState(self._task)):
            self._give_up(CHANGES_ITSELF)
        return stepped

    def _choose_kernels(self) -> None:
        task, device_step = self._task, self._device_step
        is_whole = self._group.size == 1 and self._train.grad_accum_steps == 1
        if not (is_whole and has_formula(device_step.optimizer)):
            self._gradient = CompiledGradient(task, device_step.precision)
        elif has_state(device_step.optimizer):  # It has none while no batch has had a label.
            has_own_hook = type(task).after_update is not Task.after_update
            has_users_hook = has_own_hook and not is_shipped(type(task).__module__)
            keep_gradients = has_users_hook or bool(self._train.callbacks)
            self._update = CompiledUpdate(task, device_step, keep_gradients)

    def _build_later_kernels(self, update: CompiledUpdate, batch: Batch) -> None:
        """Build those of the short last batch and of validation, while another worker compiles.

        Whether this happens depends on timing, so it must leave no trace in the run. It runs no
        code of the user's, and an error is left for the time at which the kernel is needed.
        """
        if not compile_choice.is_ours_or_stock(self._task) or ModelState(self._task).has_users_code:
            return
        size, validation = self._train.batch_size, self._data.validation
        last = {name: values[: len(self._data.train) % size] for name, values in batch.items()}
        if self._is_worth_compiling(last):
            with suppress(Exception):
                update.build_ahead(last)
        has_users_rows = self._experiment.data.transform or self._data.info.kind == "dataset"
        if validation and self._compiles_validation and not has_users_rows:
            ema = self._device_step.ema
            with suppress(Exception), keeping_random_state():
                task = copy.deepcopy(cast(Task, ema.model) if ema else self._task)
                with evaluating(task):
                    CompiledValidation(task)(next(validation.batches(size)))

    def _is_worth_compiling(self, batch: Batch) -> bool:
        rows = rows_of(batch)
        parts = self._micro_batches(batch) if self._has_batch_norm else []
        if not rows or any(rows_of(part) == 1 for part, _ in parts):  # See `allowing_one_row`.
            return False
        return rows == self._full_rows or (rows > 1 and self._plan.epoch <= _SHORT_EPOCH)

    def _validation_pays(self) -> bool:
        batches = len(self._data.validation or ()) // self._train.batch_size
        return batches > 1 and batches * _UPDATES_PER_VALIDATION_BATCH >= self._plan.eval_every

    def _give_up(self, reason: str) -> None:
        self._notice(f"train.compile: the model trains eagerly, as {reason}.")
        self._method, self._gave_up = Method.EAGER, True
        self._update = self._gradient = self._validation = None


def _has_fixed_shapes(experiment: Experiment, info: DataInfo) -> bool:
    return info.kind != "text" and not experiment.data.collate


_SHAPING = {"batch_size", "grad_accum_steps", "gradient_checkpointing", "freeze", "distill"}
_SHAPING |= {"label_smoothing", "precision", "deterministic", *LOSS_KEYS}
_dynamo_cache_key: list[Any] = []
"""This describes the step that Dynamo's cache in this process holds."""


def _with_dynamo(
    task: Task, experiment: Experiment, info: DataInfo, eager_masks: bool
) -> Callable[[Batch], Step]:
    """A run that differs from the one before only in numbers, such as rates, reuses its work.

    Each shape is then compiled by itself, so that the kernels do not depend on what ran before.
    With `eager_masks`, dropout draws what it draws eagerly.
    """
    fixed_shapes = _has_fixed_shapes(experiment, info) and info.kind != "dataset"
    settings = experiment.train.model_dump(include=_SHAPING)
    key = [type(own_module(task)), repr(experiment.model), info, settings, eager_masks]
    if not fixed_shapes or key != _dynamo_cache_key:
        torch.compiler.reset()
        _dynamo_cache_key[:] = key
    dynamic = False if fixed_shapes else None
    return torch.compile(task.step, dynamic=dynamic, options={"fallback_random": eager_masks})
