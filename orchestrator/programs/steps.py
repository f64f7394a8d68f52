"""The journal's steps, which only rise, and the code's, which may start again or start over."""

import itertools

from orchestrator.errors import InputError
from orchestrator.programs.contract import Program


class Steps:
    """Each time that the code's count starts again is a lap, which is put after the one before."""

    def __init__(self, metric: str, start: int = 0) -> None:
        """`start` is the step that the code is known to go on from."""
        self._metric, self._start = metric, start
        self.latest: dict[str, int] = {}
        """The journal's step of each metric, in this attempt."""
        self._given: dict[str, int] = {}
        """The code's step of each metric, in that metric's lap."""
        self._laps: dict[str, int] = {}
        self._offsets = [0]
        self._lap = 0
        """The lap of the current fit."""

    def given(self, name: str) -> int | None:
        return self._given.get(name) if self._laps.get(name, 0) >= self._lap else None

    def start_again(self) -> None:
        """Begin a new lap, for a fit with a count of its own."""
        self._lap += 1

    def of_validation(self, given: int | None) -> int:
        previous = self.latest.get(self._metric)
        if given is None:
            return self._start + 1 if previous is None else previous + 1
        step = self._journal_step(self._metric, given, self._lap)
        return step if previous is None else max(step, previous + 1)

    def of_other(self, name: str, given: int | None) -> int:
        validated = self.latest.get(self._metric, 0)
        if given is None:
            return max(self.latest.get(name, self._start) + 1, validated)
        previous = self.given(name)
        lap = max(self._laps.get(name, 0), self._lap)
        if previous is not None and given < previous:
            lap += 1
        step = self._journal_step(name, given, lap)
        if lap == self._lap and given == self.given(self._metric):
            return validated  # That may have been moved on, to keep the steps rising.
        return step

    def _journal_step(self, name: str, given: int, lap: int) -> int:
        self._given[name], self._laps[name] = given, lap
        while len(self._offsets) <= lap:
            highest = max(self.latest.values(), default=0)
            self._offsets.append(highest + 1 if given == 0 else highest)
        return self._offsets[lap] + given


class StartedOver(InputError):
    ends_job = True

    def __init__(self, sign: str) -> None:
        super().__init__(
            f"resumable: the code started over after a pause: {sign}. Have it save a checkpoint "
            "in trial.folder at each validation and load that when it starts, or remove "
            "`resumable`."
        )


class Continuation:
    """Compares the validations of an attempt that follows a pause with those from before."""

    def __init__(self, program: Program, has_files: bool) -> None:
        if not has_files:
            raise StartedOver("it had left no file to go on from")
        self._steps = [step for step, _ in program.earlier]
        scores = (metrics[program.metric] for step, metrics in program.earlier if step)
        self._earlier_scores = [score for score, _ in itertools.groupby(scores)]
        self._scores: list[float] = []
        self._has_given_a_step = False
        self._validated_untrained = False

    @property
    def is_in_doubt(self) -> bool:
        """Whether the code repeated its first score, which is a plateau or a new start."""
        return len(self._scores) == 1 and self._scores == self._earlier_scores[:1]

    def saw_step_zero(self) -> None:
        self._validated_untrained = True

    def check(self, step: int | None, score: float) -> None:
        if step is None:
            self._check_score(score)
        elif not self._has_given_a_step:
            self._has_given_a_step = True
            self._check_first_step(step)

    def _check_first_step(self, step: int) -> None:
        # Code that validates before it trains, as nanoGPT does, does so after loading too.
        if self._steps[0] == 0 and not self._validated_untrained:
            return
        trained = [earlier for earlier in self._steps if earlier]
        if trained and step <= trained[0]:
            raise StartedOver(f"it had come to step {trained[-1]}, and then reported step {step}")

    def _check_score(self, score: float) -> None:
        if not self._scores or self._scores[-1] != score:
            self._scores.append(score)
        if len(self._scores) == 2 and self._scores == self._earlier_scores[:2]:
            raise StartedOver("it reported its first scores again")
