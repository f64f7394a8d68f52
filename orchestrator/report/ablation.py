"""Configurations side by side as mean ± deviation, and what their seeds cannot resolve."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.errors import InputError, some, suggest
from orchestrator.runs.display import held_out_names, is_count_or_speed, show
from orchestrator.runs.groups import Group, Spread, best_first, leading, ties, with_ties
from orchestrator.runs.result import groups_of
from orchestrator.runs.state import JobState

_DIGITS = 4
_MOST_DIGITS = 9
_MOST_LEADERS = 8
_MOST_METRICS = 4
_SMALLEST_FIXED_POINT, _LARGEST_FIXED_POINT = 1e-4, 1e9
_OF_A_FOLD = re.compile(r"fold\d+/")
_VALIDATION = re.compile(r"^(val|valid|validation|eval)(?=[/_])")


@dataclass(frozen=True)
class Ablation:
    groups: list[Group]
    keys: list[str]
    """The searched settings, which a variant's name does not tell."""
    metrics: list[str]
    notes: list[str]

    @property
    def columns(self) -> list[str]:
        return ["name", "runs", *self.keys, *self.metrics]

    def rows(self) -> list[list[str]]:
        scores = [_scores([g.metrics.get(name) for g in self.groups]) for name in self.metrics]
        rows = []
        for index, group in enumerate(self.groups):
            params = [show(group.params.get(key, "")) for key in self.keys]
            rows.append([group.name, _runs(group), *params, *(cells[index] for cells in scores)])
        return rows


def ablation(
    state: JobState, *, best: bool = False, metrics: Sequence[str] = (), everything: bool = False
) -> Ablation:
    """Build the table of all configurations, or of the `best` one of each variant.

    Its columns are the given `metrics`, or else all scores, or `everything` that was reported.
    """
    groups = with_ties(state, groups_of(state))
    shown = leading(state, groups)
    if state.variants and not best:
        names = [group.name for group in shown]
        rank = {trial.number: index for index, trial in enumerate(best_first(state))}
        shown = sorted(groups, key=lambda g: (names.index(g.name), rank[g.configuration]))
    elif best and not state.variants:
        shown = shown[:1]
    reported = dict.fromkeys((name for group in shown for name in group.metrics), 0.0)
    for name in metrics:
        if name not in reported:
            raise InputError(f"--metric: no run has reported {name!r}. {suggest(name, reported)}")
    columns = dict.fromkeys(metrics or [*state.objectives, *held_out_names(reported), *reported])
    if not (metrics or everything):
        columns = dict.fromkeys(name for name in columns if _is_score(state, name))
    return Ablation(shown, _searched_keys(state), list(columns), notes(state, groups))


def overview(state: JobState) -> Ablation | None:
    """Build the short table of the summary and the report, for a sweep with seeds or variants."""
    if not (state.compares_means and state.searched):
        return None
    groups = groups_of(state)
    shown = leading(state, groups)
    if not state.variants:
        shown = shown[:_MOST_LEADERS]
    reported = dict.fromkeys((name for group in shown for name in group.metrics), 0.0)
    test_metric = _test_name(state.metric)
    tested = [test_metric] if test_metric in reported else []
    metrics = list(dict.fromkeys([*state.objectives, *tested, *held_out_names(reported)]))
    return Ablation(shown, _searched_keys(state), metrics[:_MOST_METRICS], notes(state, groups))


def notes(state: JobState, groups: Sequence[Group]) -> list[str]:
    """Say what the means rest on, and which differences may be luck."""
    compared = leading(state, groups)
    repeated = [g for g in compared if len(state.runs_of(state.trials[str(g.configuration)])) > 1]
    if repeated:
        found = _unseeded(state, repeated) or _unresolved(state, groups)
    elif state.seeds > 1:
        found = ["No configuration has a run on a further seed."]
    elif state.folds:
        found = [f"The deviation is over {state.folds} folds, on one seed."]
    else:
        found = ["Each configuration has one run, so any difference may be luck. Set sweep.seeds."]
    if state.status != "finished":
        found.insert(0, "The job is not finished, so runs and test scores may be missing.")
    if state.variants:
        found += _identical(state, compared)
    names = {group.name for group in groups}
    if absent := [name for name in state.variants if name not in names]:
        found.append(f"No run has begun for {some(absent)}.")
    if len(groups) > len(compared):
        found.append("Variants are compared by their best configurations.")
    if partial := [g.name for g in groups if g.status != "completed" and len(g.trials) > 1]:
        listed = some(dict.fromkeys(partial))
        found.append(f"{listed}: not every run completed, and only those that did are in the mean.")
    if any(group.status == "stopped" and len(group.trials) == 1 for group in groups):
        found.append("A run that was stopped had less time to improve, and ranks below whole ones.")
    return found


def _unresolved(state: JobState, groups: Sequence[Group]) -> list[str]:
    names = {group.configuration: group.name for group in groups}
    found = []
    for metric in dict.fromkeys([*state.objectives, _test_name(state.metric)]):
        tied = ties(state, groups, metric)
        pairs, mentioned = [], set()
        for number, others in tied.items():
            mentioned.add(names[number])
            if new := [name for name in others if name not in mentioned]:
                pairs.append(f"{names[number]} cannot be told apart from {', '.join(new)}")
        if pairs:
            found.append(f"In {metric}, with this many seeds, {'; '.join(pairs)}.")
        elif len(tied) > 1:
            what = "between the variants" if state.variants else "from the best"
            if len(tied) < len(leading(state, groups)):
                what += " that could be tested"
            found.append(f"In {metric}, every difference {what} is beyond the seeds' noise.")
    return found


def _unseeded(state: JobState, repeated: Sequence[Group]) -> list[str]:
    deviations = {group.metrics.get(state.metric, {}).get("std") for group in repeated}
    if not state.runs_program or deviations - {None} != {0}:
        return []
    return [
        "All seeds gave the very same score, so they show nothing. Seed the code with trial.seed, "
        "or give its option a value as params.seed."
    ]


def _identical(state: JobState, variants: Sequence[Group]) -> list[str]:
    found = []
    seen: dict[str, Group] = {}
    for group in variants:
        if group.status == "completed" and state.metric in group.metrics:
            scores = {
                name: spread for name, spread in group.metrics.items() if _is_score(state, name)
            }
            twin = seen.setdefault(repr(sorted(scores.items())), group)
            if twin is not group:
                found.append(
                    f"{twin.name} and {group.name} have the very same scores. See whether the "
                    "settings in which they differ have an effect."
                )
    return found


def _test_name(metric: str) -> str:
    return _VALIDATION.sub("test", metric)


def _is_score(state: JobState, name: str) -> bool:
    """Leave out counts and speeds, and what our loop logs of its own course, such as the rate."""
    if name in state.objectives or name == "train/loss":
        return True
    if _OF_A_FOLD.match(name) or is_count_or_speed(name):
        return False
    return state.runs_program or not name.startswith("train/")


def _searched_keys(state: JobState) -> list[str]:
    if state.variants:
        return list(dict.fromkeys(key for trial in state.searched for key in trial.draw))
    return list(dict.fromkeys(key for trial in state.searched for key in trial.params))


def _runs(group: Group) -> str:
    if group.status == "completed":
        return str(group.counted)
    if len(group.trials) == 1:
        return f"1 ({group.status})"
    return f"{group.counted} of {len(group.trials)} ({group.status})"


def _scores(column: Sequence[Spread | None]) -> list[str]:
    """Write the cells of one metric, all with the same number of decimals."""
    pairs = [(cell["mean"], cell["std"]) if cell else (None, None) for cell in column]
    form = _number_format([mean for mean, _ in pairs if mean], [std for _, std in pairs if std])
    cells = []
    for mean, std in pairs:
        if mean is None:
            cells.append("")
        elif std is None:
            cells.append(f"{mean:{form}}")
        else:
            cells.append(f"{mean:{form}} ± {std:{form}}")
    return cells


def _number_format(means: Sequence[float], deviations: Sequence[float]) -> str:
    """Give the smallest mean four digits, and more where a deviation would round to zero."""
    sizes = [abs(mean) for mean in means] or [1.0]
    if not _SMALLEST_FIXED_POINT <= min(sizes) <= max(sizes) < _LARGEST_FIXED_POINT:
        return f".{_DIGITS}g"
    if not deviations and all(mean.is_integer() for mean in means):
        return ".0f"
    power = math.floor(math.log10(min(sizes)))
    decimals = _DIGITS - 1 - power
    if deviations:
        decimals = max(decimals, -math.floor(math.log10(min(deviations))))
    return f".{max(0, min(decimals, _MOST_DIGITS - 1 - power))}f"
