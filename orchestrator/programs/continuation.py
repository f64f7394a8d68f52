"""Seeing that `resumable` code goes on after a pause, and does not start over."""

import itertools

from orchestrator.errors import InputError
from orchestrator.programs.contract import Program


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
