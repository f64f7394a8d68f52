"""From profiles and settings to an encoder."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.data.columns import checks, kinds
from orchestrator.data.columns.dates import DAY, serial_seconds
from orchestrator.data.columns.encoder import TableEncoder
from orchestrator.data.columns.features import (
    Category,
    Date,
    Feature,
    Number,
    Ordinal,
    Scaled,
    Vector,
)
from orchestrator.data.columns.keys import looser_key
from orchestrator.data.columns.profile import ColumnProfile, Profile
from orchestrator.data.columns.statistics import MAX_DISTINCT, Moments
from orchestrator.data.columns.targets import Target, fit_target
from orchestrator.data.io.names import match_column
from orchestrator.errors import DataSettingError, InputError

COMMON_CATEGORIES = 256
"""How many of a column's values get a one-hot input, unless `data.categorical` names the column."""


@dataclass(frozen=True)
class ColumnSpec:
    targets: Sequence[str] = ()
    features: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    normalize: bool = True
    problem: str | None = None
    numeric_only: bool = False
    """A series sets this: only numbers are inputs, and they include the targets."""
    ordinal: bool = False


@dataclass
class _Choice:
    feature: Feature | None
    description: str
    notes: list[str] = field(default_factory=list)


def fit(whole: Profile, train: Profile, spec: ColumnSpec) -> TableEncoder:
    """Fit an encoder. All rows decide the types, and the training rows decide the rest."""
    if train.rows == 0:
        raise InputError("There are no training rows.")
    spec = _matched(spec, list(whole.columns))
    targets = _fit_targets(whole, train, spec)
    choices = {}
    for name in whole.columns if spec.features is None else spec.features:
        if name not in spec.ignore and (spec.numeric_only or name not in targets):
            choices[name] = _choose(name, whole, train, spec)
    inputs = [choice.feature for choice in choices.values() if choice.feature]
    if not inputs:
        message = "No column is left as an input."
        for name in list(choices)[:5]:
            message += f" {name!r} is {choices[name].description}."
        raise InputError(message)

    encoder = _encoder_of_targets(targets)
    descriptions = dict.fromkeys(whole.columns, "ignored")
    notes = list(encoder.notes)
    for name, choice in choices.items():
        descriptions[name] = choice.description
        notes += choice.notes
    descriptions.update(encoder.descriptions)
    marker_notes = _check_numbers([*inputs, *encoder.scales], whole)
    return replace(
        encoder,
        inputs=inputs,
        notes=[*whole.all_notes, *_shortened(marker_notes), *_shortened(notes)],
        descriptions=list(descriptions.items()),
    )


def fit_targets_alone(whole: Profile, train: Profile, spec: ColumnSpec) -> TableEncoder:
    """Fit an encoder without inputs, for rows whose inputs are not columns of numbers."""
    spec = _matched(ColumnSpec(spec.targets, problem=spec.problem), list(whole.columns))
    encoder = _encoder_of_targets(_fit_targets(whole, train, spec))
    marker_notes = _check_numbers(encoder.scales, whole)
    return replace(encoder, notes=[*whole.all_notes, *marker_notes, *encoder.notes])


def _encoder_of_targets(targets: Mapping[str, Target]) -> TableEncoder:
    return TableEncoder(
        inputs=[],
        targets=list(targets),
        classes=next((target.classes for target in targets.values()), ()),
        scales=[target.scale for target in targets.values() if target.scale],
        notes=[note for target in targets.values() for note in target.notes],
        descriptions=[(name, target.description) for name, target in targets.items()],
    )


def _check_numbers(features: Sequence[Feature], whole: Profile) -> list[str]:
    names = [feature.name for feature in features if isinstance(feature, Number)]
    return checks.check_numbers({name: whole.columns[name] for name in names})


def _matched(spec: ColumnSpec, columns: list[str]) -> ColumnSpec:
    """Spell the settings' names as the table does, and refuse settings that conflict."""

    def match(names: Sequence[str], key: str) -> list[str]:
        return list(dict.fromkeys(match_column(name, columns, f"data.{key}") for name in names))

    targets, ignore = match(spec.targets, "target"), match(spec.ignore, "ignore")
    features = None if spec.features is None else match(spec.features, "features")
    categorical = match(spec.categorical, "categorical")
    for name in targets:
        if name in (features or ()) and not spec.numeric_only:
            raise DataSettingError(
                f"data.features: {name!r} is the target, so it cannot be an input."
            )
    for name in categorical:
        if name in targets:
            raise DataSettingError(
                f"data.categorical: {name!r} is the target. Set data.problem instead."
            )
        if name in ignore or name not in (features or columns):
            raise DataSettingError(f"data.categorical: {name!r} is not among the inputs.")
    return replace(spec, targets=targets, features=features, ignore=ignore, categorical=categorical)


def _fit_targets(whole: Profile, train: Profile, spec: ColumnSpec) -> dict[str, Target]:
    if len(spec.targets) > 1 and spec.problem == "classification":
        raise DataSettingError(
            "data.target: classification takes one column. Several are for regression."
        )
    problem = "regression" if len(spec.targets) > 1 or spec.numeric_only else spec.problem
    if problem is None:
        for name in spec.targets:
            checks.check_mixture(name, whole.columns[name], "set data.problem to classification")
    targets = {
        name: fit_target(
            name, whole.columns[name], train.columns.get(name, ColumnProfile()), problem
        )
        for name in spec.targets
    }
    for name, target in targets.items():
        if target.classes:
            checks.check_labels(name, whole)
    return targets


def _choose(name: str, whole: Profile, train: Profile, spec: ColumnSpec) -> _Choice:
    column, fitted = whole.columns[name], train.columns.get(name, ColumnProfile())
    kind = kinds.kind_of(column)
    asked = spec.features is not None or name in (*spec.categorical, *spec.targets)
    if kind == "text" and name not in spec.categorical:
        other_fix = "name the column in data.categorical or data.ignore"
        checks.check_strays(name, column, other_fix)
        checks.check_mixture(name, column, other_fix)
    reason = _unusable(name, column, kind, spec, asked)
    if reason:
        if asked:
            key = "categorical" if name in spec.categorical else "features"
            raise DataSettingError(
                f"data.{key}: column {name!r} cannot be an input: it holds {reason}."
            )
        return _Choice(None, f"left out: {reason}", [f"Left out {name!r}: it holds {reason}."])
    if kind == "number":
        checks.check_marks(column)
    if kind == "text" or name in spec.categorical:
        return _category(name, column, fitted, train.rows, spec)
    choice = _scaled(name, column, fitted, spec)
    valid = {"date": "date", "list": "list", "boolean": "word"}.get(kind, "number")
    gaps = whole.rows - column.cells[valid] + column.cells["infinite"]
    if gaps and kind != "empty":
        what = "missing or infinite" if column.cells["infinite"] else "missing"
        choice.notes.append(f"{name!r}: {gaps:,} {what} value(s) take the training mean.")
    return choice


def _unusable(name: str, column: ColumnProfile, kind: str, spec: ColumnSpec, asked: bool) -> str:
    """Return the reason why a column cannot be an input, or "" if it can."""
    if spec.numeric_only and kind not in ("number", "boolean"):
        return {"empty": "no values", "date": "dates"}.get(kind, "other things than numbers")
    if kind == "opaque":
        return "neither numbers nor text"
    if kind == "list" and len(column.lengths) > 1:
        return f"lists of {min(column.lengths)} to {max(column.lengths)} numbers, not of one length"
    if name in spec.categorical or (kind == "text" and asked):
        if column.counts(kinds.by_number(column)) is None:
            return f"too many distinct values for categories (over {MAX_DISTINCT:,})"
        return ""
    if kind == "text" and kinds.is_free_text(column):
        return "IDs or free text"
    if kind == "number" and not asked and kinds.is_numeric_id(name, column):
        return "IDs"
    return ""


def _category(
    name: str, column: ColumnProfile, fitted: ColumnProfile, rows: int, spec: ColumnSpec
) -> _Choice:
    asked = name in spec.categorical
    counts = fitted.counts(kinds.by_number(column)) or Counter[str]()
    common = sorted(counts, key=lambda value: (-counts[value], value))
    misspelt = {} if asked else _misspellings(common)
    common = [value for value in common if value not in misspelt]
    values = sorted(common if asked or spec.ordinal else common[:COMMON_CATEGORIES])
    encoding = Ordinal if spec.ordinal else Category
    feature = encoding(name, values, kinds.by_number(column), gaps=sum(counts.values()) < rows)
    choice = _Choice(feature, f"category, {len(values)} value(s)")
    if feature.gaps:
        choice.description += " and missing"
    if misspelt:
        rare, usual = next(iter(misspelt.items()))
        choice.notes.append(
            f"{name!r}: {rare!r} counts as {usual!r}. To keep such spellings apart, name the "
            "column in data.categorical."
        )
    if len(values) < len(common):
        choice.notes.append(
            f"{name!r}: the {len(values)} most common of its {len(common):,} values are inputs, "
            "and the rest count as unknown. Name it in data.categorical to use them all."
        )
    if not asked and column.cells["number"] - column.cells["unit"] >= column.cells["present"] / 2:
        choice.notes.append(
            f"{checks.stray_of(name, column)} is not a number, so that column is read as "
            "categories. If it marks a missing value, list it in data.missing."
        )
    return choice


def _misspellings(common: list[str]) -> dict[str, str]:
    """Map each rarer spelling of a word to its commonest. Short codes such as Aa and AA differ."""
    commonest: dict[str, str] = {}
    misspelt = {}
    for value in common:
        if sum(map(str.isalpha, value)) > 2:
            usual = commonest.setdefault(looser_key(value), value)
            if usual != value:
                misspelt[value] = usual
    return misspelt


def _scaled(name: str, column: ColumnProfile, fitted: ColumnProfile, spec: ColumnSpec) -> _Choice:
    kind, normalize = kinds.kind_of(column), spec.normalize
    if kind == "date":
        order = kinds.date_order(column)
        moments = fitted.dates.get(order or "dmy", Moments())
        statistics = Scaled.statistics(moments, normalize=True)
        description = {"dmy": "date, day first", "mdy": "date, month first", None: "date"}[order]
        return _Choice(Date(name, *statistics, order, column.cells["clock"] > 0), description)
    if kind == "list":
        [width] = column.lengths
        vector = Vector(name, *Scaled.statistics(fitted.lists, normalize, width))
        return _Choice(vector, f"list of {width} numbers")
    if kind == "boolean":
        return _Choice(Number(name, *Scaled.statistics(fitted.truths(), normalize=False)), kind)
    unit = kinds.unit_of(column) or ""
    if column.format > 2 and not (unit or spec.numeric_only) and kinds.is_day_number(name, column):
        days = fitted.numbers
        mean, deviation = [float(serial_seconds(days.mean))], [float(days.deviation * DAY)]
        date = Date(name, mean, deviation, clock=not column.whole, serial=True)
        return _Choice(date, "date, as a spreadsheet's count of days")
    number = Number(name, *Scaled.statistics(fitted.numbers, normalize), unit)
    choice = _Choice(number, f"number in {unit}" if unit else kind)
    if not fitted.numbers.count:
        choice.notes.append(f"{name!r} has no value in any training row and becomes 0.")
    elif number.deviation == [0]:
        choice.notes.append(f"{name!r} is the same in all training rows and becomes 0.")
    elif kind == "number" and column.whole and kinds.has_id_name(name):
        choice.notes.append(f"{name!r} is read as a number. See data.categorical and data.ignore.")
    return choice


def _shortened(notes: list[str], most: int = 25) -> list[str]:
    if len(notes) <= most:
        return notes
    notes = sorted(notes, key=lambda note: not note.startswith(("The target", "Left out")))
    return [*notes[: most - 1], f"There are {len(notes) - most + 1} more notes on columns."]
