"""The phases of a trial within one process's turn at a job, and the moves between them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from orchestrator.runs.state import Event
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.replay import Result
from orchestrator.training.contract import Verdict
from orchestrator.worker.protocol import Action


class Phase(Enum):
    BACKLOG = "backlog"
    REPLAYING = "replaying"
    PREPARING = "preparing"
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    LEAVING = "leaving"
    ORPHANED = "orphaned"
    PAUSED = "paused"
    HELD = "held"
    ENDED = "ended"


_OFF_A_SLOT = {Phase.PREPARING, Phase.PAUSED, Phase.HELD, Phase.ENDED}

TRANSITIONS: dict[Phase, set[Phase]] = {
    Phase.BACKLOG: {Phase.REPLAYING, Phase.PREPARING, Phase.ENDED},
    Phase.REPLAYING: {Phase.PREPARING, Phase.PAUSED, Phase.ENDED},
    Phase.PREPARING: {Phase.QUEUED, Phase.PAUSED, Phase.ENDED},
    Phase.QUEUED: {Phase.RUNNING, Phase.PAUSED, Phase.ENDED},
    Phase.RUNNING: {Phase.WAITING, Phase.LEAVING, *_OFF_A_SLOT},
    Phase.WAITING: {Phase.RUNNING, Phase.LEAVING, Phase.ORPHANED, Phase.ENDED},
    Phase.LEAVING: {Phase.WAITING, *_OFF_A_SLOT},
    Phase.ORPHANED: {Phase.PREPARING, Phase.PAUSED, Phase.ENDED},
    Phase.PAUSED: {Phase.PREPARING, Phase.ENDED},
    Phase.HELD: {Phase.ENDED},
    Phase.ENDED: set(),
}
"""docs/architecture.md says what each phase means, and a test holds it to this table."""

ON_A_SLOT = (Phase.RUNNING, Phase.WAITING, Phase.LEAVING)
IN_LINE = (Phase.REPLAYING, Phase.PREPARING, Phase.QUEUED)
"""The phases of a trial that is about to take a slot."""


@dataclass
class Trial:
    record: TrialState
    """The trial's state in the journal."""
    action: Action = "train"
    phase: Phase = Phase.BACKLOG
    slot: int | None = None
    verdict: Verdict = "continue"
    """The latest verdict on the trial. A stop is final."""
    validation: Event | None = None
    """A validation that goes into the journal once it has its verdict."""
    last: Result = field(default_factory=dict)
    """The latest result that the scheduler has been sent."""
    in_search: bool = False
    """The searcher has yet to learn how it ended."""
    in_scheduler: bool = False
    has_started: bool = False
    """Whether it has been on a slot since this process took up the job."""
    declined: bool = False
    """A worker that had run other trials could not import its code."""
    test_losses: int = 0

    @property
    def key(self) -> str:
        return self.record.key


class Trials:
    """The trials that have not ended. Within a phase they keep the order of their arrival."""

    def __init__(self) -> None:
        self._by_key: dict[str, Trial] = {}
        self._by_phase: dict[Phase, dict[str, Trial]] = {phase: {} for phase in Phase}

    def __iter__(self) -> Iterator[Trial]:
        return iter(list(self._by_key.values()))

    def __len__(self) -> int:
        return len(self._by_key)

    def get(self, key: str) -> Trial | None:
        return self._by_key.get(key)

    def add(self, trial: Trial) -> Trial:
        self._by_key[trial.key] = trial
        self._by_phase[trial.phase][trial.key] = trial
        return trial

    def move(self, trial: Trial, phase: Phase) -> None:
        """Change a trial's phase. Nothing else may."""
        assert phase in TRANSITIONS[trial.phase], f"{trial.key}: {trial.phase} to {phase}"
        del self._by_phase[trial.phase][trial.key]
        trial.phase = phase
        if phase is Phase.ENDED:
            del self._by_key[trial.key]
        else:
            self._by_phase[phase][trial.key] = trial

    def first(self, phase: Phase) -> Trial | None:
        return next(iter(self._by_phase[phase].values()), None)

    def within(self, *phases: Phase) -> list[Trial]:
        return [trial for phase in phases for trial in self._by_phase[phase].values()]

    def count(self, *phases: Phase) -> int:
        return sum(len(self._by_phase[phase]) for phase in phases)
