"""Refusing a population whose members could not go on from each other's checkpoints."""

import re

from orchestrator.config.experiment import Experiment
from orchestrator.config.space import Dimension
from orchestrator.errors import InputError
from orchestrator.worker.runners import runner_for

_TAKEN_AS_THEY_ARE = (
    *("optimizer.lr", "optimizer.weight_decay", "optimizer.betas"),
    *("train.grad_clip", "train.label_smoothing", "train.huber_delta"),
    *("train.distill.alpha", "train.distill.temperature"),
)
_TAKEN_IF_REAL = re.compile(
    r"optimizer\.(?!initial_accumulator_value$).+"
    r"|train\.(ema_decay|loss\..+)"
    r"|model\..*(dropout|drop_path|drop_rate)\w*"
)


def check_pbt(experiment: Experiment) -> None:
    sweep = experiment.sweep
    if not sweep.pbt:
        return
    if obstacle := _obstacle(experiment):
        raise InputError(f"sweep.scheduler: pbt {obstacle}")
    for key, dimension in sweep.space.items():
        if reason := _why_fixed(key, dimension):
            raise InputError(
                f"sweep.space: pbt cannot change {key}, since a member goes on from another's "
                f"checkpoint. {reason} Give it one value outside the space, or use ASHA."
            )
    for number in range(len(sweep.start_from)):
        for key in sweep.given_for(number)[1]:
            raise InputError(
                f"sweep.start_from: {key} is not in sweep.space, and the members of a population "
                "differ in nothing else."
            )


def _obstacle(experiment: Experiment) -> str | None:
    if not runner_for(experiment).can_pause:
        return (
            "pauses trials and copies their checkpoints. If your code goes on from a checkpoint "
            "in trial.folder, set `resumable: true`."
        )
    if experiment.run:
        return None
    if experiment.train.keep_checkpoints == 0:
        return "copies checkpoints, and train.keep_checkpoints is 0."
    if experiment.data.folds:
        return "copies one model's checkpoint, and data.folds trains several."
    return None


def _why_fixed(key: str, dimension: Dimension) -> str | None:
    if key.startswith("params."):
        if _is_real(dimension):
            return None
        return "Whole numbers and names may shape your code's, so only real numbers can change."
    if key == "train.precision":
        has_fp16 = "fp16" in dimension.offered
        return "Only a checkpoint of fp16 has a loss scale." if has_fp16 else None
    if key in ("schedule", "schedule.name"):
        names = [_name(choice) for choice in dimension.offered]
        is_mixed = "plateau" in names and any(name != "plateau" for name in names)
        return "Only a checkpoint of plateau has its drops so far." if is_mixed else None
    if key.startswith("schedule.") or key in _TAKEN_AS_THEY_ARE:
        return None
    if _TAKEN_IF_REAL.fullmatch(key) and _is_real(dimension):
        return None
    return (
        "That can take another rate, weight decay, momentum, schedule, dropout, clipping or label "
        "smoothing."
    )


def _name(choice: object) -> object:
    return choice.get("name") if isinstance(choice, dict) else choice


def _is_real(dimension: Dimension) -> bool:
    if not dimension.choice:
        return not dimension.is_whole
    kinds = set(map(type, dimension.offered))
    return float in kinds and kinds <= {int, float}
