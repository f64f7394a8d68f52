"""A resume with other ranges or choices, or with further `sweep.start_from`.

The trials so far are kept. Their draws are indices into each `choice`, so the job's settings only
ever append to that list, and mark a removed choice as `retired`. Likewise `start_from` only grows.
"""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.config import paths, tree, variables, yaml_io
from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import plain_variables
from orchestrator.config.space import Dimension, fits, named, space_size, without_retired
from orchestrator.errors import InputError, some
from orchestrator.redact import masked
from orchestrator.runs.state import Event, JobState
from orchestrator.search.comparable import refuse_other_targets, refuse_unlike_settings
from orchestrator.search.pbt import check_pbt
from orchestrator.search.start_from import read_start, unswept_for
from orchestrator.storage import Folder
from orchestrator.usercode.snapshot import edited_sources, uncopied_sources

_ANEW = "Start a new sweep, with this folder in sweep.start_from to learn from its trials."


@dataclass
class SearchPlan:
    """What a resume does to a job's search. Making one changes nothing."""

    planned: int
    changed_keys: list[str] = field(default_factory=list)
    further_starts: list[Event] = field(default_factory=list)
    inherited: list[Event] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def is_changed(self) -> bool:
        return bool(self.changed_keys or self.further_starts or self.inherited)


def written_search(experiment: Experiment) -> tree.Tree:
    """Return the `sweep` section as the journal would have it, with its defaults."""
    settings = experiment._json(defaults=True)
    if experiment._variables:
        settings = variables.fill(settings, plain_variables(experiment))
    return dict(settings["sweep"])


def with_earlier_search(settings: tree.Tree, before: Experiment, run: Folder) -> tree.Tree:
    """Add to a resume's settings the choices and the `start_from` that the job has had so far."""
    old, new = written_search(before), written_search(Experiment._expanded(settings))
    space = {key: _merged(key, old["space"].get(key), own) for key, own in new["space"].items()}
    if space != new["space"]:
        settings = tree.assign(settings, "sweep.space", space)

    entries = list(old["start_from"])
    for entry in new["start_from"]:
        stored = masked(entry, paths.START_FROM)
        if stored in old["start_from"]:
            entries[old["start_from"].index(stored)] = entry  # It may have a secret again.
        elif entry not in entries and entry != str(run):  # A sweep knows its own trials.
            entries.append(entry)
    if entries != new["start_from"]:
        settings = tree.assign(settings, paths.START_FROM, entries)
    return settings


def _merged(key: str, old: tree.Tree | None, new: tree.Tree) -> tree.Tree:
    """Give each of the old choices its old index."""
    if not old or "choice" not in old or "choice" not in new or _has_secret(key, old, new):
        return new
    merged = without_retired(new)
    added, retired = list(merged["choice"]), []
    for place, choice in enumerate(old["choice"]):
        equal = [index for index, other in enumerate(added) if _is_same(choice, other)]
        if equal:
            del added[equal[0]]
        else:
            retired.append(place)
    merged["choice"] = [*old["choice"], *added]
    if retired:
        merged["retired"] = retired
    return merged


def _is_same(one: Any, other: Any) -> bool:
    return bool(named(one) == named(other)) and isinstance(one, bool) == isinstance(other, bool)


def _has_secret(key: str, *dimensions: tree.Tree) -> bool:
    setting = f"{tree.SPACE}{key}"
    return any(paths.masked_keys(setting, masked(each, setting)) for each in dimensions)


def may_change_in_sweep(key: str, old: Any, new: Any) -> bool:
    """Whether this module decides about a changed setting. Masked choices cannot be told apart."""
    if key.startswith(tree.SPACE):
        return not _has_secret(key.removeprefix(tree.SPACE), old or {}, new or {})
    return key == paths.START_FROM


def plan_search(state: JobState, after: Experiment, starts_over: bool = False) -> SearchPlan:
    """Raises for a change that the trials so far cannot be part of."""
    if state.kind != "sweep":
        return SearchPlan(planned=1)
    plan = SearchPlan(after.sweep.planned_trials)
    if not state.settings:
        return plan
    before = Experiment._checked(state.settings)
    _plan_space(plan, state, before, after)
    if not starts_over:
        plan.planned = _planned_trials(state, after)
    if len(after.sweep.start_from) > len(before.sweep.start_from):
        _plan_starts(plan, state, before, after)
    for start in [*state.further_starts, *plan.further_starts]:
        if start["trial"] is not None:
            plan.planned = max(plan.planned, start["trial"] + 1)
    return plan


def _planned_trials(state: JobState, experiment: Experiment) -> int:
    """A search that spends a finite space has run its trials outside that space on top."""
    sweep = experiment.sweep
    planned = sweep.planned_trials
    if sweep.variants or sweep.pbt:
        return planned
    if sweep.search not in ("grid", "bayes") or planned != space_size(sweep.space):
        return planned
    if outside := sum(not fits(sweep.space, trial.draw) for trial in state.searched):
        planned = max(planned + outside, len(state.searched))
    is_capped = sweep.search == "bayes" or "trials" in sweep.model_fields_set
    return min(planned, sweep.trials) if is_capped else planned


def _plan_space(plan: SearchPlan, state: JobState, before: Experiment, after: Experiment) -> None:
    old, new = written_search(before)["space"], written_search(after)["space"]
    for key in old | new:
        setting = f"{tree.SPACE}{key}"
        if masked(old.get(key), setting) == masked(new.get(key), setting):
            continue
        if _has_secret(key, old.get(key, {}), new.get(key, {})):
            continue  # It is given again, or else refused like any other setting.
        if problem := _obstacle(
            state, key, before.sweep.space.get(key), after.sweep.space.get(key)
        ):
            raise InputError(f"A resumed sweep cannot change {setting}: {problem}. {_ANEW}")
        plan.changed_keys.append(key)
        shown = yaml_io.dump(without_retired(new[key]), inline=True).strip()
        plan.notices.append(f"From trial {len(state.searched)} on, {key} is drawn from {shown}.")
    outside = [t.key for t in state.searched if not fits(after.sweep.space, t.draw)]
    if plan.changed_keys and outside and after.sweep.variants:
        raise InputError(
            f"{tree.SPACE}{plan.changed_keys[0]} can only be widened beside sweep.variants, so "
            f"that each variant has the same search. It leaves out trial {some(outside)}."
        )
    if plan.changed_keys and outside:
        plan.notices.append(f"Trials outside the new space are kept, and can win: {some(outside)}.")


def _obstacle(
    state: JobState, key: str, old: Dimension | None, new: Dimension | None
) -> str | None:
    if old is None:
        return "it was not swept, and only the ranges and choices of swept keys can change"
    if new is None:
        return "the key would be gone. Give the whole space, or narrow it to one choice"
    if old.when != new.when:
        return "its `when` has to stay as it is"
    if bool(old.choice) != bool(new.choice) or old.is_whole != new.is_whole:
        return f"a {old.kind} cannot become a {new.kind}"
    draws = [t.draw for t in state.searched] + state.first_draws
    draws += [each["draw"] for each in (*state.inherited, *state.further_starts)]
    if new.is_log and any(draw.get(key, 1) <= 0 for draw in draws):
        return f"a trial has a value of 0 or less, for which a {new.kind} has no place"
    return None


def _plan_starts(plan: SearchPlan, state: JobState, before: Experiment, after: Experiment) -> None:
    """Give each further start one of the next trial numbers."""
    start = read_start(after, skip=len(before.sweep.start_from))
    plan.inherited = start["inherited"]
    numbers = [each["trial"] for each in state.further_starts if each["trial"] is not None]
    number = max(len(state.searched), len(state.first_draws), max(numbers, default=-1) + 1)
    tried = [(t.draw, unswept_for(after, state, t.number)) for t in state.searched]
    entries = iter(range(len(before.sweep.given), len(after.sweep.given)))
    for draw in start["first_draws"]:
        entry = next(entries, None)  # Those after the mappings are the best of earlier sweeps.
        settings = (draw, {} if entry is None else after.sweep.given_for(entry)[1])
        if settings in tried:
            plan.further_starts.append({"trial": None, "draw": draw, "entry": entry})
            earlier = tried.index(settings)
            plan.notices.append(f"sweep.start_from: trial {earlier} has those settings already.")
        else:
            plan.further_starts.append({"trial": number, "draw": draw, "entry": entry})
            plan.notices.append(f"Trial {number} tries further settings of sweep.start_from.")
            number += 1


def refuse_unsound_search(
    plan: SearchPlan, state: JobState, after: Experiment, run: Folder, starts_over: bool
) -> None:
    """Make the checks of a new sweep on a changed one. `after` has the code that is to run."""
    if not plan.is_changed:
        return
    if after.sweep.pbt:
        _refuse_for_population(plan, state, after, starts_over)
    elif plan.changed_keys and plan.planned <= len(state.searched) and not starts_over:
        advice = "Raise sweep.trials as well."
        if after.sweep.planned_trials == space_size(after.sweep.space) < after.sweep.trials:
            advice = "All its settings have been tried."
        raise InputError(
            f"{tree.SPACE}{plan.changed_keys[0]} would have no effect, since no trial is left to "
            f"draw after the {len(state.searched)} already begun. {advice}"
        )
    if (added := added_code(after, run)) and not starts_over and (edited := edited_sources(run)):
        raise InputError(
            f"sweep.space cannot take {some(added)} while the job runs on its own copy of "
            f"{some(edited)}, which you have edited since. {_ANEW}"
        )
    spanning = _spanning(Experiment._checked(state.settings), after)
    check_pbt(spanning)
    refuse_unlike_settings(spanning)
    if not after.run:
        refuse_other_targets(spanning)


def _refuse_for_population(
    plan: SearchPlan, state: JobState, after: Experiment, starts_over: bool
) -> None:
    """A population cannot grow. Its members take up another space as they are perturbed."""
    if plan.planned > after.sweep.planned_trials:
        raise InputError(f"sweep.start_from: pbt has no member left to give it to. {_ANEW}")
    has_ended = not state.unfinished and plan.planned <= len(state.searched)
    if has_ended and not starts_over:
        key = f"{tree.SPACE}{plan.changed_keys[0]}" if plan.changed_keys else paths.START_FROM
        raise InputError(f"{key} would have no effect, since the population has ended. {_ANEW}")


def added_code(experiment: Experiment, run: Folder) -> list[str]:
    """List the source files that further choices name, and of which the run has no copy yet."""
    if experiment.run:
        return []
    return uncopied_sources([experiment.sweep.space, experiment.sweep.start_from], run)


def _spanning(before: Experiment, after: Experiment) -> Experiment:
    """Widen the space to hold the earlier trials too, since all of them are ranked together."""
    space = {}
    for key, new in after.sweep.space.items():
        bounds = [*(before.sweep.space[key].bounds or ()), *(new.bounds or ())]
        changes = {new.kind: (min(bounds), max(bounds))} if bounds else {"retired": None}
        space[key] = new.model_copy(update=changes)
    return after.model_copy(update={"sweep": after.sweep.model_copy(update={"space": space})})
