"""Which metric decides what is best."""

from orchestrator.config.experiment import Experiment
from orchestrator.config.train import Mode, infer_mode


def ranking_of(experiment: Experiment, kind: str) -> tuple[str, Mode]:
    """The metric and its direction, for a job of the kind `train` or `sweep`."""
    train, sweep = experiment.train, experiment.sweep
    if kind == "train":
        return train.metric, train.direction
    metric = sweep.metric if "metric" in sweep.model_fields_set else train.metric
    if "mode" in sweep.model_fields_set:
        return metric, sweep.mode
    return metric, train.direction if metric == train.metric else infer_mode(metric) or sweep.mode
