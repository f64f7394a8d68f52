"""What the Tuner's thread knows of the trials: all of it from the controller's messages."""

import queue
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from ray.tune.experiment import Trial

from orchestrator.search.messages import Announce, Decided, EndSearch, Retire, ToScheduler
from orchestrator.search.replay import Result
from orchestrator.training.contract import Verdict

REPEATED = "repeated"
"""Marks the result that ends a trial. Tune needs one, so the last is sent again."""


def name_of(key: str) -> str:
    """Return the name of a trial in Tune, of its folder, and of its relay's queue."""
    return f"trial-{key}"


def final_result(last: Result) -> Result:
    return {"training_iteration": 0, **last, "done": True, REPEATED: True, "time_this_iter_s": 0}


@dataclass(frozen=True)
class Close:
    """The job is ending, whether or not its trials have."""


@dataclass(frozen=True)
class Added:
    """The scheduler knows of the trial."""

    trial: str


@dataclass(frozen=True)
class Idle:
    """`SchedulerIdle`, as things stood after so many messages."""

    messages: int


@dataclass(frozen=True)
class Awaited:
    """A result is in the mailbox, and its worker waits for the verdict."""

    trial: str


ToTuner = ToScheduler | Awaited | Close


class Post(Protocol):
    def __call__(self, item: Any, wait: bool = False) -> None:
        """Post an item to the controller's thread.

        With `wait`, block until that has acted on it.
        """


class NotSaved:
    """Tune copies and pickles what it is given, for a `Tuner.restore` that is never called."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()


class TuneTrials(NotSaved):
    def __init__(
        self,
        messages: queue.SimpleQueue[ToTuner],
        post: Post,
        send_result: Callable[[str, Result], None],
        may_pause: bool,
    ) -> None:
        self._messages, self._post, self._send_result = messages, post, send_result
        self.may_pause = may_pause
        self.announced: deque[Announce] = deque()
        self.keys: dict[str, str] = {}
        """Our key for each of Tune's trial ids."""
        self.open: dict[str, Trial] = {}
        """The trials that Tune has not ended, by our key."""
        self.retired: dict[str, bool] = {}
        """For each retired trial, whether it has failed."""
        self.judged: dict[str, Result] = {}
        """The latest result of each open trial, as the scheduler left it."""
        self.awaited: set[str] = set()
        self.on_message: Callable[[ToScheduler], None] = lambda message: None
        """A scheduler of ours sets this, to get the messages that do not come through a relay."""
        self.search_is_over = self.closing = False
        self._paused: set[str] = set()
        self._slots = 1
        self._received = 0

    def __call__(self, trial: Trial) -> str:
        """Name a trial for Tune. Unlike this object, a bound method would not unpickle."""
        return name_of(self.key_of(trial))

    def key_of(self, trial: Trial) -> str:
        return self.keys[trial.trial_id]

    def receive(self, wait: bool = False) -> None:
        while wait or not self._messages.empty():
            message = self._messages.get()
            wait = False
            self._received += 1
            if isinstance(message, Announce):
                self.announced.append(message)
                self.retired.pop(message.trial, None)
                self._slots = message.slots
            elif isinstance(message, Retire):
                self.retired[message.trial] = message.failed
            elif isinstance(message, Awaited):
                self.awaited.add(message.trial)
            elif isinstance(message, EndSearch | Close):
                self.search_is_over = True
                self.closing = isinstance(message, Close)
            if not isinstance(message, Awaited | Close):
                self.on_message(message)

    @property
    def live(self) -> list[str]:
        """The trials that have a relay, or are getting one."""
        return [key for key, trial in self.open.items() if trial.status != Trial.PAUSED]

    @property
    def most_live(self) -> int:
        """A scheduler that pauses gets a new trial and a paused one beyond the slots."""
        return self._slots + 2 if self.may_pause else self._slots

    def awaits_relay(self) -> bool:
        """Whether a relay is about to be free. Tune would start a new process rather than wait."""
        live = self.live
        return len(live) >= self.most_live and any(key in self.retired for key in live)

    def has_failed(self, trial: Trial) -> bool:
        self.receive()
        return self.retired.get(self.key_of(trial), False)

    def is_abandoned(self, trial: Trial) -> bool:
        """Whether the job ended before the trial did, so that the scheduler is to ignore it."""
        self.receive()
        return self.closing and self.key_of(trial) not in self.retired

    def on_added(self, trial: Trial) -> None:
        self.open[self.key_of(trial)] = trial
        if self.may_pause:
            self._post(Added(self.key_of(trial)))

    def on_started(self, trial: Trial) -> None:
        if (key := self.key_of(trial)) in self._paused:
            self._paused.remove(key)
            self.decide(trial, "continue")

    def notice_pauses(self) -> None:
        """Post the pauses that a scheduler has made, by a verdict or through Tune's controller."""
        if not self.may_pause:
            return
        for key, trial in self.open.items():
            if trial.status == Trial.PAUSED and key not in self._paused:
                self._paused.add(key)
                self.decide(trial, "pause")

    def on_ended(self, trial: Trial, awaiting_result: bool) -> None:
        self.receive()
        key = self.key_of(trial)
        if self.open.pop(key, None) and key not in self.retired and not self.closing:
            if awaiting_result:  # Its relay cannot be used again until it has one.
                self._send_result(key, final_result({}))
            self.decide(trial, "stop")
        self.judged.pop(key, None)

    def decide(self, trial: Trial, verdict: Verdict) -> None:
        """Post a verdict.

        One that frees a relay waits for the controller, whose next trial is to have that relay.
        """
        key = self.key_of(trial)
        result = self.judged.get(key)
        decided = Decided(key, verdict, result["step"] if result else None, result)
        self._post(decided, wait=verdict != "continue" and not self.closing)

    def report_idle(self) -> None:
        self._post(Idle(self._received))

    def post(self, item: Any, wait: bool = False) -> None:
        self._post(item, wait)
