"""What the controller asks of whatever draws a sweep's trials."""

from orchestrator.config.space import Draw
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.replay import Result


class Searcher:
    """The base of all searchers. By itself it serves a single run, which has nothing to vary."""

    def suggest(self) -> Draw | None:
        """Return the draw of the search's next trial. None means "not now"."""
        return {}

    def on_result(self, trial: TrialState, result: Result) -> None:
        pass

    def on_complete(self, trial: TrialState, last: Result, failed: bool) -> None:
        pass

    def call_hook(self, hook: str, trial: TrialState) -> None:
        pass
