"""What the controller asks of whatever draws a sweep's trials."""

from orchestrator.config.space import Draw
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.replay import Result


class Searcher:
    """As it stands it is that of a single run, which has nothing to vary."""

    def suggest(self) -> Draw | None:
        """For the search's next trial. None means "not now"."""
        return {}

    def on_result(self, trial: TrialState, result: Result) -> None:
        pass

    def on_complete(self, trial: TrialState, last: Result, failed: bool) -> None:
        pass

    def call_hook(self, hook: str, trial: TrialState) -> None:
        pass
