"""Population-based training: after each generation the worst members go on from the best.

Every decision follows from the seed and the job's state, so a resume needs no replay.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from orchestrator.config.experiment import Experiment
from orchestrator.config.space import Dimension, Draw, Space, active_draw
from orchestrator.config.sweep import PbtConfig
from orchestrator.errors import InputError
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import Copy, TrialState
from orchestrator.search.samplers import sample
from orchestrator.training.contract import Membership
from orchestrator.worker.runners import runner_for

_RATE = "optimizer.lr"
_REPLACED_SHARE = 0.25
_REDRAW_CHANCE = 0.25
_FACTORS = (0.8, 1.25)
"""A key on a log scale is perturbed by one of these factors."""
_PERTURBATION_STEP = 0.1
"""Any other range is perturbed by this share of its width."""
_TAKEN_AS_THEY_ARE = (
    *("optimizer.lr", "optimizer.weight_decay", "optimizer.betas"),
    *("train.grad_clip", "train.label_smoothing", "train.huber_delta"),
    *("train.distill.alpha", "train.distill.temperature"),
)
_TAKEN_IF_REAL = re.compile(
    r"optimizer\.(?!initial_accumulator_value$).+"
    r"|train\.(ema_decay|loss\..+)"
    r"|model\..*(dropout|drop_path|drop_rate)\w*"
)


class Replacement(NamedTuple):
    member: TrialState
    donor: TrialState
    draw: Draw


class Pbt:
    def __init__(self, config: PbtConfig, space: Space, seed: int, state: JobState) -> None:
        self._every, self._space, self._seed, self._state = config.every, space, seed, state

    @classmethod
    def of(cls, experiment: Experiment, state: JobState) -> Self | None:
        sweep = experiment.sweep
        if not sweep.pbt or state.kind != "sweep":
            return None
        return cls(sweep.pbt, sweep.space, experiment.seed, state)

    def membership(self, member: TrialState) -> Membership:
        """Return what the member's next attempt needs to know."""
        pause_at = member.last_validation if self.has_done_generation(member) else None
        if not member.copies:
            return Membership(pause_at)
        copy = member.copies[-1]
        return Membership(pause_at, copy.step, _rate_factor(copy))

    def ends_generation(self, member: TrialState, step: int) -> bool:
        """Whether the member is to wait for the others after its validation at `step`."""
        return member.validations_up_to(step) >= (self._state.generation + 1) * self._every

    def has_done_generation(self, member: TrialState) -> bool:
        return self.ends_generation(member, member.last_validation)

    def replacements(self, members: Sequence[TrialState]) -> list[Replacement]:
        """`members` are those whose checkpoints fit their last validations, which rank them.

        Those that have diverged are the worst of all, and each of them is replaced.
        """
        state = self._state
        diverged = [t for t in state.searched if t.status == "diverged" and not t.stop_requested]
        costs = {member.key: self._latest_costs(member) for member in members}
        ranked = sorted(members, key=lambda member: (costs[member.key], member.number))
        costs |= {member.key: state.costs({}) for member in diverged}
        count = max(1, math.floor(len(costs) * _REPLACED_SHARE))
        donors = [donor for donor in ranked[:count] if not self._is_at_the_end(donor)]
        # It may have fallen behind since, but no member has had a better model.
        leader = next(iter(state.ranked()), None)
        others = [member for member in ranked[count:] if member is not leader]
        worst = [*others, *diverged][-max(count, len(diverged)) :]
        found = []
        for member in worst:
            better = [
                donor
                for donor in donors
                if costs[donor.key] < costs[member.key]
                and donor.last_validation >= member.last_validation
            ]
            if better:
                generator = np.random.default_rng([self._seed, member.number, state.generation, 1])
                donor = better[int(generator.integers(len(better)))]
                found.append(Replacement(member, donor, self._perturbed(donor.draw, generator)))
        return found

    def _latest_costs(self, member: TrialState) -> tuple[float, ...]:
        validations = dict(member.validations(self._state.metric))
        return self._state.costs(validations.get(member.last_validation, {}))

    def _is_at_the_end(self, member: TrialState) -> bool:
        """Code that trains by itself may be paused after its last validation."""
        completed = (trial for trial in self._state.searched if trial.status == "completed")
        longest = max((trial.last_validation for trial in completed), default=None)
        return self._state.runs_program and longest == member.last_validation

    def _perturbed(self, draw: Draw, generator: np.random.Generator) -> Draw:
        changed = {}
        for key, dimension in self._space.items():
            if key not in draw or generator.random() < _REDRAW_CHANCE:
                changed[key] = sample(dimension, generator)
            else:
                options = _neighbours(dimension, draw[key])
                changed[key] = options[int(generator.integers(len(options)))]
        return active_draw(self._space, changed)


def _rate_factor(copy: Copy) -> float | None:
    """Return the ratio of a member's learning rate to its donor's, or None if there is none."""
    rate, donors_rate = copy.params.get(_RATE), copy.donor_params.get(_RATE)
    if rate == donors_rate:
        return 1.0
    if rate is None or not donors_rate:
        return None
    return float(rate / donors_rate)


def _neighbours(dimension: Dimension, current: float) -> Sequence[float]:
    """Return the neighbouring values that the key may take. A choice of names has only itself."""
    if dimension.choice:
        places = list(dimension.places or ())
        if current not in places:  # A resume has taken it away.
            return places
        if not all(type(value) in (int, float) for value in dimension.offered):
            return [current]
        places.sort(key=dimension.value_at)
        index = places.index(int(current))
        return [places[i] for i in (index - 1, index + 1) if 0 <= i < len(places)] or [current]
    assert dimension.bounds
    low, high = dimension.bounds
    if dimension.is_log:
        lower, higher = (current * factor for factor in _FACTORS)
    else:
        lower, higher = (
            current - _PERTURBATION_STEP * (high - low),
            current + _PERTURBATION_STEP * (high - low),
        )
    if dimension.is_whole:
        lower, higher = math.floor(lower), math.ceil(higher)
    within = [min(max(value, low), high) for value in (lower, higher)]
    return [value for value in within if value != current] or [current]


def keys_that_copies_ignore(state: JobState) -> list[str]:
    """Return the keys in which copies differed from donors, if none had a score of its own.

    Code that loads an optimizer's state gets the donor's rate back with it.
    """
    keys: set[str] = set()
    alike = 0
    for member in state.searched:
        for copy in member.copies:
            score = _score_after(member, copy.step, state.metric)
            donors_score = _score_after(state.trials[copy.donor], copy.step, state.metric)
            changed = {key for key in copy.params if copy.params[key] != copy.donor_params.get(key)}
            if score is None or donors_score is None or not changed:
                continue
            if score != donors_score:
                return []
            keys |= changed
            alike += 1
    return sorted(keys) if alike > 1 else []


def _score_after(trial: TrialState, step: int, metric: str) -> float | None:
    later = (metrics[metric] for at, metrics in trial.validations(metric) if at > step)
    return next(later, None)


def check_pbt(experiment: Experiment) -> None:
    """Refuse a population whose members could not go on from each other's checkpoints."""
    sweep = experiment.sweep
    if not sweep.pbt:
        return
    if obstacle := _obstacle(experiment):
        raise InputError(f"sweep.scheduler: pbt {obstacle}")
    for key, dimension in sweep.space.items():
        if reason := _why_fixed(key, dimension):
            raise InputError(
                f"sweep.space: pbt cannot change {key}, since a member goes on from another's "
                f"checkpoint. {reason} Give it one value outside the space, or use ASHA."
            )
    for number in range(len(sweep.start_from)):
        _, unswept = sweep.given_for(number)
        if unswept:
            key = next(iter(unswept))
            raise InputError(
                f"sweep.start_from: {key} is not in sweep.space, and the members of a population "
                "differ in nothing else."
            )


def _obstacle(experiment: Experiment) -> str | None:
    if not runner_for(experiment).can_pause:
        return (
            "pauses trials and copies their checkpoints. If your code goes on from a checkpoint "
            "in trial.folder, set `resumable: true`."
        )
    if experiment.run:
        return None
    if experiment.train.keep_checkpoints == 0:
        return "copies checkpoints, and train.keep_checkpoints is 0."
    if experiment.data.folds:
        return "copies one model's checkpoint, and data.folds trains several."
    return None


def _why_fixed(key: str, dimension: Dimension) -> str | None:
    if key.startswith("params."):
        if _is_real(dimension):
            return None
        return "Whole numbers and names may shape your code's, so only real numbers can change."
    if key == "train.precision":
        has_fp16 = "fp16" in dimension.offered
        return "Only a checkpoint of fp16 has a loss scale." if has_fp16 else None
    if key in ("schedule", "schedule.name"):
        names = [_name_of_choice(choice) for choice in dimension.offered]
        is_mixed = "plateau" in names and any(name != "plateau" for name in names)
        return "Only a checkpoint of plateau has its drops so far." if is_mixed else None
    if key.startswith("schedule.") or key in _TAKEN_AS_THEY_ARE:
        return None
    if _TAKEN_IF_REAL.fullmatch(key) and _is_real(dimension):
        return None
    return (
        "That can take another rate, weight decay, momentum, schedule, dropout, clipping or label "
        "smoothing."
    )


def _name_of_choice(choice: object) -> object:
    return choice.get("name") if isinstance(choice, dict) else choice


def _is_real(dimension: Dimension) -> bool:
    if not dimension.choice:
        return not dimension.is_whole
    kinds = set(map(type, dimension.offered))
    return float in kinds and kinds <= {int, float}
