"""The way into a job, new or resumed. Ray is imported last, so that mistakes fail fast."""

import contextlib
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from orchestrator.cluster.local_ray import early_fork_server
from orchestrator.config import overrides as overriding
from orchestrator.config.experiment import Experiment
from orchestrator.config.references import describe
from orchestrator.errors import InputError, RunError, StorageError
from orchestrator.failure import Failure
from orchestrator.jobs import baselines, resuming
from orchestrator.jobs.code_changes import plan_code, refuse_other_objects
from orchestrator.jobs.lengthening import lengthening
from orchestrator.jobs.preflight import preflight
from orchestrator.jobs.search_changes import plan_search, refuse_unsound_search
from orchestrator.jobs.variables import refuse_changed_variables
from orchestrator.runs import journal, layout, lock, permissions, stop_requests
from orchestrator.runs.folders import claimed_folder, clear_false_start, refuse_taken
from orchestrator.runs.journal import read_state
from orchestrator.runs.result import Result
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder
from orchestrator.tracking import mirror
from orchestrator.tracking.uri import tracking_uri

Location = str | os.PathLike[str]


@contextlib.contextmanager
def _locked(run: Folder) -> Iterator[Callable[[], None]]:
    try:
        with permissions.private_files(run), lock.drive(run) as confirm:
            stop_requests.clear(run)
            yield confirm
    except OSError as error:
        if Failure.of(error).cause != "storage":
            raise
        raise StorageError.of(error, f"Cannot write in {run}") from None


def start_job(
    kind: str,
    experiment: Experiment,
    out: Location | None,
    address: str | None,
    quiet: bool,
    in_process: bool = False,
    priority: int = 0,
) -> Result:
    if not isinstance(experiment, Experiment):
        raise InputError(f"{kind} takes an Experiment; make one with Experiment.from_file(...).")
    _refuse_options(address, priority, in_process)
    if out is not None:
        refuse_taken(Folder.at(out), _further_names(experiment, kind))
    uri = tracking_uri(experiment.tracking)  # refuses a bad one before a folder is made
    _refuse_what_needs_ray(experiment, kind, in_process)
    with contextlib.nullcontext() if in_process else early_fork_server(address):
        # These import in processes of their own, while the checks import torch in this one.
        if uri:
            mirror.warm_up(uri)
        baselines.warm_up(experiment)
        return _start(kind, preflight(experiment, kind), out, address, quiet, in_process, priority)


def _start(
    kind: str,
    experiment: Experiment,
    out: Location | None,
    address: str | None,
    quiet: bool,
    in_process: bool,
    priority: int,
) -> Result:
    from orchestrator.jobs.job import Job

    with claimed_folder(out, experiment.name) as run, _locked(run) as confirm:
        refuse_taken(run)
        clear_false_start(run)
        try:
            uri = tracking_uri(experiment.tracking, run)
            job = Job(experiment, run, JobState(kind=kind), uri, confirm)
            return job.run(address, quiet, in_process, priority)
        except (OSError, StorageError) as error:
            if not run.local or any((run / journal.FOLDER).sizes().values()):
                raise
            for name in (journal.FOLDER, *layout.OURS):  # There is nothing to resume.
                run.remove(name)
            advice = "Free some space, and run the command again."
            raise RunError(f"Cannot write in {run}, so no job has begun. {advice}") from error


def _further_names(experiment: Experiment, kind: str) -> list[str]:
    """Return the names that this job writes in its folder, besides those that any job may."""
    if kind == "sweep":
        return [layout.TUNE] if experiment.sweep.callbacks else []
    if experiment.run:
        return list(layout.OF_A_PROGRAM)
    return [layout.FOLDS if experiment.data.folds else layout.ARTIFACTS]


def start_or_resume(
    kind: str,
    experiment: Experiment,
    out: Location | None,
    address: str | None,
    quiet: bool,
    in_process: bool = False,
    priority: int = 0,
) -> Result:
    """Start the job in `out`, or resume it if it has begun. This is `--resume`."""
    if out is None:
        raise InputError("--resume needs --out, the folder in which to look for the job.")
    if not journal.has_begun(run := Folder.at(out)):
        return start_job(kind, experiment, out, address, quiet, in_process, priority)

    def restated(state: JobState) -> Experiment:
        if state.kind != kind:
            raise InputError(
                f"--resume: the job in {run} was started by `{state.kind}`, and this is `{kind}`. "
                "Choose another --out."
            )
        return resuming.restated_experiment(state, run, experiment)

    return _resume(run, restated, address, quiet, in_process, priority)


def _refuse_options(address: str | None, priority: int, in_process: bool) -> None:
    if isinstance(priority, bool) or not isinstance(priority, int):
        raise InputError(f"priority must be a whole number, not {priority!r}.")
    if priority and in_process:
        raise InputError("--priority would have no effect: --in-process joins no queue.")
    if address and in_process:
        raise InputError("--address would have no effect: --in-process uses no Ray.")


def _refuse_what_needs_ray(experiment: Experiment, kind: str, in_process: bool) -> None:
    """Refuse Tune's schedulers and callbacks in process, since they need a Tuner's trials."""
    if not in_process or kind != "sweep":
        return
    sweep = experiment.sweep
    components = [("sweep.callbacks", callback) for callback in sweep.callbacks]
    if sweep.tune_scheduler:
        components.insert(0, ("sweep.scheduler", sweep.tune_scheduler))
    if components:
        key, component = components[0]
        raise InputError(
            f"{key}: {describe(component.name)} needs Ray Tune's Tuner, and --in-process uses no "
            "Ray. Leave out one of the two."
        )


def resume(
    directory: Location,
    overrides: Iterable[str] = (),
    *,
    address: str | None = None,
    quiet: bool = False,
    model: Callable[..., Any] | None = None,
    data: Any = None,
    run: Callable[..., Any] | None = None,
    in_process: bool = False,
    priority: int = 0,
) -> Result:
    """Continue an interrupted job, or extend one with `sweep.trials=N` or `train.epochs=N`.

    A sweep also takes other ranges or choices for its keys, and further `sweep.start_from`.
    A job that was given Python objects needs them again: `model` is the class, and `data` the
    training data or a mapping with `train`, `validation` and `test`. `run` is the function.
    """
    folder = Folder.at(directory)
    splits = data if isinstance(data, Mapping) else {"train": data}
    objects: dict[str, Any] = {"model.name": model, "run": run}
    for split, rows in splits.items():
        objects[f"data.{split}"] = rows
    given = {key: value for key, value in objects.items() if value is not None}

    needed, spare = resuming.split_objects(read_state(folder), given) if given else ({}, {})
    overrides = list(overrides)

    def continued(state: JobState) -> Experiment:
        return resuming.continued_experiment(state, folder, overrides, needed)

    restated = [key for key, _ in overriding.parse(overrides)]
    return _resume(folder, continued, address, quiet, in_process, priority, spare, restated)


def _resume(
    run: Folder,
    experiment_of: Callable[[JobState], Experiment],
    address: str | None,
    quiet: bool,
    in_process: bool,
    priority: int,
    spare_objects: Mapping[str, Any] | None = None,
    overridden: Container[str] = (),
) -> Result:
    """Check and run a resume. Nothing in the folder changes until every check has passed.

    A variable in a setting that is `overridden` may have another value than it had.
    """
    _refuse_options(address, priority, in_process)
    read_state(run)  # before the lock makes a folder of a misspelt name
    with _locked(run) as confirm:
        state = read_state(run)
        experiment = experiment_of(state)
        _refuse_what_needs_ray(experiment, state.kind, in_process)
        refuse_changed_variables(
            state, experiment, lambda key: key in overridden or resuming.may_change(key)
        )
        uri = resuming.continued_tracking_uri(state, experiment, run)
        code = plan_code(state, experiment, run)
        checked = preflight(code.located, state.kind, format=state.format, new=False)
        experiment._spelling = code.located._spelling = checked._spelling
        refuse_other_objects(code.located, spare_objects or {})
        resuming.refuse_changed_data(state, code.located)
        if not code.starts_over:
            resuming.refuse_changed_pretrained(state, experiment, run)
        lengthening(state, experiment, run)
        search = plan_search(state, experiment)
        refuse_unsound_search(search, state, code.located, run, code.starts_over)
        from orchestrator.jobs.job import Job

        job = Job(experiment, run, state, uri, confirm, code)
        return job.run(address, quiet, in_process, priority)
