"""How much each parameter matters, by Optuna's PED-ANOVA, which needs no model to be fitted."""

import importlib
import logging
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.space import Dimension
from orchestrator.environment import log_level
from orchestrator.report.job import JobView

FEWEST_TRIALS = 12
_ROUGH_BELOW = 50
_FEWEST_GOOD = 5


@dataclass(frozen=True)
class Importance:
    note: str
    shares: dict[str, float] = field(default_factory=dict)
    """Each key's share of the importance. They add up to 1, and the largest comes first."""


def warm_up(trials: int) -> None:
    """Optuna loads scikit-learn with its evaluators. That can go on while a job winds down."""
    if trials >= FEWEST_TRIALS:
        threading.Thread(target=importlib.import_module, args=["optuna.importance"]).start()


def importance(job: JobView) -> Importance:
    """Estimate importance from the ranks of the ended trials. One that diverged ranks last."""
    sign, metric = 1 if job.state.mode == "min" else -1, job.state.metric
    scored = [t for t in job.ranked if t.status in ("completed", "stopped")]
    costs = [sign * job.state.mean_metrics(trial)[metric] for trial in scored]
    ranks = {cost: rank for rank, cost in enumerate(sorted(set(costs)))}
    results = [(t.draw, ranks[cost]) for t, cost in zip(scored, costs, strict=True)]
    results += [(t.draw, len(ranks)) for t in job.order if t.status == "diverged"]
    count = len(results)
    if sum(len({draw.get(key) for draw, _ in results}) > 1 for key in job.sweep.space) < 2 <= count:
        return Importance("Importance compares parameters, and fewer than two were varied.")
    if count < FEWEST_TRIALS:
        return Importance(
            f"Too few trials to tell: {count} have a result, and it takes {FEWEST_TRIALS}."
        )
    wanted = max(_FEWEST_GOOD, count // 10)
    good = sum(rank <= results[wanted - 1][1] for _, rank in results)
    if good == count:
        return Importance("Too many trials have the same score to tell what sets the best apart.")
    note = f"How much each parameter sets the best {good} of {count:,} trials apart (PED-ANOVA)."
    rough = " With so few trials this is a rough guide." if count < _ROUGH_BELOW else ""
    return Importance(note + rough, _ped_anova(job.sweep.space, results, (good - 0.5) / count))


def _ped_anova(
    space: dict[str, Dimension], results: list[tuple[dict[str, float], int]], quantile: float
) -> dict[str, float]:
    import optuna

    distributions = {
        key: _distribution(dimension, [draw[key] for draw, _ in results if key in draw])
        for key, dimension in space.items()
    }
    with log_level("optuna", logging.WARNING):
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.add_trials(
        optuna.trial.create_trial(
            params=draw, distributions={key: distributions[key] for key in draw}, value=rank
        )
        for draw, rank in results
    )
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=quantile)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _distribution(dimension: Dimension, drawn: list[float]) -> Any:
    """Return a distribution that spans all draws, since a resume may have narrowed the range."""
    from optuna import distributions

    if dimension.choice:
        return distributions.CategoricalDistribution(range(len(dimension.choice)))
    kind = distributions.IntDistribution if dimension.is_whole else distributions.FloatDistribution
    values: list[Any] = [*dimension.extremes(), *drawn]
    return kind(min(values), max(values), log=dimension.is_log)
