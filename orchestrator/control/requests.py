"""What a trial's workers are asked to do, and the data and files that they need for it."""

from typing import Any

from orchestrator.checkpoint.model_folder import fold_name
from orchestrator.config.data import OBJECT_PREFIX
from orchestrator.config.experiment import Experiment
from orchestrator.config.sweep import SweepConfig
from orchestrator.control.backend import JobContext
from orchestrator.control.commands import DiscardFiles, StartTrial
from orchestrator.control.datasets import Datasets, Ready
from orchestrator.control.events import DataFailed, DataReady, Event
from orchestrator.errors import StorageError
from orchestrator.failure import Failure
from orchestrator.runs import layout
from orchestrator.runs.state import JobState, repeat_seed
from orchestrator.runs.trial_state import Copy, TrialState
from orchestrator.search.idle_keys import untried_rivals
from orchestrator.search.pbt import Pbt
from orchestrator.storage import Folder
from orchestrator.training.contract import Membership
from orchestrator.training.plan import work_on_one_graph
from orchestrator.worker.protocol import TrialRequest
from orchestrator.worker.runners import runner_for

_SHAPE_THE_DATA = ("data", "train.distill", "train.init_from", "model.pretrained")
_COPY_MARKER = "copied.json"
"""This file in a member's folder names the generation of its last complete copy."""


class Requests:
    def __init__(self, job: JobContext, datasets: Datasets) -> None:
        experiment = self._experiment = job.experiment
        self._planner, self._state = job.planner, job.journal.state
        self._run, self._datasets = job.run, datasets
        self._has_data = runner_for(experiment).has_data
        swept = experiment.sweep.varied_keys if self._state.kind == "sweep" else []
        self._data_varies = any(key.startswith(_SHAPE_THE_DATA) for key in swept)
        self._workers_sweep = _sweep_for_workers(experiment, self._state)
        self._pbt, self._copies = Pbt.of(experiment, self._state), Copies(self._state, job.run)
        self._tried_rivals = False
        self._preparing: dict[str | None, Experiment | None] = {}
        self._prepared: dict[str, tuple[Experiment, Ready | None]] = {}

    def prepare(self, trial: str | None) -> None:
        self._preparing[trial] = None

    def discard(self, command: DiscardFiles) -> None:
        folder = layout.trial_folder(self._run, self._state.kind, command.trial)
        names = [layout.CHECKPOINTS]
        if command.model_too:
            names += [layout.HISTORY, layout.BEST]
        model_folders = [folder]
        if self._state.folds:
            model_folders = [folder / layout.FOLDS / fold_name(i) for i in range(self._state.folds)]
        for model_folder in model_folders:
            for name in names:
                model_folder.remove(name)

    def poll(self) -> list[Event]:
        """Return an event for each finished preparation.

        Raise for a fault in the data that every trial needs, as that ends the job.
        """
        events: list[Event] = []
        for key in list(self._preparing):
            try:
                if not self._is_prepared(key):
                    continue
                events.append(DataReady(key))
            except Exception as error:  # of this trial's own settings or data
                if key is None:
                    raise
                events.append(DataFailed(key, Failure.of(error)))
            del self._preparing[key]
        return events

    def _is_prepared(self, key: str | None) -> bool:
        if key is None:
            if not self._has_data or self._data_varies:
                return True
            return self._datasets.get(self._experiment, None) is not None
        experiment = self._preparing[key] or self._planner.experiment_for(self._state.trials[key])
        self._preparing[key] = experiment
        data = self._datasets.get(experiment, key) if self._has_data else None
        if self._has_data and not data:
            return False
        self._prepared[key] = experiment, data
        return True

    def build(self, start: StartTrial) -> tuple[TrialRequest, Ready | None]:
        self._copies.make_outstanding()
        trial = self._state.trials[start.trial]
        experiment, data = self._prepared.pop(trial.key)
        # Only once, since it may be what has made the first try fail.
        tries_rivals = start.action == "test" and not self._tried_rivals
        if tries_rivals:
            self._tried_rivals = True
        request = TrialRequest(
            action=start.action,
            experiment=self._for_workers(experiment, trial),
            folder=layout.trial_folder(self._run, self._state.kind, trial.key),
            run=self._run,
            data_key=data.key if data else "",
            earlier=trial.validations(self._state.metric),
            rungs=start.rungs,
            membership=self._pbt.membership(trial) if self._pbt else Membership(),
            rivals=untried_rivals(self._state, experiment, trial) if tries_rivals else {},
        )
        return request, data

    def _for_workers(self, experiment: Experiment, trial: TrialState) -> Experiment:
        changes: dict[str, Any] = {
            "seed": self._planner.seed_for(trial),
            "sweep": self._workers_sweep,
        }
        if not self._has_data:
            changes["params"] = _repeat_params(experiment.params, trial.repeat)
        else:  # Frames stay behind: the workers get their rows from the prepared data.
            sources = experiment.data.sources()
            objects = [split for split, source in sources.items() if not isinstance(source, str)]
            changes["data"] = experiment.data.model_copy(
                update=dict.fromkeys(objects, OBJECT_PREFIX)
            )
        return experiment.model_copy(update=changes)


def _sweep_for_workers(experiment: Experiment, state: JobState) -> SweepConfig:
    """Return the part of `sweep` that a worker needs: the ranking, and the work on one graph."""
    objectives = state.objectives
    ranking = {"metric": list(objectives), "mode": list(objectives.values()), "space": {}}
    work = work_on_one_graph(experiment.sweep) if state.kind == "sweep" else {}
    return SweepConfig.model_validate(ranking).model_copy(update=work)


def _repeat_params(params: dict[str, Any], repeat: int) -> dict[str, Any]:
    """Code that seeds itself from `seed` gets a fresh one for each repeat."""
    if not repeat or type(params.get("seed")) is not int:
        return params
    return params | {"seed": repeat_seed(params["seed"], repeat)}


class Copies:
    """Copies each donor's checkpoint to the member of a population that goes on from it.

    A copy is in the journal before it is made, and is made before any member trains on.
    So after a kill it is either marked as whole, or its donor is as it was.
    """

    def __init__(self, state: JobState, run: Folder) -> None:
        self._state, self._run = state, run
        self._generation = 0
        """All copies up to this generation are known to be made."""

    def make_outstanding(self) -> None:
        if self._generation == self._state.generation:
            return
        for member in self._state.unfinished.values():
            if member.copies and member.copies[-1].generation == self._state.generation:
                folder = layout.trial_folder(self._run, "sweep", member.key)
                try:
                    self._make(member.copies[-1], folder)
                except OSError as error:
                    raise StorageError.of(error, f"Cannot copy a checkpoint to {folder}") from error
        self._generation = self._state.generation

    def _make(self, copy: Copy, target: Folder) -> None:
        if target.exists(_COPY_MARKER) and target.read_json(_COPY_MARKER) == copy.generation:
            return
        donor = layout.trial_folder(self._run, "sweep", copy.donor)
        if self._state.runs_program:
            replaced = [layout.AT_BEST, layout.AT_BEST_INDEX]
            folders, files = [layout.FILES, layout.WRITTEN_FILES], [layout.PAUSED]
        else:
            replaced = [layout.BEST, layout.CHECKPOINTS]
            newest = sorted((donor / layout.CHECKPOINTS).folders())[-1:]
            folders = [f"{layout.CHECKPOINTS}/{name}" for name in newest]
            files = [layout.HISTORY]
        for name in (*replaced, *folders, *files):
            target.remove(name)
        names = [f"{part}/{name}" for part in folders for name in (donor / part).files_and_links()]
        names += [name for name in files if donor.exists(name)]
        donor.copy_together(names, target)
        target.sync()
        target.write_json(_COPY_MARKER, copy.generation)
