"""Population-based training: after each generation the worst members go on from the best.

Every decision follows from the seed and the job's state, so a resume needs no replay.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from orchestrator.config.experiment import Experiment
from orchestrator.config.space import Dimension, Draw, Space, active_draw
from orchestrator.config.sweep import PbtConfig
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.samplers import sample
from orchestrator.training.contract import Membership

_RATE = "optimizer.lr"
_REPLACED_SHARE = 0.25
_REDRAW_CHANCE = 0.25
_FACTORS = (0.8, 1.25)
"""A key on a log scale is perturbed by one of these factors."""
_STEP = 0.1
"""Any other range is perturbed by this share of its width."""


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
        rate, donors_rate = (params.get(_RATE) for params in (copy.params, copy.donor_params))
        factor: float | None = 1.0
        if rate != donors_rate:
            factor = rate / donors_rate if rate is not None and donors_rate else None
        return Membership(pause_at, copy.step, factor)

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


def _neighbours(dimension: Dimension, place: float) -> Sequence[float]:
    """Return the neighbouring values that the key may take. A choice of names has only itself."""
    if dimension.choice:
        places = list(dimension.places or ())
        if place not in places:  # A resume has taken it away.
            return places
        if not all(type(value) in (int, float) for value in dimension.offered):
            return [place]
        places.sort(key=dimension.value_at)
        index = places.index(int(place))
        return [places[i] for i in (index - 1, index + 1) if 0 <= i < len(places)] or [place]
    assert dimension.bounds
    low, high = dimension.bounds
    if dimension.is_log:
        lower, higher = (place * factor for factor in _FACTORS)
    else:
        lower, higher = place - _STEP * (high - low), place + _STEP * (high - low)
    if dimension.is_whole:
        lower, higher = math.floor(lower), math.ceil(higher)
    within = [min(max(value, low), high) for value in (lower, higher)]
    return [value for value in within if value != place] or [place]


def keys_that_copies_ignore(state: JobState) -> list[str]:
    """Return the keys in which copies differed from their donors, if none has had a score of its own.

    Code that loads an optimizer's state gets the donor's rate back with it.
    """
    keys: set[str] = set()
    alike = 0
    for member in state.searched:
        for copy in member.copies:
            own = _score_after(member, copy.step, state.metric)
            donors = _score_after(state.trials[copy.donor], copy.step, state.metric)
            changed = {key for key in copy.params if copy.params[key] != copy.donor_params.get(key)}
            if own is None or donors is None or not changed:
                continue
            if own != donors:
                return []
            keys |= changed
            alike += 1
    return sorted(keys) if alike > 1 else []


def _score_after(trial: TrialState, step: int, metric: str) -> float | None:
    later = (metrics[metric] for at, metrics in trial.validations(metric) if at > step)
    return next(later, None)
