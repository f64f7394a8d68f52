"""A sweep's scheduler where there is no Tuner: our ASHA, or none."""

from orchestrator.config.sweep import SweepConfig
from orchestrator.runs.state import JobState
from orchestrator.search.asha import Asha
from orchestrator.search.messages import Announce, Decided, FromScheduler, Report, ToScheduler
from orchestrator.search.replay import Replay


class LocalScheduler:
    def __init__(self, sweep: SweepConfig, state: JobState, replay: Replay) -> None:
        self._asha = Asha(sweep.asha, state.objectives, replay.results) if sweep.asha else None

    def answer(self, command: ToScheduler) -> list[FromScheduler]:
        if isinstance(command, Announce) and command.earlier:
            return [Decided(command.trial, "continue", command.earlier[-1]["step"])]
        if not isinstance(command, Report):
            return []
        proceeds = not self._asha or self._asha.lets_continue(command.trial, command.result)
        return [Decided(command.trial, "continue" if proceeds else "stop", command.result["step"])]
