"""What a trial's workers are asked to do, and the data that they need for it."""

from typing import Any

from orchestrator.checkpoint.model_folder import fold_name
from orchestrator.config.data import OBJECT_PREFIX
from orchestrator.config.experiment import Experiment
from orchestrator.config.sweep import SweepConfig
from orchestrator.control.commands import DiscardFiles, StartTrial
from orchestrator.control.context import JobContext
from orchestrator.control.copies import Copies
from orchestrator.control.datasets import Datasets, Ready
from orchestrator.control.events import DataFailed, DataReady, Event
from orchestrator.failure import Failure
from orchestrator.runs import layout
from orchestrator.runs.state import repeat_seed
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.idle_keys import untried_rivals
from orchestrator.search.pbt import Pbt
from orchestrator.training.contract import Membership
from orchestrator.training.plan import work_on_one_graph
from orchestrator.worker.protocol import TrialRequest
from orchestrator.worker.runners import runner_for

_SHAPE_THE_DATA = ("data", "train.distill", "train.init_from", "model.pretrained")


class Requests:
    def __init__(self, job: JobContext, datasets: Datasets) -> None:
        experiment = self._experiment = job.experiment
        self._planner, self._state = job.planner, job.journal.state
        self._run, self._datasets = job.run, datasets
        self._has_data = runner_for(experiment).has_data
        swept = experiment.sweep.varied_keys if self._state.kind == "sweep" else []
        self._data_varies = any(key.startswith(_SHAPE_THE_DATA) for key in swept)
        objectives = self._state.objectives
        ranking = {"metric": list(objectives), "mode": list(objectives.values()), "space": {}}
        work = work_on_one_graph(experiment.sweep) if self._state.kind == "sweep" else {}
        self._ranking = SweepConfig.model_validate(ranking).model_copy(update=work)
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
        places = [folder]
        if self._state.folds:
            places = [folder / layout.FOLDS / fold_name(i) for i in range(self._state.folds)]
        for place in places:
            for name in names:
                place.remove(name)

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
            common = self._has_data and not self._data_varies
            return not common or self._datasets.get(self._experiment, None) is not None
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
        self._tried_rivals |= tries_rivals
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
        changes: dict[str, Any] = {"seed": self._planner.seed_for(trial), "sweep": self._ranking}
        if not self._has_data:
            changes["params"] = repeat_params(experiment.params, trial.repeat)
        else:  # Frames stay behind: the workers get their rows from the prepared data.
            sources = experiment.data.sources()
            objects = [split for split, source in sources.items() if not isinstance(source, str)]
            changes["data"] = experiment.data.model_copy(
                update=dict.fromkeys(objects, OBJECT_PREFIX)
            )
        return experiment.model_copy(update=changes)


def repeat_params(params: dict[str, Any], repeat: int) -> dict[str, Any]:
    """Code that seeds itself from `seed` gets a fresh one for each repeat."""
    seeded = repeat and type(params.get("seed")) is int
    return params | {"seed": repeat_seed(params["seed"], repeat)} if seeded else params
