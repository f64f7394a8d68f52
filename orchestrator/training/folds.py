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
from orchestrator.training.history import History
from orchestrator.training.loop import Trainer
from orchestrator.training.plan import Plan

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
    folds, group = [data, *data.other_folds], ProcessGroup.current()
    totals = [Plan.of(experiment.train, len(fold.train)).total for fold in folds]
    places = [folder / "folds" / fold_name(index) for index in range(len(folds))]
    done: list[Outcome] = []
    for index, (fold, place) in enumerate(zip(folds, places, strict=True)):
        heard = _Fold(observer, place, done, totals[index:], experiment.train.metric)
        if group.lead(heard.has_lost_its_model):
            # A run that is taken up again writes its best/ anew, from its checkpoint.
            Trainer(experiment, fold, place, heard, job or folder, spacing).run()
        earlier = group.lead(heard.earlier_outcome)
        outcome = earlier or Trainer(experiment, fold, place, heard, job or folder, spacing).run()
        if outcome.status != "completed":
            return heard.cut_short(outcome)
        group.lead(partial(heard.log_other_metrics, outcome))
        done = [*done, outcome]
        if (verdict := group.lead(heard.last_verdict)) != "continue" and places[len(done) :]:
            return replace(_mean(done), status="stopped" if verdict == "stop" else "interrupted")
    group.lead(lambda: _gather(places, folder / "best", _mean(done)))
    return _mean(done)


def mean_metrics(folds: Sequence[Metrics]) -> dict[str, float]:
    """Of the metrics that all have. Rows add up."""
    shared = [name for name in folds[0] if all(name in fold for fold in folds)]
    each = {name: [fold[name] for fold in folds] for name in shared}
    return {n: sum(v) if n == "val/rows" else statistics.mean(v) for n, v in each.items()}


def _mean(done: Sequence[Outcome]) -> Outcome:
    steps = sum(outcome.steps for outcome in done)
    return Outcome("completed", steps, steps, mean_metrics([outcome.metrics for outcome in done]))


def _gather(places: Sequence[Folder], best: Folder, outcome: Outcome) -> None:
    described = {"folds": len(places), "step": outcome.best_step, "metrics": outcome.metrics}
    try:
        for place in places:
            _require_whole_model(place)
        for place in places:
            (place / "best").copy_to(best / place.name)
        best.write_json(FOLDS, {"format": FORMAT, **described})
    except OSError as error:
        raise StorageError.of(error, f"Cannot write {best}") from error


def _require_whole_model(place: Folder) -> None:
    if not whole_description(place / "best"):
        raise RunError(
            f"The model in {place / 'best'} is damaged. Restore it from a copy, or delete {place} "
            "to train that fold again. Then resume."
        )


@dataclass
class _Fold(Observer):
    """A scheduler hears the first fold's validations, and then the mean of the finished folds.

    So trials compare fairly even where their folds differ in length.
    """

    outer: Observer
    place: Folder
    done: Sequence[Outcome]
    totals: Sequence[int]
    """The planned updates of this fold, and of the later ones."""
    metric: str
    _verdict: Verdict = "continue"
    _best: Metrics | None = None
    """Of the best validation since the fold was started or resumed."""

    @property
    def _before(self) -> int:
        return sum(outcome.steps for outcome in self.done)

    def has_lost_its_model(self) -> bool:
        outcome = self._stored_outcome()
        if not outcome or outcome.status != "completed":
            return False
        return not whole_description(self.place / "best")

    def earlier_outcome(self) -> Outcome | None:
        if (outcome := self._stored_outcome()) and outcome.status == "completed":
            _require_whole_model(self.place)
            self.validated(outcome.steps, outcome.metrics, False)  # for the verdict that it got
        return outcome

    def _stored_outcome(self) -> Outcome | None:
        history = History(self.place)
        history.read(self.outer.notice)
        return history.outcome

    def _best_metrics(self) -> Metrics | None:
        """None if the task has allowed no best validation."""
        kept = self.place / "best"
        if self._best or not kept.exists(DESCRIPTION):
            return self._best
        return dict(read_description(kept)["metrics"])

    def last_verdict(self) -> Verdict:
        """The loop ends a fold as completed, whatever is said of its last validation."""
        return self._verdict

    def log_other_metrics(self, outcome: Outcome) -> None:
        """Log the rest of a finished fold's best validation, under the fold's name."""
        others = {name: value for name, value in outcome.metrics.items() if name != self.metric}
        self.logged(outcome.steps, {f"{self.place.name}/{n}": v for n, v in others.items()})

    def cut_short(self, outcome: Outcome) -> Outcome:
        so_far = _mean(self.done) if self.done else outcome
        steps = self._before + outcome.steps
        return Outcome(outcome.status, steps, so_far.best_step, so_far.metrics, outcome.reason)

    def started(self, step: int, total_steps: int | None) -> None:
        self.outer.started(self._before + step, self._before + sum(self.totals))

    def logged(self, step: int, metrics: Metrics) -> None:
        self.outer.logged(self._before + step, metrics)

    def validated(self, step: int, metrics: Metrics, best: bool) -> Verdict:
        self.logged(step, {f"{self.place.name}/{self.metric}": metrics[self.metric]})
        finished = [outcome.metrics for outcome in self.done]
        if best:
            self._best = metrics
        if is_last := step == self.totals[0]:
            finished.append(self._best_metrics() or metrics)
        if finished:
            means = mean_metrics(finished)
            metrics, best = {name: means[name] for name in metrics if name in means}, is_last
        self._verdict = self.outer.validated(self._before + step, metrics, best)
        return self._verdict

    def checkpointing(self, step: int) -> None:
        self.outer.checkpointing(self._before + step)

    def closing(self) -> None:
        self.outer.closing()

    def artifact(self, name: str) -> None:
        self.outer.artifact(f"folds/{self.place.name}/{name}")

    def notice(self, text: str) -> None:
        self.outer.notice(text)

    def interrupted(self) -> bool:
        return self.outer.interrupted()
