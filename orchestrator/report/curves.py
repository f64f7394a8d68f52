"""Learning curves, and what stopping trials early has saved."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.report.axes import Axis
from orchestrator.report.chart import Chart, Pair
from orchestrator.report.job import JobView
from orchestrator.runs.trial_state import TrialState

_POINTS_IN_ALL = 60_000
_MOST_METRICS = 5


@dataclass(frozen=True)
class Savings:
    by: str
    stopped: int
    done: int
    saved: int
    """Updates that the stopped trials had left."""
    stops: list[tuple[int, int]]
    """A number of validations, and how many trials were stopped after it."""

    @property
    def share(self) -> float:
        return self.saved / max(1, self.done + self.saved)


def savings(job: JobView) -> Savings | None:
    """Over the search. What patience, a failure or divergence cut off is not counted as saved."""
    budget = job.sweep.time_budget
    causes = {"ASHA": job.sweep.asha, "the scheduler": job.sweep.tune_scheduler is not None}
    causes["the time budget"] = bool(budget and job.state.seconds > budget)
    done = sum(trial.steps for trial in job.order)
    if not done or not any(causes.values()):
        return None
    stopped = [
        trial for trial in job.order if trial.status == "stopped" and not trial.stop_requested
    ]
    longest = max(trial.steps for trial in job.order)  # for code that does not tell its length
    return Savings(
        by=" and ".join(name for name, acted in causes.items() if acted),
        stopped=len(stopped),
        done=done,
        saved=sum((trial.total_steps or longest) - trial.steps for trial in stopped),
        stops=sorted(Counter(len(trial.verdicts) for trial in stopped).items()),
    )


def sweep_curves(job: JobView, trials: Sequence[TrialState] | None = None) -> Chart | None:
    """Chart the trials by validation, as ASHA counts, since their updates may differ."""
    metric = job.state.metric
    drawn = job.layered if trials is None else trials
    curves = []
    for trial in drawn:
        if curve := _by_validation(trial, metric):
            curves.append((trial, curve))
    if not job.is_sweep or not curves:
        return None
    longest = max(curve[-1][0] for _, curve in curves)
    scores = (score for _, curve in curves for _, score in curve)
    chart = Chart(
        Axis.over("validation", (1, longest), whole=True),
        Axis.of_scores(metric, scores, job.state.mode),
    )
    for rung in _rungs(job, longest):
        chart.upright(rung, f"ASHA compares trials at validation {rung}")
    most = min(400, max(10, _POINTS_IN_ALL // len(curves)))
    for trial, curve in curves:
        style, tip = job.style(trial), job.tip(trial)
        chart.line(curve, style, tip, most)
        chart.dot(*curve[-1], style, tip)
    return chart


def trial_curves(job: JobView) -> list[Chart]:
    """The best trial's metrics by update, in training and validation. A single run always shows."""
    trial = job.best if job.is_sweep else next(iter(job.order), None)
    if trial is None:
        return []
    series = {}
    for name, splits in _series(trial, job.state.metric).items():
        if named := {split: pairs for split, pairs in splits.items() if split}:
            series[name] = named
    validated = [name for name in series if "val" in series[name] and name != "rows"]
    wanted = dict.fromkeys([_split_and_name(job.state.metric, "")[1], "loss", *validated])
    names = [name for name in wanted if name in series][:_MOST_METRICS]
    if len({rate for _, rate in series.get("lr", {}).get("train", ())}) > 1:
        names.append("lr")
    return [_metric_chart(name, series[name], trial, job.unit) for name in names]


def all_curves(job: JobView, trial: TrialState) -> list[Chart]:
    """Draw a trial's validation metrics, the deciding one first, and all others that change."""
    series = _series(trial, job.state.metric)
    deciding = _split_and_name(job.state.metric, "")[1]
    validated = [name for name in series if "val" in series[name]]
    charts = []
    for name in dict.fromkeys([deciding, "loss", *validated, *series]):
        values = {value for pairs in series.get(name, {}).values() for _, value in pairs}
        if name != "rows" and (len(values) > 1 or name in validated):
            charts.append(_metric_chart(name, series[name], trial, job.unit))
    return charts


def _series(trial: TrialState, deciding: str) -> dict[str, dict[str, list[Pair]]]:
    """Group a trial's points by metric and split. A metric with no split has the split ""."""
    series: dict[str, dict[str, list[Pair]]] = {}
    for point in trial.points:
        split, name = _split_and_name(point.metric, deciding)
        if split != "test" and math.isfinite(point.value):
            series.setdefault(name, {}).setdefault(split, []).append((point.step, point.value))
    return series


def _split_and_name(metric: str, deciding: str) -> tuple[str, str]:
    """Code that trains by itself has its own spellings, such as `eval_loss`."""
    if not (found := re.fullmatch(r"(train|val|valid|validation|eval|test)[/_](.+)", metric)):
        return "val" if metric == deciding else "", metric
    return found[1] if found[1] in ("train", "test") else "val", found[2]


def _metric_chart(name: str, splits: dict[str, list[Pair]], trial: TrialState, unit: str) -> Chart:
    steps, values = zip(*(pair for pairs in splits.values() for pair in pairs), strict=True)
    y = Axis.of_scores("", values, "min") if name == "loss" else Axis.over("", values)
    chart = Chart(Axis.over(unit, (0, *steps), whole=True), y, caption=name)
    if trial.best_step is not None:
        chart.upright(trial.best_step, f"The best model, at {unit} {trial.best_step}")
    for split, pairs in sorted(splits.items()):
        style, tip = (split, f"{split}/{name}") if split else ("train", name)
        chart.line(pairs, style, tip)
        if len(pairs) == 1:
            chart.dot(*pairs[0], style, tip)
    return chart


def _by_validation(trial: TrialState, metric: str) -> list[Pair]:
    counts = {step: count for count, step in enumerate(sorted(trial.verdicts), 1)}
    return [
        (counts[point.step], point.value)
        for point in trial.points
        if point.metric == metric and point.step in counts and math.isfinite(point.value)
    ]


def _rungs(job: JobView, longest: float) -> list[int]:
    if not (asha := job.sweep.asha):
        return []
    grace = job.state.grace if asha.grace == "auto" else asha.grace
    if grace is None:
        return []
    count = math.log(longest / grace) / math.log(asha.reduction_factor)
    rungs = {math.ceil(grace * asha.reduction_factor**k) for k in range(math.ceil(count))}
    return sorted(rung for rung in rungs if rung < longest)
