"""Whether a resumed job finds the pretrained model that it began with, also in another folder."""

from pathlib import Path
from typing import Any

from orchestrator.checkpoint.model_folder import DESCRIPTION, fold_name, read_description
from orchestrator.config import effect
from orchestrator.config.experiment import Experiment
from orchestrator.config.model import text_model_of
from orchestrator.errors import InputError
from orchestrator.runs import layout
from orchestrator.runs.state import JobState
from orchestrator.search.start_from import chosen_for
from orchestrator.storage import Folder
from orchestrator.training import pretrained_source

_NOT_OF_THE_FOLDER = ("_name_or_path", "transformers_version", "pad_token_id")
"""Keys of a saved configuration that depend on the place, the library or the tokenizer."""


def refuse_other_pretrained(state: JobState, experiment: Experiment, run: Folder) -> None:
    # Later trials and folds start from the original weights. A checkpoint has its own.
    needs_weights = state.kind == "sweep" or bool(state.folds)
    old, new = _pretrained_name(Experiment._checked(state.settings)), _pretrained_name(experiment)
    has_moved = old != _pretrained_name(
        Experiment._checked(experiment._json())
    )  # Variables stay as written.
    if has_moved and not Path(str(new)).is_dir():
        raise InputError(f"model.pretrained: there is no folder {new}.")
    if recorded := pretrained_source.first_files(run):
        trials = effect.variants(experiment, "model") if state.kind == "sweep" else [experiment]
        names = {name for name in map(_pretrained_name, trials) if name}
        if len(names) == 1:  # Every record is then of this model, wherever it lay.
            recorded = dict.fromkeys(names, next(iter(recorded.values())))
        for name in sorted(names & recorded.keys()):
            if Path(name).is_dir():
                weights = needs_weights or has_moved
                pretrained_source.refuse_other_files(recorded[name], name, weights)
    elif has_moved:
        _refuse_other_content(state, experiment, run, str(old), needs_weights)


def _pretrained_name(experiment: Experiment) -> str | None:
    model = text_model_of(experiment)
    return model.pretrained if model else None


def _refuse_other_content(
    state: JobState, experiment: Experiment, run: Folder, old: str, needs_weights: bool
) -> None:
    """Compare by the saved models, for a job of format 2, which has no record of the files."""
    new = str(_pretrained_name(experiment))
    if Path(old).is_dir():
        pretrained_source.refuse_other_files(pretrained_source.files_in(old), new, weights=True)
        return
    if not (found := _any_model(state, experiment, run)):
        return
    trial, model = found
    has_hashes = bool(model.get("frozen")) and not experiment.train.init_from
    if needs_weights and not has_hashes:
        raise InputError(
            f"model.pretrained: this job has no checksum of the weights in {old}, so it cannot "
            f"tell that {new} holds the same. Put that folder back, or a link to it."
        )
    if part := _differing_part(trial, model, has_hashes):
        raise InputError(
            f"model.pretrained: {new} is not the model that this job began with, as its {part} "
            "differs. Name a copy of the old model, or start a new run."
        )


def _any_model(
    state: JobState, experiment: Experiment, run: Folder
) -> tuple[Experiment, dict[str, Any]] | None:
    """Return some trial's settings, and the description of a model that it has saved."""
    for trial in state.searched:
        own = layout.trial_folder(run, state.kind, trial.key)
        for place in (own, own / layout.FOLDS / fold_name(0)):
            if (place / layout.BEST).exists(DESCRIPTION):
                values = chosen_for(experiment, state, trial)
                return experiment._with(values), read_description(place / layout.BEST)
    return None


def _differing_part(trial: Experiment, model: dict[str, Any], weights: bool) -> str | None:
    """Rebuild the trial's model, and name the first setting or frozen weight that differs."""
    from orchestrator.checkpoint.frozen import digest
    from orchestrator.checkpoint.weights import weights_of
    from orchestrator.datainfo import DataInfo
    from orchestrator.training.build import build_task

    task = build_task(trial.model, DataInfo.from_json(model["data"]), seed=model["seed"])
    before, now = model["saved_arguments"]["config"], task.saved_arguments()["config"]
    for key in sorted(before.keys() & now.keys()):
        if key not in _NOT_OF_THE_FOLDER and before[key] != now[key]:
            return str(key)
    if not weights:
        return None
    tensors = weights_of(task)
    for name, expected in model["frozen"].items():
        if name not in tensors or digest(tensors[name]) != expected:
            return str(name)
    return None
