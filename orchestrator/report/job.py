"""A job as the parts of the report see it."""

from dataclasses import dataclass
from functools import cached_property

from orchestrator.config.sweep import SweepConfig
from orchestrator.runs import layout
from orchestrator.runs.display import show
from orchestrator.runs.result import all_metrics
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.storage import Folder


@dataclass(frozen=True)
class JobView:
    state: JobState
    run: Folder

    @property
    def is_sweep(self) -> bool:
        return self.state.kind == "sweep"

    @property
    def unit(self) -> str:
        """What a step is called. Code that trains by itself may count anything."""
        return "step" if self.state.runs_program else "update"

    @cached_property
    def sweep(self) -> SweepConfig:
        """The sweep's settings, which are empty for a single run: that ignores its section."""
        if not self.is_sweep:
            return SweepConfig(space={}, asha=False)
        return SweepConfig.model_validate(self.state.settings.get("sweep", {}))

    @cached_property
    def ranked(self) -> list[TrialState]:
        return self.state.ranked()

    @cached_property
    def order(self) -> list[TrialState]:
        """All the search's trials: by rank, and then those without a score."""
        ranked_keys = {trial.key for trial in self.ranked}
        return self.ranked + [
            trial for trial in self.state.searched if trial.key not in ranked_keys
        ]

    @cached_property
    def layered(self) -> list[TrialState]:
        """The trials in the order to draw them, so that the better lie on top."""
        worst_first = self.order[::-1]
        return sorted(worst_first, key=lambda trial: self.style(trial) == "winner")

    @cached_property
    def best(self) -> TrialState | None:
        return self.state.best

    @property
    def main_trial(self) -> TrialState | None:
        """A sweep's best trial, or a single run's only one, even if that has failed."""
        return self.best if self.is_sweep else next(iter(self.order), None)

    @cached_property
    def scores(self) -> dict[str, float]:
        """The metrics of the best trial's best validation, and all that it reported besides."""
        return all_metrics(self.state, self.best) if self.best else {}

    def folder(self, trial: TrialState) -> Folder:
        return layout.trial_folder(self.run, self.state.kind, trial.key)

    def style(self, trial: TrialState) -> str:
        return "winner" if self.best and trial.number == self.best.number else trial.status

    def tip(self, trial: TrialState) -> str:
        score = trial.score(self.state.metric)
        name = f"Trial {trial.key} ({trial.variant})" if trial.variant else f"Trial {trial.key}"
        return f"{name}, {trial.status}" + ("" if score is None else f": {show(score)}")
