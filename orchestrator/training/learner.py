"""One worker's model and optimizer, put together as the settings ask."""

import dataclasses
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
from orchestrator.training.device_step import Stepped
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
from orchestrator.training.takeover import take_over
from orchestrator.training.update import Update, Updater


class Learner:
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
        train = self._train = experiment.train
        self._seed, self._group, self._device = experiment.seed, group, device
        self._plan = Plan.of(train, len(data.train))
        self._update_seeds = randomness.derive_seed(self._seed, "updates")
        self._micro_batches = MicroBatcher(train.batch_size, train.grad_accum_steps, group)
        self.validations, self._notice = 0, notice
        self.meter = Meter()
        self._optimizer_settings = list(experiment.optimizer.arguments)

        experiment = pretrained_source.as_at_first(experiment, job, resuming)
        self.task = self._build_task(experiment, data)
        if not resuming:
            intent.refuse_own_loop(own_module(self.task))
            intent.note_ignored_methods(own_module(self.task), notice)
        if train.init_from and not resuming:
            notice(finetune.initialise(own_module(self.task), train.init_from, data.preprocessing))
        intent.start_training(self.task, own_module(self.task), notice)
        finetune.freeze(own_module(self.task), train.freeze)
        self.frozen = FrozenWeights(self.task, group)
        if job and not resuming and (self.task.frozen_base or train.keep_checkpoints != 0):
            self.frozen.store(job)
        self.strategy = strategy_for(experiment, self.task, group, device)
        assert isinstance(self.task.objective, Objective)
        self.task.objective.place(device)  # now, so that no compiled step has to
        self._loss_settings = LossSettings(self.task, train)
        self.frozen.watch(lambda: self.strategy.held(self.task))
        self.parameter_count = sum(p.numel() for p in own_module(self.task).parameters())
        named = own_module(self.task).named_parameters()
        self._frozen = {name: parameter for name, parameter in named if not parameter.requires_grad}
        self.plateau: Plateau | None = None
        self.updater = self._build_updater(experiment, notice)
        if slowness := self.updater.precision.slowness():
            notice(slowness)
        size = train.gradient_checkpointing
        self._checkpointing = ActivationCheckpointing(self.task, size) if size else None
        self._masked = MaskedSteps(self.task)
        if train.deterministic and has_recurrent_dropout(self.task):
            torch.backends.cudnn.enabled = False  # until `deterministic` ends
        self.compiler = Compiler(
            self.task, self.updater._device_step, experiment, data, group, notice, in_sweep
        )
        self._norms = batch_norms([self.task])
        self._ema = cast(Task | None, self.updater.average)
        self._buffers = shared_buffers(self.task) if group.size > 1 else []
        self._place(self.task)
        self._seed_own_stream()

    @property
    def scored(self) -> Task:
        """The task that is validated and saved."""
        return self.task if self._ema is None else self._ema

    def update(self, batch: Batch) -> Update:
        task, is_first = self.task, not self.updater.step
        update = self.updater._update(lambda: self.compiler.run(self._device_step, batch, is_first))
        for step in update.steps:  # Under fp16 a loss may overflow in an update that is skipped.
            self.meter.add(step, update.loss if self.updater.precision.scales else 0.0)
        if type(task).after_update is not Task.after_update:
            self._place(task)
            if self._ema is not None:
                self._place(self._ema)
            with torch.no_grad():
                task.after_update(self._ema)
        return update

    def _device_step(self, batch: Batch, around_forward: Context = nullcontext) -> Stepped:
        parts = self._micro_batches(batch)
        offsets = {id(part): offset for part, offset in parts}

        def loss_of(part: Batch) -> Step:
            self._place(self.task, offsets.get(id(part), 0))
            with around_forward():
                if not self.updater.step and (watched := self._loss_settings.watching(part)):
                    return self.task.step(watched)  # The compiler gets plain batches only.
                step = self.compiler.compiled_gradient(part)
                return step or self._masked(self.compiler.model_step, part)

        lone_row = self._norms and any(rows_of(part) == 1 for part, _ in parts)
        with allowing_one_row(self._norms) if lone_row else nullcontext():
            return self.updater._device_step(loss_of, [part for part, _ in parts])

    def check_settings_took_effect(self, batch: Batch) -> None:
        """After an update on `batch`, refuse settings that the model has passed over."""
        if isinstance(self.task, ModuleTask) and self.task.remark:
            self._notice(self.task.remark)
        self._loss_settings.refuse_unused(batch)
        if self._masked.reads_mask is False:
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
        for name, parameter in self._frozen.items():
            if parameter.grad is not None:
                raise InputError(
                    f"model: {name} was frozen when the optimizer was built, and DDP and "
                    "checkpoints would miss its thawing. Leave it trainable, give it a group of "
                    "its own with train.lr_scales, and have a callback hold that group's rate at 0."
                )

    def validate(self, rows: Rows) -> dict[str, float]:
        task = self.scored
        for name in self._buffers:  # Score rank 0's batch statistics, which are the ones saved.
            dist.broadcast(task.get_buffer(name), src=0)
        self._place(task)
        with randomness.keeping_random_state(self._device), self.updater._evaluating():
            batches = placed_batches(task, rows, self._train, self._group)
            metrics = self.strategy.evaluate(task, batches, self.compiler.compiled_validation)
        self.validations += 1
        return metrics

    def may_be_best(self) -> bool:
        self._place(self.task)
        return self.task.may_be_best()

    def artifacts(self, rows: Rows) -> list[Artifact]:
        task = self.scored
        if type(task).artifacts is Task.artifacts:
            return []
        self._place(task)
        kept = randomness.keeping_random_state(self._device)
        with kept, self.updater._evaluating(), evaluating(task):
            first = next(placed_batches(task, rows, self._train, self._group, together=False))
            return list(task.artifacts(first))

    @property
    def apart(self) -> Mapping[str, str]:
        """The frozen weights that `weights` leaves out."""
        return self.frozen.digests if self.task.frozen_base else {}

    def weights(self) -> bytes | None:
        """Every worker calls this, and rank 0 gets them."""
        with self.updater._evaluating():
            return self.strategy.whole(self.scored, self.apart, to_bytes)

    def shared_state(self) -> dict[str, Any]:
        """What is the same on every worker, or else is a `Shard`. Every worker calls this."""
        self.frozen.drop_changed(lambda: self.strategy.held(self.task))
        left_out = self.frozen.digests
        state = self.updater.state_dict() | self.strategy.state(self.updater.optimizer, left_out)
        if ema := state["ema"]:
            ema["weights"] = {k: v for k, v in ema["weights"].items() if k not in left_out}
        if self.plateau:
            state["plateau"] = dataclasses.asdict(self.plateau.state)
        return {"model": state["model"], **state, **({"frozen": left_out} if left_out else {})}

    def own_state(self) -> dict[str, Any]:
        self._place(self.task)
        return {
            "random": randomness.random_state(self._device),
            "task": {k: v.detach().cpu() for k, v in self.task.training_state().items()},
            "meter": self.meter.totals(),
            "compile": self.compiler.state_dict(),
        }

    def load(self, checkpoint: Checkpoint, membership: Membership | None = None) -> dict[str, Any]:
        """Returns its state. Those that saved it may be more or fewer than the workers now."""
        shared = self.strategy.read(checkpoint)
        if membership and shared["step"] == membership.copied_at:
            optimizer = self.updater.optimizer
            take_over(shared, optimizer, self._optimizer_settings, membership.rate_factor)
        workers, self.frozen.digests = shared["workers"], shared.get("frozen", {})
        left_out = frozen.read(checkpoint.folder, self.frozen.digests)
        self.strategy.load(shared["model"] | left_out)
        self.frozen.watch(lambda: self.strategy.held(self.task))
        if shared["ema"]:
            shared["ema"]["weights"] |= left_out
        self.updater.load_state_dict(shared)
        if self.plateau:
            self.plateau.state = PlateauState(**shared["plateau"])
        self.validations = shared["progress"]["validations"]
        self._place(self.task)
        self.task.load_training_state(
            [{k: v.to(self._device) for k, v in state["task"].items()} for state in workers]
        )
        rank, size = self._group.rank, self._group.size
        self.meter = Meter(merge(state["meter"] for state in workers[rank::size]))
        self.compiler.load_state_dict(workers[rank % len(workers)].get("compile"))
        self._seed_own_stream()
        if rank < len(workers):
            randomness.set_random_state(workers[rank]["random"], self._device)
        return shared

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

    def _build_updater(self, experiment: Experiment, notice: Callable[[str], None]) -> Updater:
        train, plan = self._train, self._plan
        floor, idle = experiment.schedule.min_lr or 0.0, experiment.schedule.idle_keys()
        if floor > experiment.optimizer.lr and "min_lr" not in idle:
            notice(f"Warning: schedule.min_lr, {floor:g}, is above optimizer.lr, which caps it.")
        noam = experiment.schedule.name == "noam"
        width = model_width(experiment.model, self.task) if noam else None
        planned = Schedule(
            experiment.schedule, experiment.optimizer.lr, plan.total, plan.epoch, width
        )
        schedule, plateau = planned.build(), None
        if experiment.schedule.name == "plateau":
            plateau = self.plateau = Plateau(experiment, planned.warmup)
            if train.patience and train.patience <= plateau.patience + 1:
                notice(
                    f"Warning: train.patience, {train.patience}, ends the run before a plateau of "
                    f"{plateau.patience + 1} validations can lower the rate. Raise it, or lower "
                    "schedule.patience."
                )
        trained, graphs = self.strategy.trained, train.compile == "cuda_graphs"
        updater = Updater(
            self.task,
            build_optimizer(
                experiment.optimizer, self.task, train.lr_scales, notice, trained, graphs
            ),
            precision=train.precision,
            loss_scale=train.loss_scale,
            grad_clip=train.grad_clip,
            ema_decay=train.ema_decay,
            schedule=lambda t, _: schedule(t) * (plateau.state.multiple if plateau else 1.0),
            total_steps=plan.total,
            _reducer=self.strategy.reducer,
        )
        updater._optimizer_step.for_graphs = graphs
        return updater

    def _seed_own_stream(self) -> None:
        seed = randomness.derive_seed(self._seed, self._group.rank, self.updater.step)
        randomness.seed_all(seed, self._device)

    def _place(self, task: Task, offset: int = 0) -> None:
        done = self.updater.step
        seed = (self._update_seeds + done * 0x9E3779B1) % 2**31  # An odd stride repeats no seed.
        # Module.__setattr__ is slow, and has nothing to register here.
        task.__dict__["position"] = Position(
            done, self._plan.total, self.validations, seed, self._train.batch_size, offset
        )
