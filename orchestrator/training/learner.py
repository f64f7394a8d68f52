"""One worker's model and optimizer, put together as the settings ask."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from orchestrator.checkpoint import frozen
from orchestrator.checkpoint.checkpoints import Checkpoint
from orchestrator.checkpoint.weights import to_bytes
from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.task import Artifact, Batch, Position, Step, Task
from orchestrator.training import finetune, intent, pretrained_source, randomness
from orchestrator.training.activation_checkpointing import ActivationCheckpointing
from orchestrator.training.batch_norm import allowing_one_row, batch_norms
from orchestrator.training.batches import MicroBatcher, rows_of
from orchestrator.training.build import build_task, model_width, own_module
from orchestrator.training.choose_strategy import strategy_for
from orchestrator.training.compiling import Compiler
from orchestrator.training.contract import Membership, Rows, TrialData
from orchestrator.training.cuda_graphs import Context
from orchestrator.training.ddp import shared_buffers
from orchestrator.training.determinism import has_recurrent_dropout
from orchestrator.training.distributed import SINGLE_PROCESS, ProcessGroup
from orchestrator.training.evaluation import evaluating, placed_batches
from orchestrator.training.frozen_weights import FrozenWeights
from orchestrator.training.label_mask import ADVICE, MaskedSteps
from orchestrator.training.loss_settings import LossSettings
from orchestrator.training.meter import Meter, merge
from orchestrator.training.module_task import ModuleTask
from orchestrator.training.objective import Objective
from orchestrator.training.optimizers import build_optimizer
from orchestrator.training.plan import Plan
from orchestrator.training.schedules import Plateau, PlateauState, Schedule
from orchestrator.training.update import Stepped
from orchestrator.training.updater import TrainerUpdater, Update

_SEED_STRIDE = 0x9E3779B1
"""The seeds of consecutive updates are this far apart. An odd stride repeats no seed."""


class Learner:
    """Updates, validates, saves and loads the model. The loop decides when."""

    def __init__(
        self,
        experiment: Experiment,
        data: TrialData,
        group: ProcessGroup,
        device: torch.device,
        *,
        resuming: bool,
        notice: Callable[[str], None],
        job: Folder | None = None,
        in_sweep: bool = False,
    ) -> None:
        """`job` is where the frozen weights are stored. Without it nothing leaves them out."""
        train = experiment.train
        self._train = train
        self._seed = experiment.seed
        self._group = group
        self._device = device
        self._notice = notice
        self._plan = Plan.of(train, len(data.train))
        self._first_update_seed = randomness.derive_seed(self._seed, "updates")
        self._micro_batches = MicroBatcher(train.batch_size, train.grad_accum_steps, group)
        self._optimizer_settings = list(experiment.optimizer.arguments)
        self.validations = 0
        self.meter = Meter()

        experiment = pretrained_source.as_at_first(experiment, job, resuming)
        self.task = self._build_task(experiment, data)
        self._prepare_for_training(data, resuming)
        self.frozen = FrozenWeights(self.task, group)
        if job and not resuming and (self.task.frozen_base or train.keep_checkpoints != 0):
            self.frozen.store(job)

        self.strategy = strategy_for(experiment, self.task, group, device)
        assert isinstance(self.task.objective, Objective)
        self.task.objective.move_to(device)  # Otherwise a compiled step would have to.
        self._loss_settings = LossSettings(self.task, train)
        self.frozen.watch(self._local_weights)
        parameters = dict(own_module(self.task).named_parameters())
        self.parameter_count = sum(p.numel() for p in parameters.values())
        self._frozen_parameters = {name: p for name, p in parameters.items() if not p.requires_grad}

        self.plateau: Plateau | None = None
        self.updater = self._build_updater(experiment)
        self._ema = cast(Task | None, self.updater.average)

        self._checkpointing: ActivationCheckpointing | None = None
        if train.gradient_checkpointing:
            self._checkpointing = ActivationCheckpointing(self.task, train.gradient_checkpointing)
        self._masked_steps = MaskedSteps(self.task)
        if train.deterministic and has_recurrent_dropout(self.task):
            torch.backends.cudnn.enabled = False  # `deterministic` restores this when it ends.
        self.compiler = Compiler(
            self.task, self.updater.device_step, experiment, data, group, notice, in_sweep
        )
        self._batch_norms = batch_norms([self.task])
        self._shared_buffers = shared_buffers(self.task) if group.size > 1 else []
        self._set_position(self.task)
        self._seed_this_worker()

    @property
    def scored(self) -> Task:
        """The task that is validated and saved."""
        return self.task if self._ema is None else self._ema

    def update(self, batch: Batch) -> Update:
        task = self.task
        is_first = self.updater.step == 0
        update = self.updater.update_with(
            lambda: self.compiler.run(self._eager_step, batch, is_first)
        )
        # Under fp16 a loss may overflow in an update that is skipped.
        if_finite = update.loss if self.updater.precision.scales else 0.0
        for step in update.steps:
            self.meter.add(step, if_finite)
        if type(task).after_update is not Task.after_update:
            self._set_position(task)
            if self._ema is not None:
                self._set_position(self._ema)
            with torch.no_grad():
                task.after_update(self._ema)
        return update

    def _eager_step(self, batch: Batch, around_forward: Context = nullcontext) -> Stepped:
        parts = self._micro_batches(batch)
        offsets = {id(part): offset for part, offset in parts}

        def loss_of(part: Batch) -> Step:
            self._set_position(self.task, offsets.get(id(part), 0))
            with around_forward():
                return self._forward(part)

        has_lone_row = bool(self._batch_norms) and any(rows_of(part) == 1 for part, _ in parts)
        with allowing_one_row(self._batch_norms) if has_lone_row else nullcontext():
            return self.updater.device_step(loss_of, [part for part, _ in parts])

    def _forward(self, micro_batch: Batch) -> Step:
        if self.updater.step == 0:
            watched = self._loss_settings.watching(micro_batch)
            if watched:
                return self.task.step(watched)  # The compiler gets plain batches only.
        step = self.compiler.compiled_gradient(micro_batch)
        if step is not None:
            return step
        return self._masked_steps(self.compiler.model_step, micro_batch)

    def check_settings_took_effect(self, batch: Batch) -> None:
        """After an update on `batch`, refuse settings that the model has passed over."""
        if isinstance(self.task, ModuleTask) and self.task.remark:
            self._notice(self.task.remark)
        self._loss_settings.refuse_unused(batch)
        if self._masked_steps.reads_mask is False:
            self._notice(
                "The model has a loss of its own, so windows in which a target is missing are "
                f"left out of training and of its scores. {ADVICE}"
            )
        if self._checkpointing and not self._checkpointing.called:
            raise InputError(
                "train.gradient_checkpointing: the model ran no stack of layers to cut up. It "
                "needs an nn.ModuleList, or an nn.Sequential that it calls whole. "
                "A Task names its stacks in checkpoint_layers()."
            )

    def refuse_thawed(self) -> None:
        for name, parameter in self._frozen_parameters.items():
            if parameter.grad is not None:
                raise InputError(
                    f"model: {name} was frozen when the optimizer was built, and DDP and "
                    "checkpoints would miss its thawing. Leave it trainable, give it a group of "
                    "its own with train.lr_scales, and have a callback hold that group's rate at 0."
                )

    def validate(self, rows: Rows) -> dict[str, float]:
        task = self.scored
        # Score rank 0's batch statistics, which are the ones saved.
        for name in self._shared_buffers:
            dist.broadcast(task.get_buffer(name), src=0)
        self._set_position(task)
        with randomness.keeping_random_state(self._device), self.updater.evaluation_weights():
            batches = placed_batches(task, rows, self._train, self._group)
            metrics = self.strategy.evaluate(task, batches, self.compiler.compiled_validation)
        self.validations += 1
        return metrics

    def may_be_best(self) -> bool:
        self._set_position(self.task)
        return self.task.may_be_best()

    def artifacts(self, rows: Rows) -> list[Artifact]:
        task = self.scored
        if type(task).artifacts is Task.artifacts:
            return []
        self._set_position(task)
        with (
            randomness.keeping_random_state(self._device),
            self.updater.evaluation_weights(),
            evaluating(task),
        ):
            first = next(placed_batches(task, rows, self._train, self._group, together=False))
            return list(task.artifacts(first))

    @property
    def omitted_weights(self) -> Mapping[str, str]:
        """The digests of the frozen weights that `weights` leaves out, by name."""
        return self.frozen.digests if self.task.frozen_base else {}

    def weights(self) -> bytes | None:
        """Return the scored weights on rank 0, and None elsewhere. Every worker calls this."""
        with self.updater.evaluation_weights():
            return self.strategy.with_full_weights(self.scored, self.omitted_weights, to_bytes)

    def shared_state(self) -> dict[str, Any]:
        """Return the state that is the same on every worker, or is a `Shard`. All workers call
        this.
        """
        self.frozen.drop_changed(self._local_weights)
        left_out = self.frozen.digests
        state = self.updater.state_dict() | self.strategy.state(self.updater.optimizer, left_out)
        ema = state["ema"]
        if ema:
            ema["weights"] = {k: v for k, v in ema["weights"].items() if k not in left_out}
        if self.plateau:
            state["plateau"] = dataclasses.asdict(self.plateau.state)
        if left_out:
            state["frozen"] = left_out
        return {"model": state["model"], **state}  # The weights come first in the manifest.

    def worker_state(self) -> dict[str, Any]:
        self._set_position(self.task)
        return {
            "random": randomness.random_state(self._device),
            "task": {k: v.detach().cpu() for k, v in self.task.training_state().items()},
            "meter": self.meter.totals(),
            "compile": self.compiler.state_dict(),
        }

    def load(self, checkpoint: Checkpoint, membership: Membership | None = None) -> dict[str, Any]:
        """Load a checkpoint and return its state. Another number of workers may have saved it."""
        shared = self.strategy.read(checkpoint)
        if membership and shared["step"] == membership.copied_at:
            self._apply_own_settings(shared, membership.rate_factor)
        self.frozen.digests = shared.get("frozen", {})
        left_out = frozen.read(checkpoint.folder, self.frozen.digests)
        self.strategy.load(shared["model"] | left_out)
        self.frozen.watch(self._local_weights)
        if shared["ema"]:
            shared["ema"]["weights"] |= left_out
        self.updater.load_state_dict(shared)
        if self.plateau:
            self.plateau.state = PlateauState(**shared["plateau"])
        self.validations = shared["progress"]["validations"]
        self._load_worker_states(shared["workers"])
        return shared

    def _load_worker_states(self, workers: list[dict[str, Any]]) -> None:
        self._set_position(self.task)
        self.task.load_training_state(
            [{k: v.to(self._device) for k, v in state["task"].items()} for state in workers]
        )
        rank, size = self._group.rank, self._group.size
        self.meter = Meter(merge(state["meter"] for state in workers[rank::size]))
        self.compiler.load_state_dict(workers[rank % len(workers)].get("compile"))
        self._seed_this_worker()
        if rank < len(workers):
            randomness.set_random_state(workers[rank]["random"], self._device)

    def _apply_own_settings(self, state: dict[str, Any], rate_factor: float | None) -> None:
        """Put this trial's settings into the state of a checkpoint that PBT has copied to it.

        The rates are multiplied, so that what a callback has done to them stays.
        """
        rates = state["rates"]
        stored_groups = state["optimizer"]["param_groups"]
        groups = self.updater.optimizer.param_groups
        for index, (stored, group) in enumerate(zip(stored_groups, groups, strict=True)):
            for key in self._optimizer_settings:
                if key in group and key != "lr":
                    stored[key] = group[key]
            base = float(group["lr"])
            if rate_factor is not None:
                scaled = rates["bases"][index] * rate_factor
                if not math.isclose(scaled, base):
                    base = scaled
                stored["lr"] = stored["lr"] * rate_factor
            rates["bases"][index] = base
        factor = rate_factor or 1.0
        rates["ceilings"] = {key: rate * factor for key, rate in rates["ceilings"].items()}
        state["progress"] |= {"best_step": None, "best": {}, "stale": 0}

    def _build_task(self, experiment: Experiment, data: TrialData) -> Task:
        task = build_task(experiment.model, data.info, self._train, self._seed)
        if task.couples_rows and self._train.grad_accum_steps > 1:
            raise InputError(
                "train.grad_accum_steps: this model's loss compares the rows of a batch with each "
                "other, so it cannot be cut into micro-batches. Use 1, or more workers."
            )
        if any(map(nn.parameter.is_lazy, task.parameters())):
            randomness.seed_all(self._seed)
            with evaluating(task):
                task.predict(next(placed_batches(task, data.train, self._train, SINGLE_PROCESS)))
        return task

    def _prepare_for_training(self, data: TrialData, resuming: bool) -> None:
        """Check the model, load `train.init_from`, set train mode and apply `train.freeze`."""
        module = own_module(self.task)
        if not resuming:
            intent.refuse_own_loop(module)
            intent.note_ignored_methods(module, self._notice)
            if self._train.init_from:
                self._notice(finetune.initialise(module, self._train.init_from, data.preprocessing))
        intent.start_training(self.task, module, self._notice)
        finetune.freeze(module, self._train.freeze)

    def _build_updater(self, experiment: Experiment) -> TrainerUpdater:
        train = self._train
        schedule = self._build_schedule(experiment)
        optimizer = build_optimizer(
            experiment.optimizer,
            self.task,
            train.lr_scales,
            self._notice,
            trained=self.strategy.trained,
            for_graphs=train.compile == "cuda_graphs",
        )
        updater = TrainerUpdater(
            self.task, optimizer, train, schedule, self._plan.total, self.strategy.reducer
        )
        warning = updater.precision.slowness()
        if warning:
            self._notice(warning)
        return updater

    def _build_schedule(self, experiment: Experiment) -> Callable[[int, int], float]:
        """Return the multiple of the rate for each update, and set `plateau` if there is one."""
        config, lr = experiment.schedule, experiment.optimizer.lr
        min_lr = config.min_lr or 0.0
        if min_lr > lr and "min_lr" not in config.idle_keys():
            self._notice(
                f"Warning: schedule.min_lr, {min_lr:g}, is above optimizer.lr, which caps it."
            )
        width = model_width(experiment.model, self.task) if config.name == "noam" else None
        schedule = Schedule(config, lr, self._plan.total, self._plan.epoch, width)
        multiple = schedule.build()
        if config.name != "plateau":
            return lambda update, _: multiple(update)

        plateau = Plateau(experiment, schedule.warmup)
        self.plateau = plateau
        patience = self._train.patience
        if patience and patience <= plateau.patience + 1:
            self._notice(
                f"Warning: train.patience, {patience}, ends the run before a plateau of "
                f"{plateau.patience + 1} validations can lower the rate. Raise it, or lower "
                "schedule.patience."
            )
        return lambda update, _: multiple(update) * plateau.state.multiple

    def _local_weights(self) -> dict[str, torch.Tensor]:
        return self.strategy.local_weights(self.task)

    def _seed_this_worker(self) -> None:
        seed = randomness.derive_seed(self._seed, self._group.rank, self.updater.step)
        randomness.seed_all(seed, self._device)

    def _set_position(self, task: Task, offset: int = 0) -> None:
        done = self.updater.step
        seed = (self._first_update_seed + done * _SEED_STRIDE) % 2**31
        # Module.__setattr__ is slow, and has nothing to register here.
        task.__dict__["position"] = Position(
            done, self._plan.total, self.validations, seed, self._train.batch_size, offset
        )
