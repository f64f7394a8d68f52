"""`train.compile: auto`: whether the planned work repays compiling. No clock has a say in it."""

import math

from torch import nn

from orchestrator.config.experiment import Experiment
from orchestrator.config.sweep import SweepConfig
from orchestrator.task import Task
from orchestrator.training.build import own_module
from orchestrator.training.contract import TrialData
from orchestrator.training.model_code import is_shipped
from orchestrator.training.plan import Plan, is_dropout_rate

LEAST_UPDATES = 20_000
"""Compiling a small model takes about as long as this many eager updates of it."""
_LEAST_TIME_BUDGET = 60
_LEAST_TIMEOUT = 300
"""A worker gives no sign of progress while it compiles, or waits for another that does."""
_MOST_PARAMETERS, _MOST_TENSORS, _MOST_TIME_STEPS = 20_000_000, 200, 64
"""Beyond them the matrix products leave little to gain, or the graph takes minutes to compile."""


def is_ours_or_stock(task: Task) -> bool:
    """Whether each layer is one of torch's own, or belongs to a model of this package."""
    modules = {type(layer).__module__ for layer in own_module(task).modules()}
    return all(name.startswith(f"{nn.__name__}.") or is_shipped(name) for name in modules)


def repays_compiling(experiment: Experiment, data: TrialData, task: Task, in_sweep: bool) -> bool:
    """In a sweep, a worker's `sweep` section has only `plan.work_on_one_graph`."""
    if experiment.scaling.timeout < _LEAST_TIMEOUT:
        return False
    plan = Plan.of(experiment.train, len(data.train))
    updates = float(plan.total)
    if in_sweep:
        sweep = experiment.sweep
        if sweep.time_budget and sweep.time_budget < _LEAST_TIME_BUDGET:
            return False
        updates = _mean_updates(sweep, plan)
        if not _may_have_dropout_of_its_own(experiment, task):
            updates *= sweep.trials
    if _folds_share_a_graph(experiment, data):
        updates *= experiment.data.folds or 1

    sizes = [parameter.numel() for parameter in task.parameters()]
    time_steps = getattr(task, "unrolled_steps", 1)
    if sum(sizes) > _MOST_PARAMETERS or len(sizes) > _MOST_TENSORS or time_steps > _MOST_TIME_STEPS:
        return False
    # An update saves more where there are more weights to move, or a loop over time to unroll.
    saving = min(1 + sum(sizes) / 200_000 + (time_steps - 1) / 8, 4)
    return updates * saving >= LEAST_UPDATES


def _may_have_dropout_of_its_own(experiment: Experiment, task: Task) -> bool:
    """Whether a rate that the sweep may vary is a constant of the graph, as attention's is."""
    if not any(map(is_dropout_rate, experiment.model.arguments)):
        return False
    for layer in task.modules():
        if isinstance(layer, nn.MultiheadAttention | nn.RNNBase) and layer.dropout:
            return True
        if isinstance(layer, nn.AlphaDropout | nn.FeatureAlphaDropout):
            return True
    return False


def _folds_share_a_graph(experiment: Experiment, data: TrialData) -> bool:
    """What is fitted to a fold's rows is part of its graph's description."""
    return not (data.info.target_scale or data.info.bin_edges or experiment.train.class_weights)


def _mean_updates(sweep: SweepConfig, plan: Plan) -> float:
    """How many updates a trial can expect."""
    if not sweep.asha:
        return plan.total
    grace, factor = sweep.asha.grace, sweep.asha.reduction_factor
    first_rung = plan.total / 5 if grace == "auto" else min(grace * plan.eval_every, plan.total)
    # Each rung is `factor` times as long as the one before, for as many times fewer trials.
    rungs = math.log(plan.total / first_rung, factor)
    return first_rung * (1 + rungs * (1 - 1 / factor))
