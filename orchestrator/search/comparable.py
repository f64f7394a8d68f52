"""Every trial of a sweep is judged on the same rows and targets, and by the same measure."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from orchestrator.config import effect
from orchestrator.config.effect import LOSS_SETTINGS, PROBLEM_SETTINGS
from orchestrator.config.experiment import Experiment
from orchestrator.config.model import data_of
from orchestrator.config.references import describe
from orchestrator.config.resolved import given_modes
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.worker.runners import runner_for

_RANKING_SETTINGS = ("train.metric", "train.mode")
_KEEP_THE_TARGETS = {
    *("categories", "shape", "mean", "std", "transform"),
    *("shuffle", "stride", "soft_targets", "weight", "loader_workers"),
}
"""These `data` settings change no validation target. What others do depends on the data."""
_LOSS_WORDS = {"loss", "objective", "objectives"}
_SAMPLE_ROWS = 5000
_BATCH_ROWS = 64
_TOLERANCE = 1e-4
"""Targets are the same if they differ by at most this share of the largest."""


def refuse_unlike_settings(experiment: Experiment) -> None:
    """Refuse a space whose trials cannot be compared, as far as that shows without the data.

    The space may set a key alone or with its section.
    """
    if not runner_for(experiment).has_data:
        return
    trials = _trials(experiment, ("data", "train"))
    if keys := _differing(trials, _RANKING_SETTINGS):
        raise InputError(f"{keys[0]} cannot be swept: all trials are ranked in one way.")
    if _differing(trials, ["train.metrics"]):
        raise InputError(
            "train.metrics cannot be swept: it changes no model. List all that you want."
        )
    if keys := _differing(trials, PROBLEM_SETTINGS):
        raise InputError(
            f"{keys[0]} cannot be swept: it changes the rows or the targets that a trial is judged "
            "on, so the easiest problem would win. Give each value a run of its own."
        )
    if _ranks_by_loss(experiment):
        keys = _differing(trials, LOSS_SETTINGS) + _loss_arguments(experiment)
        if keys:
            raise _other_loss(keys[0])


def refuse_other_targets(experiment: Experiment) -> None:
    """Compare the validation targets under each way of reading the data that trials may have."""
    readings = {
        json.dumps(_reading(trial), sort_keys=True): trial
        for trial in _trials(experiment, ("data", "model"))
    }
    if len(readings) == 1:
        return
    found = ((trial, _validation_targets(trial)) for trial in readings.values())
    readable = ((trial, targets) for trial, targets in found if targets)
    first, expected = next(readable, (experiment, None))
    for trial, targets in readable:
        assert expected
        one, other = _reading(first), _reading(trial)
        keys = " and ".join(f"data.{k}" for k in one | other if one.get(k) != other.get(k))
        if not _same(targets.as_measured, expected.as_measured):
            raise InputError(
                f"{keys} cannot be swept on this data: the trials would be judged on different "
                f"validation rows or targets ({expected.rows:,} and {targets.rows:,} rows were "
                "compared). Give each value a run of its own."
            )
        if _ranks_by_loss(experiment) and not _same(targets.as_trained, expected.as_trained):
            raise _other_loss(keys)


def judged_alike(earlier: Experiment, experiment: Experiment) -> bool:
    """Whether the score of an earlier sweep's trial means what those of this sweep will."""
    if earlier.run or experiment.run:
        return bool(earlier.run and experiment.run)
    before, now = _with_split_seed(earlier), _with_split_seed(experiment)
    keys = list(PROBLEM_SETTINGS)
    if _ranks_by_loss(experiment):
        keys += LOSS_SETTINGS
    if "validation" in experiment.data.sources():
        keys.remove("data.seed")
    else:
        keys.append("data.train")
    return all(
        _without_folders(_setting(before, key)) == _without_folders(_setting(now, key))
        for key in keys
        if key not in experiment.sweep.space
    )


def _ranks_by_loss(experiment: Experiment) -> bool:
    return "val/loss" in given_modes(experiment, "sweep")


def _without_folders(setting: Any) -> Any:
    """Reduce paths to file names, since a project may have been moved since its last sweep."""
    if isinstance(setting, dict):
        return {key: _without_folders(value) for key, value in setting.items()}
    return PurePath(setting).name if isinstance(setting, str) else setting


def _with_split_seed(experiment: Experiment) -> Experiment:
    if experiment.data.seed is not None:
        return experiment
    data = experiment.data.model_copy(update={"seed": experiment.seed})
    return experiment.model_copy(update={"data": data})


def _trials(experiment: Experiment, sections: Sequence[str]) -> list[Experiment]:
    """Return the space's extremes for those sections, and what variants and `start_from` set."""
    if experiment.sweep.variants:
        variants = (effect.with_variant(experiment, name) for name in experiment.sweep.variants)
        return [trial for variant in variants for trial in _trials(variant, sections)]
    space = experiment.sweep.space
    swept = [key for key in space if key.partition(".")[0] in sections]
    # The file's own value for a swept key is that of no trial.
    first = experiment._with({k: space[k].extremes()[0] for k in swept if not space[k].when})
    trials = [first]
    for section in dict.fromkeys(key.partition(".")[0] for key in swept):
        trials += effect.variants(first, section)
    for number in range(len(experiment.sweep.start_from)):
        if unswept := experiment.sweep.given_for(number)[1]:
            trials.append(first._with(unswept))
    return trials


def _differing(trials: Sequence[Experiment], keys: Sequence[str]) -> list[str]:
    differing = []
    for key in keys:
        first, *others = [_setting(trial, key) for trial in trials]
        if any(other != first for other in others):
            differing.append(key)
    return differing


def _setting(experiment: Experiment, key: str) -> Any:
    section, name = key.split(".")
    dumped = getattr(experiment, section).model_dump(mode="json", include={name}, fallback=describe)
    return dumped.get(name)


def _loss_arguments(experiment: Experiment) -> list[str]:
    """Return the swept arguments of the model whose names say that they are about its loss."""
    sweep = experiment.sweep
    varied = [key for key, dimension in sweep.space.items() if len(dimension.extremes()) > 1]
    if len(sweep.variants) > 1:
        varied += [key for name in sweep.variants for key in sweep.variant_values(name)]
    return [
        key
        for key in varied
        if key.startswith("model.")
        if _LOSS_WORDS & set(key.removeprefix("model.").split("_"))
    ]


def _other_loss(key: str) -> InputError:
    return InputError(
        f"{key} changes what val/loss measures, so the trials' scores cannot be compared. "
        "Set sweep.metric to one that does not depend on it, such as val/accuracy or val/mae."
    )


def _reading(experiment: Experiment) -> dict[str, Any]:
    """Return the settings of `data` that may change the validation rows or their targets."""
    data, harmless = data_of(experiment), set(_KEEP_THE_TARGETS)
    if not data.window:  # Only a series' targets are left unscaled without it.
        harmless.add("normalize")
    if data.targets:  # Otherwise the tokens are the targets.
        harmless |= {"tokenizer", "max_length"}
    return data.model_dump(mode="json", exclude=harmless, fallback=describe)


@dataclass(frozen=True)
class _Targets:
    rows: int
    as_trained: Any
    """An array of what the loss sees."""
    as_measured: Any
    """An array of what the metrics see."""


def _validation_targets(experiment: Experiment) -> _Targets | None:
    """Read the targets of a sample, or of a whole series.

    Return None if the data cannot be read, which its trial will report.
    """
    import numpy as np

    from orchestrator.data.prepare.cache import prepare

    sample = None if experiment.data.window else _SAMPLE_ROWS
    with tempfile.TemporaryDirectory() as scratch:
        try:
            data = prepare(experiment, Folder.at(scratch), engine="local", sample=sample).open()
            assert data.validation
            batches = data.validation.batches(_BATCH_ROWS)
            pieces = [batch["labels"].flatten().numpy() for batch in batches if "labels" in batch]
        except Exception:
            return None
    info, labels = data.info, np.concatenate(pieces or [np.zeros(0)])
    if info.problem == "classification":
        labels = labels[labels != info.ignore_label]
        names = np.array(info.classes, str)[labels] if info.kind == "table" else labels
        return _Targets(len(data.validation), names, names)
    scale = np.array(info.target_scale or (1.0,))
    measured = labels.reshape(-1, len(scale)) * scale
    # No error depends on a target's mean.
    centred = measured - measured.mean(0) if len(measured) else measured
    return _Targets(len(data.validation), labels, centred)


def _same(one: Any, other: Any) -> bool:
    import numpy as np

    if one.shape != other.shape:
        return False
    if one.dtype.kind != "f" or other.dtype.kind != "f":
        return bool(np.array_equal(one, other))
    return bool(np.allclose(one, other, rtol=0, atol=_TOLERANCE * np.abs(one).max(initial=0)))
