"""Cross-validation: one trial as a run of the loop for each fold, one after the other."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.checkpoint.model_folder import (
    DESCRIPTION,
    FOLDS,
    FORMAT,
    fold_name,
    read_description,
    whole_description,
)
from orchestrator.config.experiment import Experiment
from orchestrator.errors import RunError, StorageError
from orchestrator.storage import Folder
from orchestrator.training.contract import Observer, Outcome, TrialData, Verdict
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.loop import Trainer
from orchestrator.training.plan import Plan
from orchestrator.training.records import History

Metrics = Mapping[str, float]


def cross_validate(
    experiment: Experiment,
    data: TrialData,
    folder: Folder,
    observer: Observer,
    job: Folder | None = None,
    spacing: float = 0.0,
) -> Outcome:
    """Steps count on from fold to fold. Only a trial that completes them all gets a `best/`."""
    group = ProcessGroup.current()
    folds = [data, *data.other_folds]
    totals = [Plan.of(experiment.train, len(fold.train)).total for fold in folds]
    folders = [folder / "folds" / fold_name(index) for index in range(len(folds))]
    done: list[Outcome] = []
    for index, (fold, fold_folder) in enumerate(zip(folds, folders, strict=True)):
        watcher = _FoldObserver(
            observer, fold_folder, done, totals[index:], experiment.train.metric
        )
        trainer = partial(Trainer, experiment, fold, fold_folder, watcher, job or folder, spacing)
        if group.lead(watcher.has_lost_its_model):
            trainer().run()  # A run that is resumed writes its best/ anew, from its checkpoint.
        outcome = group.lead(watcher.earlier_outcome)
        if outcome is None:
            outcome = trainer().run()
        if outcome.status != "completed":
            return watcher.cut_short(outcome)
        group.lead(partial(watcher.log_other_metrics, outcome))
        done = [*done, outcome]  # The observer keeps the list of the folds before its own.
        verdict = group.lead(watcher.last_verdict)
        if verdict != "continue" and len(done) < len(folds):
            return replace(_mean(done), status="stopped" if verdict == "stop" else "interrupted")
    group.lead(lambda: _collect_models(folders, folder / "best", _mean(done)))
    return _mean(done)


def mean_metrics(folds: Sequence[Metrics]) -> dict[str, float]:
    """Average the metrics that all folds have. Their rows add up."""
    means = {}
    for name in folds[0]:
        if all(name in fold for fold in folds):
            values = [fold[name] for fold in folds]
            means[name] = sum(values) if name == "val/rows" else statistics.mean(values)
    return means


def _mean(done: Sequence[Outcome]) -> Outcome:
    steps = sum(outcome.steps for outcome in done)
    return Outcome("completed", steps, steps, mean_metrics([outcome.metrics for outcome in done]))


def _collect_models(folders: Sequence[Folder], best: Folder, outcome: Outcome) -> None:
    described = {"folds": len(folders), "step": outcome.best_step, "metrics": outcome.metrics}
    try:
        for folder in folders:
            _require_whole_model(folder)
        for folder in folders:
            (folder / "best").copy_to(best / folder.name)
        best.write_json(FOLDS, {"format": FORMAT, **described})
    except OSError as error:
        raise StorageError.of(error, f"Cannot write {best}") from error


def _require_whole_model(folder: Folder) -> None:
    if not whole_description(folder / "best"):
        raise RunError(
            f"The model in {folder / 'best'} is damaged. Restore it from a copy, or delete "
            f"{folder} to train that fold again. Then resume."
        )


@dataclass
class _FoldObserver(Observer):
    """A scheduler gets the first fold's validations, and then the mean of the finished folds.

    So trials compare fairly even where their folds differ in length.
    """

    outer: Observer
    folder: Folder
    done: Sequence[Outcome]
    totals: Sequence[int]
    """These are the planned updates of this fold, and of the later ones."""
    metric: str
    _verdict: Verdict = "continue"
    _best: Metrics | None = None
    """These are the metrics of the best validation since the fold was started or resumed."""

    @property
    def _steps_before(self) -> int:
        return sum(outcome.steps for outcome in self.done)

    def has_lost_its_model(self) -> bool:
        outcome = self._stored_outcome()
        if not outcome or outcome.status != "completed":
            return False
        return not whole_description(self.folder / "best")

    def earlier_outcome(self) -> Outcome | None:
        outcome = self._stored_outcome()
        if outcome and outcome.status == "completed":
            _require_whole_model(self.folder)
            self.validated(outcome.steps, outcome.metrics, False)  # for the verdict that it got
        return outcome

    def _stored_outcome(self) -> Outcome | None:
        history = History(self.folder)
        history.read(self.outer.notice)
        return history.outcome

    def _best_metrics(self) -> Metrics | None:
        """Return the best validation's metrics, or None if the task has allowed no best one."""
        kept = self.folder / "best"
        if self._best or not kept.exists(DESCRIPTION):
            return self._best
        return dict(read_description(kept)["metrics"])

    def last_verdict(self) -> Verdict:
        """The loop ends a fold as completed, whatever is said of its last validation."""
        return self._verdict

    def log_other_metrics(self, outcome: Outcome) -> None:
        """Log the rest of a finished fold's best validation, under the fold's name."""
        others = {name: value for name, value in outcome.metrics.items() if name != self.metric}
        self.logged(outcome.steps, {f"{self.folder.name}/{n}": v for n, v in others.items()})

    def cut_short(self, outcome: Outcome) -> Outcome:
        so_far = _mean(self.done) if self.done else outcome
        steps = self._steps_before + outcome.steps
        return Outcome(outcome.status, steps, so_far.best_step, so_far.metrics, outcome.reason)

    def started(self, step: int, total_steps: int | None) -> None:
        self.outer.started(self._steps_before + step, self._steps_before + sum(self.totals))

    def logged(self, step: int, metrics: Metrics) -> None:
        self.outer.logged(self._steps_before + step, metrics)

    def validated(self, step: int, metrics: Metrics, best: bool) -> Verdict:
        self.logged(step, {f"{self.folder.name}/{self.metric}": metrics[self.metric]})
        finished = [outcome.metrics for outcome in self.done]
        if best:
            self._best = metrics
        is_last = step == self.totals[0]
        if is_last:
            finished.append(self._best_metrics() or metrics)
        if finished:
            means = mean_metrics(finished)
            metrics = {name: means[name] for name in metrics if name in means}
            best = is_last
        self._verdict = self.outer.validated(self._steps_before + step, metrics, best)
        return self._verdict

    def checkpointing(self, step: int) -> None:
        self.outer.checkpointing(self._steps_before + step)

    def closing(self) -> None:
        self.outer.closing()

    def artifact(self, name: str) -> None:
        self.outer.artifact(f"folds/{self.folder.name}/{name}")

    def notice(self, text: str) -> None:
        self.outer.notice(text)

    def interrupted(self) -> bool:
        return self.outer.interrupted()
