"""The training loop. It knows nothing of Ray: every rank of a process group runs it alike."""

import math
import time
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

from orchestrator.checkpoint.checkpoints import Checkpoint
from orchestrator.checkpoint.model_folder import ModelWriter
from orchestrator.config.experiment import Experiment
from orchestrator.config.train import PARAMETERS
from orchestrator.errors import InputError, suggest
from orchestrator.runs import layout
from orchestrator.storage import Folder
from orchestrator.task import Batch
from orchestrator.training.batches import on_device, placed
from orchestrator.training.build import own_module
from orchestrator.training.callbacks import Callbacks, Run
from orchestrator.training.class_weights import with_balanced_weights
from orchestrator.training.contract import Membership, Observer, Outcome, Rows, TrialData
from orchestrator.training.determinism import deterministic
from orchestrator.training.devices import MemoryMonitor, choose_device
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.learner import Learner
from orchestrator.training.meter import Meter
from orchestrator.training.plan import Plan, due
from orchestrator.training.records import Progress, Records, finite, save_shards
from orchestrator.training.training_log import TrainingLog
from orchestrator.training.updater import Update

# Asking a GPU whether the loss is finite makes the host wait for it, so that is done this seldom.
_GPU_POLL_EVERY = 10
CHECKPOINT_SPACING = 5.0
"""A job's trials leave this many seconds between checkpoints, as a resume repeats the rest."""
# A full garbage collection takes longer than a small trial, so only a large model is worth one.
_LARGE_MODEL = 1_000_000


class Trainer:
    """Trains one model into `folder`, going on from the checkpoint there if there is one."""

    _learner: Learner
    _callbacks: Callbacks
    _progress: Progress
    _training_log: TrainingLog
    _logged_step: int
    _saved_at: float
    _records: Records
    """Only rank 0 has records."""

    def __init__(
        self,
        experiment: Experiment,
        data: TrialData,
        folder: Folder,
        observer: Observer | None = None,
        job: Folder | None = None,
        spacing: float = 0.0,
    ) -> None:
        """`job` is the folder, this one or one above it, for what a job's trials share.

        With `spacing`, a validation's checkpoint is left out if it comes within so many seconds of
        the last, and is else written in the background.
        """
        self._experiment = experiment
        self._train = experiment.train
        self._data = data
        self._folder = folder
        self._job = job or folder
        user_chose_checkpoints = self._train.save_every or self._train.keep_checkpoints == "all"
        self._spacing = 0.0 if user_chose_checkpoints else spacing
        self._group = ProcessGroup.current()
        self._is_rank_0 = self._group.rank == 0
        self._observer = observer if observer and self._is_rank_0 else Observer()
        self._plan = Plan.of(self._train, len(data.train))
        self._device = choose_device(self._train.device, self._group)
        self._memory = MemoryMonitor(self._device)
        self._validation = data.validation or None
        if self._train.patience and not self._validation:
            raise InputError("train.patience: it counts validations, and data.validation is empty.")
        if experiment.schedule.name == "plateau" and not self._validation:
            raise InputError("schedule: plateau follows validations, and data.validation is empty.")

    def run(self, membership: Membership | None = None) -> Outcome:
        membership = membership or Membership()
        self._experiment = with_balanced_weights(self._experiment, self._data, self._group)
        earlier = self._group.lead(self._open_records)
        if isinstance(earlier, Outcome):
            return earlier
        try:
            with deterministic(self._train.deterministic), closing(self._batches()) as batches:
                self._start(earlier, membership)
                if self._progress.step == membership.pause_at and not self._finished:
                    outcome = self._outcome("interrupted")
                else:
                    outcome = self._train_loop(batches)
                self._end(outcome)
                return outcome
        finally:
            self._release()

    def _train_loop(self, batches: Iterable[Batch]) -> Outcome:
        plan, updater = self._plan, self._learner.updater
        for batch in batches:
            update = self._train_step(batch)
            step = self._progress.step

            if due(step, plan.memory_cleanup_every):
                self._memory.clean_up()
            memory_problem = self._check_memory() if due(step, plan.memory_check_every) else None

            should_validate = due(step, plan.eval_every) or self._finished
            should_save = should_validate or due(step, plan.save_every) or bool(memory_problem)
            should_poll = should_save or self._device.type == "cpu" or due(step, _GPU_POLL_EVERY)

            if should_poll:
                reason = updater.divergence()
                if reason:
                    return self._outcome("diverged", reason)

            if should_validate:
                self._record_training_metrics(update)
                outcome = self._validate(self._training_log.flush())
                if outcome:
                    if outcome.status == "interrupted":
                        self._save_checkpoint()
                    return outcome
            elif due(step, plan.log_every):
                self._record_training_metrics(update)
                if self._training_log.is_full:
                    self._training_log.flush()

            should_stop = self._is_interrupted(should_poll) or bool(memory_problem)
            if should_stop or self._finished:
                self._save_checkpoint()
            elif should_save:
                self._save_periodic_checkpoint()
            if should_stop and not self._finished:
                return self._outcome("interrupted", memory_problem)
        return self._complete()

    def _train_step(self, batch: Batch) -> Update:
        update = self._learner.update(batch)
        step = self._learner.updater.step
        self._progress.step = step
        if step == 1:
            self._group.lead(lambda: self._learner.check_settings_took_effect(batch))
        if self._callbacks.members:
            self._log(step, self._callbacks.call("on_update", step, update.loss))
            self._sync_callbacks()
        return update

    def _batches(self) -> Generator[Batch, None, None]:
        """Yield this worker's rows of each update, which follow from the seed and the step."""
        while not self._finished:
            epoch, start = divmod(self._progress.step, self._plan.epoch)
            rows = placed(self._data.train, self._train, self._device, together=True)
            batches = rows.batches(
                self._train.batch_size,
                seed=self._experiment.seed,
                epoch=epoch,
                start=start,
                rank=self._group.rank,
                workers=self._group.size,
            )
            for batch in on_device(batches, self._device):
                yield batch
                if self._finished:
                    return

    @property
    def _finished(self) -> bool:
        return self._progress.step >= self._plan.total or self._progress.ended_early is not None

    def _is_interrupted(self, should_poll: bool) -> bool:
        """Pass on the observer's interrupt, and return whether all workers have received one."""
        gradients = self._learner.updater.gradients
        if self._observer.interrupted():
            gradients.request_interrupt()
        if should_poll or self._group.size == 1:
            return gradients.interrupt_requested()
        return False

    def _validate(self, train_metrics: dict[str, float]) -> Outcome | None:
        """Validate, and report the result. An outcome means that the run is cut short."""
        train_metrics = train_metrics | {PARAMETERS: self._learner.parameter_count}
        rows = self._validation
        if not rows:
            self._progress.latest = train_metrics
            return None
        started_at = time.perf_counter()
        scores = {f"val/{name}": value for name, value in self._learner.validate(rows).items()}
        if self._callbacks.members:
            scores |= self._callbacks.call("on_validation", self._progress.step, dict(scores))
            self._sync_callbacks()
        metrics = train_metrics | scores

        # Every worker takes over rank 0's progress.
        self._progress, is_best, outcome = self._group.lead(lambda: self._track_best(metrics))
        if not outcome:
            plateau = self._learner.plateau
            if plateau:
                plateau.step(self._progress.step, self._progress.latest[self._train.metric])
            best_weights = self._learner.weights() if is_best else None
            outcome = self._group.lead(lambda: self._report(scores, metrics, best_weights, rows))
        self._training_log.clock += time.perf_counter() - started_at
        return outcome

    def _track_best(self, metrics: dict[str, float]) -> tuple[Progress, bool, Outcome | None]:
        """Count a validation. Return the progress, whether it is the best, and any divergence."""
        progress, name = self._progress, self._train.metric
        if name not in metrics:
            raise InputError(f"train.metric: there is no {name!r}. {suggest(name, metrics)}")
        for key in (name, "val/loss"):
            if not math.isfinite(metrics.get(key, 0.0)):
                return progress, False, self._outcome("diverged", f"{key} is {metrics[key]}.")
        progress.validations += 1
        progress.latest = finite(metrics)
        is_best = False
        if self._learner.may_be_best():
            is_best = progress.update_best(progress.latest, self._train)
        return progress, is_best, None

    def _report(
        self,
        scores: dict[str, float],
        metrics: dict[str, float],
        best_weights: bytes | None,
        rows: Rows,
    ) -> Outcome | None:
        """Record a validation, with its weights if they are the best, and ask the observer."""
        progress = self._progress
        if best_weights:
            self._records.save_best(progress, best_weights)
        self._records.history.add(progress.step, finite(scores))
        self._records.save_artifacts(progress.step, self._learner.artifacts(rows))
        ranked_by = (self._train.metric, PARAMETERS, *self._experiment.sweep.metrics)
        reported = finite(scores | {key: metrics[key] for key in ranked_by if key in metrics})
        verdict = self._observer.validated(progress.step, reported, best_weights is not None)
        if verdict == "continue" or self._finished:
            return None
        return self._outcome("stopped" if verdict == "stop" else "interrupted")

    def _record_training_metrics(self, update: Update) -> None:
        """Add the means since the last entry to the training log."""
        learner, step = self._learner, self._progress.step
        learner.refuse_thawed()
        totals = learner.meter.totals()
        learner.meter = Meter()
        values = {"lr": update.lr, "grad_norm": float(update.grad_norm)}
        if learner.updater.precision.scales:
            values["loss_scale"] = learner.updater.precision.loss_scale
        rows = self._rows_before(step) - self._rows_before(self._logged_step)
        self._logged_step = step
        self._training_log.add(step, rows, values, totals, self._memory.metrics())

    def _rows_before(self, step: int) -> int:
        epochs, batches = divmod(step, self._plan.epoch)
        return epochs * len(self._data.train) + batches * self._train.batch_size

    def _log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._is_rank_0:
            self._records.log(step, metrics)

    def _sync_callbacks(self) -> None:
        """Agree with the other workers on what the callbacks have done to the run."""
        rates = [float(group["lr"]) for group in self._learner.updater.optimizer.param_groups]
        stops, all_rates = zip(*self._group.gather((self._callbacks.want_stop, rates)), strict=True)
        if any(other != rates for other in all_rates):
            raise InputError(
                "train.callbacks: the workers' learning rates differ. Set them on every rank."
            )
        if any(stops):
            self._progress.ended_early = "A callback asked to stop."

    def _check_memory(self) -> str | None:
        """Return a sentence for the user if any worker is over the memory cap."""
        used = max(self._group.gather(self._memory.used()))
        cap = self._train.max_memory_mb
        if cap and used > cap:
            return f"A worker uses {used:.0f} MB, which is over train.max_memory_mb ({cap:g})."
        return None

    def _save_periodic_checkpoint(self) -> None:
        if not self._spacing:
            self._save_checkpoint()
        elif self._group.lead(self._checkpoint_is_due):
            self._save_checkpoint(wait=False)

    def _checkpoint_is_due(self) -> bool:
        self._records.writer.check()
        return time.monotonic() - self._saved_at >= self._spacing

    def _save_checkpoint(self, wait: bool = True) -> None:
        if self._train.keep_checkpoints == 0:
            return
        self._training_log.flush()
        callbacks = [member.state_dict() for member in self._callbacks.members]
        workers = self._group.gather({**self._learner.worker_state(), "callbacks": callbacks})
        progress, learner = self._progress, self._learner
        state = learner.shared_state() | {"progress": vars(progress), "workers": workers}
        checksums: dict[str, str] = {}
        if learner.strategy.sharded:
            checksums = save_shards(self._folder, progress.step, state, self._group)
        self._group.lead(lambda: self._records.save_checkpoint(progress, state, checksums))
        if wait:
            self._group.lead(lambda: self._records.writer.wait())
        self._saved_at = time.monotonic()

    def _open_records(self) -> Outcome | Checkpoint | None:
        models = ModelWriter(
            self._experiment,
            total_steps=self._plan.total,
            seed=self._experiment.seed,
            data=self._data.info.to_json(),
            preprocessing=dict(self._data.preprocessing),
        )
        self._records = Records(self._folder, models, self._train.keep_checkpoints, self._observer)
        return self._records.open()

    def _start(self, checkpoint: Checkpoint | None, membership: Membership) -> None:
        learner = Learner(
            self._experiment,
            self._data,
            self._group,
            self._device,
            resuming=checkpoint is not None,
            notice=self._observer.notice,
            job=self._job,
            in_sweep=str(self._folder).startswith(str(self._job / layout.TRIALS)),
        )
        self._learner = learner
        rank = self._group.rank
        run = Run(own_module(learner.task), learner.updater.optimizer, rank, self._plan.total)
        self._callbacks = Callbacks(self._train.callbacks, run)
        self._progress = Progress()
        if checkpoint:
            self._load_checkpoint(checkpoint, membership)

        step = self._progress.step
        if self._is_rank_0:
            self._records.models.describe_task(
                learner.task.saved_arguments(), learner.omitted_weights, learner.compiler.chosen
            )
        weights = learner.weights() if self._progress.best_step == step else None
        self._group.lead(lambda: self._records.rewind(self._progress, weights))
        self._observer.started(step, self._plan.total)
        self._call_on_start(resuming=checkpoint is not None)
        self._training_log = TrainingLog(self._group, self._log, bool(self._callbacks.members))
        self._logged_step = step
        self._saved_at = time.monotonic()

    def _load_checkpoint(self, checkpoint: Checkpoint, membership: Membership) -> None:
        state = self._learner.load(checkpoint, membership)
        self._progress = Progress(**state["progress"])
        workers = state["workers"]
        callback_states = workers[self._group.rank % len(workers)]["callbacks"]
        for callback, callback_state in zip(self._callbacks.members, callback_states, strict=False):
            callback.load_state_dict(callback_state)

    def _call_on_start(self, resuming: bool) -> None:
        step = self._progress.step
        groups = self._learner.updater.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        self._log(step, self._callbacks.call("on_start", step))
        if resuming:
            # The checkpoint has the rates that `on_start` set at first, and what became of them.
            for group, rate in zip(groups, rates, strict=False):
                group["lr"] = rate

    def _complete(self) -> Outcome:
        progress = self._progress
        last_is_best = progress.best_step is None
        if last_is_best:
            progress.best_step = progress.step
            progress.best = progress.latest
        weights = self._learner.weights()

        def save() -> None:
            self._records.save_last(progress, weights)
            if last_is_best:
                self._records.save_best(progress, weights)

        self._group.lead(save)
        return self._outcome("completed", progress.ended_early)

    def _outcome(self, status: Any, reason: str | None = None) -> Outcome:
        progress = self._progress
        return Outcome(status, progress.step, progress.best_step, progress.best, reason)

    def _end(self, outcome: Outcome) -> None:
        self._training_log.flush()
        self._log(outcome.steps, self._callbacks.call("on_end", outcome.steps, outcome.status))
        self._observer.closing()
        self._group.lead(lambda: self._records.close(outcome))

    def _release(self) -> None:
        """Leave nothing behind for the next run in this process."""
        if self._is_rank_0:
            with suppress(Exception):  # This fails only after another error, which matters more.
                self._records.flush()
        learner = vars(self).pop("_learner", None)
        size = sum(p.numel() for p in learner.task.parameters()) if learner else 0
        used_dynamo = learner is not None and learner.compiler.uses_dynamo
        del learner
        for name in ("_callbacks", "_records", "_training_log"):
            vars(self).pop(name, None)
        if used_dynamo or self._device.type != "cpu" or size > _LARGE_MODEL:
            self._memory.clean_up()
