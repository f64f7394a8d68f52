"""Which code a resumed job runs. All its results come from one version of the user's code.

That is the version that it began with. Only a job that has failed with nothing completed takes
edited code, and then it starts over.
"""

import platform
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.experiment import Experiment
from orchestrator.config.program import words_of
from orchestrator.config.references import SHIPPED_MODELS, WithArguments, describe, source_file
from orchestrator.errors import InputError
from orchestrator.jobs.search_changes import plan_search
from orchestrator.programs.placement import as_frozen
from orchestrator.runs import journal as journals
from orchestrator.runs import layout
from orchestrator.runs.journal import Journal
from orchestrator.runs.set_aside import SetAside
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder
from orchestrator.usercode.digests import digest_of, is_users
from orchestrator.usercode.frozen_project import (
    WITHHELD,
    FrozenProject,
    freeze,
    read_frozen,
    survey,
)
from orchestrator.usercode.project_files import is_code
from orchestrator.usercode.resolving import resolve
from orchestrator.usercode.snapshot import edited_sources, files_of, locate_code, snapshot_code


@dataclass(frozen=True)
class CodePlan:
    """What a resume is to do about the user's edits. Making the plan changes nothing."""

    located: Experiment
    """The experiment, with the code that is to run."""
    edited_files: tuple[str, ...] = ()
    """The sources that are taken as they are now."""
    starts_over: bool = False
    is_frozen: bool = False
    """The run holds the whole project. `located` is then for checks, as workers copy their own."""


def plan_code(state: JobState, experiment: Experiment, run: Folder) -> CodePlan:
    """Choose the code that a resume runs. Refuse changed code of which the run has no copy."""
    if project := read_frozen(experiment, run):
        return _plan_project(state, experiment, project, run)
    edited = edited_sources(run)
    sweep = experiment.sweep
    training_files = files_of(dict(experiment) | {"sweep": [sweep.space, sweep.variants]})
    components = [sweep.search, sweep.scheduler, sweep.callbacks]
    search_only_files = files_of([c for c in components if not files_of(c) & training_files])
    may_start_over = _may_start_over(state)
    if may_start_over:
        taken = edited
    elif state.status == "failed":  # No score depends on the code of a searcher or a logger.
        taken = [file for file in edited if Path(file).resolve() in search_only_files]
    else:
        taken = []
    located = locate_code(experiment, run, but=taken)
    changed = _objects_to_take(state, located)
    retrains = any(Path(file).resolve() not in search_only_files for file in taken)
    return CodePlan(located, tuple(taken), retrains or bool(changed))


def _plan_project(
    state: JobState, experiment: Experiment, project: FrozenProject, run: Folder
) -> CodePlan:
    edited: list[str] = []
    if _may_start_over(state) and Path(project.path(project.home)).is_dir():
        now = survey(experiment, run)
        added = _paths_in(now) - _paths_in(project)
        edited = [*project.edited(), *sorted(filter(is_code, added))]
    located = experiment if edited else as_frozen(experiment, project, run)
    starts_over = bool(_objects_to_take(state, located) or edited)
    return CodePlan(located, tuple(edited), starts_over, is_frozen=True)


def _paths_in(project: FrozenProject) -> set[str]:
    return {project.path(name) for name in [*project.files, *project.in_place]}


def _objects_to_take(state: JobState, located: Experiment) -> list[str]:
    changed = _changed_objects(state, located)
    if changed and not _may_start_over(state):
        raise InputError(
            f"{changed[0]} is not the code that this job began with, so their results would not "
            "belong together. Give it as it was, or start a new run."
        )
    return changed


def store_code(experiment: Experiment, run: Folder) -> list[str]:
    """Copy the user's code into the run folder, and return notices for the user."""
    if not experiment.run:
        snapshot_code(experiment, run)
        return []
    return freeze(experiment, run).notices


def edited_code(experiment: Experiment, run: Folder) -> list[str]:
    project = read_frozen(experiment, run)
    return project.edited() if project else edited_sources(run)


def take_edits(plan: CodePlan, experiment: Experiment, journal: Journal, run: Folder) -> None:
    """Adopt edited code. A kill at any point leaves the job whole, on the old code or the new."""
    if not (plan.edited_files or plan.starts_over):
        return
    aside, state = SetAside(run), journal.state
    aside.copy([layout.CODE, WITHHELD])
    if plan.starts_over:
        aside.copy([journals.FOLDER, layout.EXPERIMENT])
        journal.record(
            "restarted",
            id=uuid.uuid4().hex,
            code_digests=code_digests(plan.located),
            planned=plan_search(state, experiment, starts_over=True).planned,
        )
        journal.sync()
        aside.move([*_results_of(state, experiment), layout.PRETRAINED])
        journal.notice(
            "The code has changed, so the job starts over. What the earlier code did is in "
            f"{aside.name}/."
        )
    if plan.is_frozen:
        store_code(experiment, run)
    else:
        snapshot_code(experiment, run, only=plan.edited_files)


def refuse_other_objects(located: Experiment, given: Mapping[str, Any]) -> None:
    """Refuse a given class or function that is not the one which the job's settings name."""
    for key, code in given.items():
        stored = located.run if key == "run" else located.model.name
        if isinstance(stored, str):
            stored = SHIPPED_MODELS.get(stored, stored)
        if words_of(located.run) or digest_of(resolve(stored, key)) != digest_of(code):
            raise other_code(key, code, stored)


def other_code(key: str, given: Any, stored: Any) -> InputError:
    began = describe(stored) if callable(stored) else stored
    return InputError(
        f"{key}: {describe(given)} is not the code that this job began with, {began}, so their "
        "results would not belong together. Start a new run."
    )


def code_digests(experiment: Experiment) -> dict[str, str]:
    """Return, by setting, a digest of the functions and classes that `code/` has no copy of."""
    found: dict[str, list[Any]] = {}
    for key, reference in _named_code(experiment):
        if isinstance(reference, WithArguments):
            reference = reference.name
        if source_file(reference):
            continue
        try:
            code = resolve(reference, key)
        except (Exception, SystemExit):
            continue  # The checks before a job say what is wrong with it.
        if not hasattr(code, "__qualname__") or is_users(code):
            found.setdefault(key, []).append(code)
    return {key: digest_of(tuple(each)) for key, each in found.items()}


def _named_code(experiment: Experiment) -> Iterator[tuple[str, Any]]:
    yield from experiment._references()
    section = "params" if experiment.run else "model"
    for name, value in experiment._arguments.items():
        if hasattr(value, "__qualname__"):
            yield f"{section}.{name}", value
    for key in experiment.sweep.space.keys() & {"model", "model.name"}:
        for choice in experiment.sweep.space[key].choice or ():
            model = _model_reference(choice)
            if model is not None:
                yield f"sweep.space.{key}", model
    for name in experiment.sweep.variants:
        values = experiment.sweep.variant_values(name)
        model = _model_reference(values.get("model.name", values.get("model")))
        if model is not None:
            yield f"sweep.variants.{name}.model", model


def _model_reference(setting: Any) -> Any:
    """Return the code that a `model` section or name refers to, or None for a shipped model."""
    name = setting.get("name") if isinstance(setting, Mapping) else setting
    return name if callable(name) or ":" in str(name) else None


def _changed_objects(state: JobState, located: Experiment) -> list[str]:
    began_with = state.provenance.get("python_version", "").split(".")[:2]
    if not state.code_digests or began_with != list(platform.python_version_tuple()[:2]):
        return []
    now = code_digests(located)
    return [key for key, digest in state.code_digests.items() if now.get(key, digest) != digest]


def _may_start_over(state: JobState) -> bool:
    """Whether the job has failed in a way that an edit may mend, with no trial completed."""
    trials = state.searched
    if state.status != "failed" or any(trial.status == "completed" for trial in trials):
        return False
    code_failed = any(trial.status == "failed" and trial.cause != "machine" for trial in trials)
    return code_failed or not any(trial.steps for trial in trials)


def _results_of(state: JobState, experiment: Experiment) -> list[str]:
    """Return the names in the run folder that the trials have written."""
    if state.kind == "sweep":
        names = [layout.BEST, layout.TRIALS, layout.WINNER, layout.NEXT]
        if experiment.sweep.callbacks:
            names.append(layout.TUNE)
        return names
    if experiment.run:
        logs = [layout.output_log(rank) for rank in range(experiment.scaling.workers)]
        return list(dict.fromkeys([layout.BEST, *layout.OF_A_PROGRAM, *logs]))
    if state.folds:
        return [layout.BEST, layout.FOLDS]
    return [layout.BEST, "last", layout.CHECKPOINTS, layout.HISTORY, layout.ARTIFACTS]
