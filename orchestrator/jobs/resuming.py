"""The experiment that a resumed job goes on with. Its mathematics must not have changed."""

from collections.abc import Iterable, Mapping
from math import inf
from pathlib import Path
from typing import Any

from orchestrator.config import lossless, paths, tree, variables, yaml_io
from orchestrator.config import overrides as overriding
from orchestrator.config.experiment import Experiment
from orchestrator.config.model import data_of, text_model_of, with_folders
from orchestrator.config.program import words_of
from orchestrator.config.references import describe, source_file
from orchestrator.config.resolved import plain_variables, resolved
from orchestrator.errors import InputError
from orchestrator.jobs.code_changes import other_code
from orchestrator.jobs.lengthening import LENGTHS
from orchestrator.jobs.moved_pretrained import refuse_other_pretrained
from orchestrator.jobs.search_changes import may_change_in_sweep, plan_search, with_earlier_search
from orchestrator.redact import MASK, masked
from orchestrator.runs import layout
from orchestrator.runs.folders import relocated
from orchestrator.runs.migrate import upgraded_settings, with_first_defaults
from orchestrator.runs.state import JobState
from orchestrator.search.start_from import chosen_for
from orchestrator.storage import Folder
from orchestrator.tracking.uri import tracking_uri, with_password
from orchestrator.usercode.resolving import resolve

_SOURCES = ("data.train", "data.validation", "data.test", "data.tokenizer", "train.distill.teacher")
"""These inputs may move, since their content is checked by its fingerprint."""

_OF_A_TEXT_MODEL = ("model.pretrained", "data.tokenizer")
"""Each is a folder or a name on the hub."""

_MAY_CHANGE = (
    "scaling",
    "tracking",
    "workdir",
    "project",
    "shared",
    "data.loader_workers",
    "train.device",
    "train.grad_accum_steps",
    "train.init_from.path",
    "train.max_memory_mb",
    "train.memory_check_every",
    "train.memory_cleanup_every",
    "train.save_every",
    "train.keep_checkpoints",
    "sweep.trials",
    "sweep.concurrency",
    "sweep.time_budget",
    "sweep.confirm",
    "sweep.callbacks",
    "sweep.seeds",
)
"""A resume may change these settings and sections, since no finished result depends on them."""


def continued_experiment(
    state: JobState, run: Folder, overrides: Iterable[str], objects: Mapping[str, Any]
) -> Experiment:
    """Return the journal's settings, with the edits of experiment.yaml and then the overrides.

    `objects` stand in for the classes and frames that the journal could only name.
    """
    before = Experiment._checked(state.settings)
    edits, changes = _edits(before, state, run), overriding.parse(overrides)
    settings = state.settings
    if any(key.startswith(tree.SPACE) for key in [*edits, *dict(changes)]):
        # The other keys stay, also where they are the default ones.
        space = before._json(defaults=True)["sweep"]["space"]
        settings = tree.assign(settings, "sweep.space", space)
    settings = tree.assign_all(settings, edits)
    settings = _relocated(settings, state, run)
    for key, value in changes:
        if state.kind == "train" and key.startswith("sweep."):
            raise InputError(f"{key} would have no effect: {run} holds a single run, not a sweep.")
        settings = tree.assign(settings, key, paths.anchor(key, value, Path.cwd()))
        if key in _OF_A_TEXT_MODEL:
            anchored = tree.flatten(with_folders(settings, [Path.cwd()]))
            settings = tree.assign(settings, key, anchored.get(key, value))
    _refuse_masked(settings, state, run)
    if state.kind == "sweep":
        earlier = Experiment._checked(_relocated(state.settings, state, run))
        settings = with_earlier_search(settings, earlier, run)
        _refuse_masked(settings, state, run)
    _refuse_incompatible(state, before, Experiment._expanded(settings))
    settings = tree.assign_all(settings, {**_python_objects(state), **objects})
    return Experiment._expanded(paths.map_texts("", settings, _from_main))


def _relocated(settings: tree.Tree, state: JobState, run: Folder) -> tree.Tree:
    return dict(paths.map_texts("", settings, lambda _, text: relocated(text, state.folder, run)))


def restated_experiment(state: JobState, run: Folder, given: Experiment) -> Experiment:
    """Return the experiment for `--resume`. What `given` changes counts as overrides."""
    before = Experiment._checked(state.settings)
    # As the journal has them, so that a variable with another number is seen as a change.
    settings = variables.fill(given._json(), plain_variables(given))
    settings = with_first_defaults(settings, state.kind, state.format)
    settings = upgraded_settings(settings, state.kind, state.objectives)
    after = Experiment._expanded(settings)
    wanted = tree.flatten(resolved(after))
    lost = [key for key, value in _edits(before, state, run).items() if wanted.get(key) != value]
    if state.kind == "train" and not after.run:
        lost = [key for key in lost if not key.startswith("sweep.")]  # which it does not use
    if lost:
        raise InputError(
            f"{', '.join(lost)} was edited in {run / layout.EXPERIMENT}, and --resume would undo "
            "that. Give the same value here, or use `orchestrator resume`."
        )
    if state.kind == "sweep":
        after = Experiment._expanded(with_earlier_search(settings, before, run))
    _refuse_incompatible(state, before, after)
    return after


def _refuse_incompatible(state: JobState, before: Experiment, after: Experiment) -> None:
    if state.kind == "sweep":
        _refuse_other_seeds(before, after)
    _refuse_changes(before, after, state.kind)
    if state.kind != "sweep":
        return
    planned, begun = plan_search(state, after).planned, len(state.searched)
    allowed = after.sweep.trials * max(1, len(after.sweep.variants))
    if planned < begun or (after.sweep.trials < before.sweep.trials and allowed < begun):
        raise InputError(f"sweep.trials cannot go below the {begun} already begun.")
    is_larger = planned > plan_search(state, before).planned
    if is_larger and state.seconds > (after.sweep.time_budget or inf):
        raise InputError("sweep.time_budget is spent, so no trial would start. Raise it as well.")


def _refuse_other_seeds(before: Experiment, after: Experiment) -> None:
    if after.sweep.seeds < before.sweep.seeds:
        raise InputError(f"sweep.seeds cannot go below the {before.sweep.seeds} that it has.")
    if after.sweep.seeds > before.sweep.seeds and before.sweep.asha and not after.sweep.asha:
        raise InputError(
            "sweep.seeds would switch off the early stopping that this sweep began with. Set "
            "sweep.confirm to train its best trials on further seeds."
        )


def may_change(key: str) -> bool:
    """Whether a resume may give a setting another value, or its input another place."""
    return key in _SOURCES or _is_operational(key)


def _is_operational(key: str) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in _MAY_CHANGE)


def split_objects(
    state: JobState, objects: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split given objects into those that the journal could only name, and spare ones.

    The spare ones are for `refuse_other_objects`. Code of another name is refused here.
    """
    settings = Experiment._checked(state.settings)
    needed, spare = dict(objects), {}
    for key in objects.keys() & {"run", "model.name"}:
        if (key == "run") != bool(settings.run):
            has = "run" if settings.run else "model"
            raise InputError(f"{key.partition('.')[0]}= would have no effect: the job has `{has}`.")
        stored = settings.run if settings.run else settings.model.name
        if source_file(stored) or words_of(settings.run) or ":" not in str(stored):
            spare[key] = needed.pop(key)
        elif _own_name(describe(objects[key])) != _own_name(str(stored)):
            raise other_code(key, objects[key], stored)
    return needed, spare


def _own_name(reference: str) -> str:
    """Return a reference without the module or the function that it was defined in."""
    return reference.rpartition(":")[2].rpartition(".")[2]


def python_arguments(experiment: Experiment) -> dict[str, str | None]:
    """Return the arguments that are Python objects, each with its reference if it has one."""
    section = "params" if experiment.run else "model"
    references: dict[str, str | None] = {}
    for key, value in experiment._arguments.items():
        if not lossless.is_plain(value):
            is_importable = hasattr(value, "__qualname__")  # A class or a function.
            references[f"{section}.{key}"] = describe(value) if is_importable else None
    return references


def _python_objects(state: JobState) -> dict[str, Any]:
    for key, reference in state.python_arguments.items():
        if not reference:
            raise InputError(
                f"{key} was a Python object, which a run folder does not keep, so this job cannot "
                "be resumed. Next time, build the object inside your class or function."
            )
    return {key: resolve(str(name), key) for key, name in state.python_arguments.items()}


def continued_tracking_uri(state: JobState, experiment: Experiment, run: Folder) -> str | None:
    """Return the store that has the job's runs, unless the user names another."""
    given = experiment.tracking and experiment.tracking.uri
    if experiment.tracking is False or (given and MASK not in given) or not state.tracking_uri:
        return tracking_uri(experiment.tracking, run)
    return with_password(relocated(state.tracking_uri, state.folder, run))


def refuse_changed_data(state: JobState, experiment: Experiment) -> None:
    for known, record in state.data.items():
        from orchestrator.data.prepare.cache import fingerprint

        trial = state.trials.get(record["first_trial"])
        values = chosen_for(experiment, state, trial) if trial else {}
        variant = experiment._with(values)
        if fingerprint(variant, state.format) != known:
            sources = variant.data.model_dump(mode="json", include=set(variant.data.sources()))
            named = ", ".join(f"data.{split} ({source})" for split, source in sources.items())
            tokenizer = " A tokenizer counts as data too." if data_of(variant).tokenizer else ""
            raise InputError(
                f"The data has changed since this job began: the content of {named} is not what "
                "it was trained on. Put the old data back, point to a copy of it with "
                f"data.train=PATH, or start a new run.{tokenizer}"
            )


def refuse_changed_pretrained(state: JobState, experiment: Experiment, run: Folder) -> None:
    if not experiment.run:
        refuse_other_pretrained(state, experiment, run)


def _refuse_masked(settings: tree.Tree, state: JobState, run: Folder) -> None:
    """Refuse masked secrets. `continued_tracking_uri` finds the store's password."""
    unused = ("tracking", "sweep") if state.kind == "train" else ("tracking",)
    needed = {section: value for section, value in settings.items() if section not in unused}
    if keys := paths.masked_keys("", needed):
        raise InputError(
            f"{', '.join(keys)} held a secret, which is not stored. Give it again, as an override "
            f"such as '{keys[0]}=…', or write ${{env:NAME}} for its {MASK} in "
            f"{run / layout.EXPERIMENT}."
        )


def _edits(before: Experiment, state: JobState, run: Folder) -> tree.Tree:
    if not run.exists(layout.EXPERIMENT):
        return {}
    text, file = run.read(layout.EXPERIMENT).decode(errors="replace"), run / layout.EXPERIMENT
    if "\0" in text or not text.strip():
        state.damage.append(f"{file.name} was empty or damaged. It is written again, as it began.")
        return {}
    written = variables.fill(yaml_io.parse(text, str(file)), state.values)
    try:
        edited = Experiment._checked(written)
    except InputError as error:
        raise InputError(f"{file}: {error} Delete it to go on with the job's settings.") from None
    if (upgraded := with_first_defaults(written, state.kind, state.format)) != written:
        edited = Experiment._checked(upgraded)
    present = tree.flatten(resolved(edited))
    return {key: present[key] for key in _differences(before, edited) if key in present}


def _differences(before: Experiment, after: Experiment) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each setting that differs."""
    old = tree.flatten(resolved(before))
    new = tree.flatten(resolved(after))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _refuse_changes(before: Experiment, after: Experiment, kind: str) -> None:
    refused = []
    for key, (old, new) in _differences(before, after).items():
        old, new = masked(old, key), masked(new, key)
        if not _is_allowed_change(key, old, new, after, kind):
            refused.append(f"{key} from {old!r} to {new!r}")
    if not refused:
        return
    changes = "; ".join(refused)
    if all(text.startswith(LENGTHS) for text in refused):
        raise InputError(
            f"A sweep cannot change {changes}: its trials would not compare. Train its "
            f"{layout.WINNER} for longer, or start a new sweep with sweep.start_from."
        )
    if kind == "sweep":
        advice = "Start a new sweep, with sweep.start_from to learn from this one."
    else:
        advice = "Start a new run, with train.init_from to keep the weights."
    raise InputError(
        f"A resumed job cannot change {changes}: its results would not belong together. {advice}"
    )


def _is_allowed_change(key: str, old: Any, new: Any, after: Experiment, kind: str) -> bool:
    if _same_but_for_secrets(key, old, new) or may_change_in_sweep(key, old, new):
        return True
    if _is_a_move(key, old, new, after) or _is_operational(key):
        return True
    if after.run and key in ("sweep.metric", "sweep.mode"):
        return False  # They rank a program's reports in a single run too.
    return kind == "train" and key.startswith(("sweep.", *LENGTHS))


def _is_a_move(key: str, old: Any, new: Any, after: Experiment) -> bool:
    """Whether an input has another place. Its content is compared later."""
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    if key == "model.pretrained" and (model := text_model_of(after)):
        return Path(old).is_absolute() and Path(str(model.pretrained)).is_absolute()
    return key in _SOURCES


def _same_but_for_secrets(key: str, old: Any, new: Any) -> bool:
    """Return whether two values are the same, but for a secret, which may change."""
    if old == new or not paths.masked_keys(key, old):
        return bool(old == new)
    return bool(masked(variables.expand(new, key), key) == old)


def _from_main(key: str, value: str) -> Any:
    """Resolve a reference to what a script or a notebook defined, which workers cannot import."""
    if not (value.startswith("__main__:") or "<locals>" in value or value.endswith("<lambda>")):
        return value
    try:
        return resolve(value, key)
    except InputError:
        raise InputError(
            f"{value} was defined in a script or a notebook. Resume from there, with "
            f"orchestrator.resume(folder, {'run=function' if key == 'run' else 'model=Class'})."
        ) from None
