"""The encoding that a run takes over from the model of `train.init_from`.

The weights know each input by its place and its scale. So what both runs have keeps its place
and its scale, and what is new takes the place of something that is gone, or else comes last.
"""

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from orchestrator.config.data import DataConfig
from orchestrator.config.train import InitConfig
from orchestrator.data.columns import TableEncoder
from orchestrator.data.columns.features import Category, Date, Feature, Scaled
from orchestrator.data.columns.keys import looser_key
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds.arrays import ArrayEncoder
from orchestrator.data.kinds.base import Encoder
from orchestrator.data.kinds.characters import CharacterEncoder
from orchestrator.data.kinds.images import ImageEncoder
from orchestrator.data.kinds.labels import LabelCoder
from orchestrator.data.kinds.series import Channel, SeriesEncoder
from orchestrator.data.kinds.table import RowEncoder
from orchestrator.data.kinds.text_encoder import TextEncoder
from orchestrator.data.kinds.tokens import TokenEncoder
from orchestrator.datainfo import DataInfo, Label

T = TypeVar("T")
Column = TypeVar("Column", bound=Feature | Channel)


@dataclass(frozen=True)
class Inherited:
    stored: dict[str, Any]
    """The `info` and the `encoder` of the model's preprocessing."""

    @classmethod
    def of(cls, config: InitConfig | None, format: int) -> "Inherited | None":
        """Read the model's encoding. Bare weights have none, and formats 1 and 2 fit their own."""
        if config is None or format < 3:
            return None
        from orchestrator.training.finetune import stored_preprocessing

        stored = stored_preprocessing(config)
        return cls({key: stored[key] for key in ("info", "encoder")}) if stored else None

    def digest(self) -> bytes:
        return json.dumps(self.stored, sort_keys=True).encode()

    def encoder(self, fitted: Encoder, config: DataConfig) -> Encoder:
        """Adapt the encoder that was `fitted` to this run's rows to the earlier model's."""
        old: Any = self._encoder_like(fitted)
        if old is None:
            return fitted
        match fitted:
            case RowEncoder():
                columns = _table(old.columns, fitted.columns)
                if config.shape and columns.width != fitted.columns.width:
                    return fitted
                shape = fitted.shape if config.shape else (columns.width,)
                return replace(fitted, columns=columns, shape=shape)
            case TextEncoder():
                return replace(fitted, columns=_table(old.columns, fitted.columns))
            case SeriesEncoder():
                known = [*old.inputs, *old.targets]
                inputs = _in_old_order(old.inputs, _channels(known, fitted.inputs))
                targets = _in_old_order(old.targets, _channels(known, fitted.targets))
                return replace(fitted, inputs=inputs, targets=targets)
            case ArrayEncoder():
                fitted = replace(fitted, labels=_labels(old.labels, fitted.labels))
                alike = (len(old.mean), len(old.std)) == (len(fitted.mean), len(fitted.std))
                return replace(fitted, mean=old.mean, std=old.std) if alike else fitted
            case ImageEncoder():
                if fitted.labels:
                    fitted = replace(fitted, labels=_labels(old.labels, fitted.labels))
                if config.normalize and len(old.mean) == len(fitted.mean):
                    mean = fitted.mean if config.mean else old.mean
                    return replace(fitted, mean=mean, std=fitted.std if config.std else old.std)
            case TokenEncoder() if fitted.labels:
                return replace(fitted, labels=_labels(old.labels, fitted.labels))
            case CharacterEncoder() if set(fitted.characters) <= set(old.characters):
                return replace(fitted, characters=old.characters)
        return fitted

    def with_bin_edges(self, info: DataInfo, encoder: Encoder) -> DataInfo:
        """Give each number that has kept its scale the bins that it had."""
        old, old_edges = self._encoder_like(encoder), self.stored["info"].get("bin_edges")
        if not (isinstance(old, RowEncoder) and isinstance(encoder, RowEncoder) and old_edges):
            return info
        edges, old_places = list(info.bin_edges), _places(old.columns)
        pairs = pair_up(encoder.feature_columns, old.feature_columns)
        for name, (feature, places) in _places(encoder.columns).items():
            if name not in pairs:
                continue
            old_feature, old_slice = old_places[pairs[name]]
            if _same_scale(old_feature, feature):
                edges[places] = map(tuple, old_edges[old_slice])
        return replace(info, bin_edges=tuple(edges))

    def _encoder_like(self, fitted: Encoder) -> Encoder | None:
        """Load the earlier model's encoder, unless that is for another kind of data."""
        stored = self.stored["encoder"]
        if self.stored["info"]["kind"] != fitted.info.kind:
            return None
        if ("characters" in stored) != isinstance(fitted, CharacterEncoder):
            return None
        return type(fitted).from_json(stored)


def _table(old: TableEncoder, new: TableEncoder) -> TableEncoder:
    inputs = _in_old_order(old.inputs, _features(old.inputs, new.inputs))
    scales = _in_old_order(old.scales, _features(old.scales, new.scales))
    targets = [scale.name for scale in scales] or new.targets
    classes = _classes(old.classes, new.classes)
    return replace(new, inputs=inputs, scales=scales, targets=targets, classes=classes)


def _features(old: Sequence[Feature], new: Sequence[Any]) -> list[Any]:
    return [_feature(before, now) for before, now in zip(_namesakes(old, new), new, strict=True)]


def _feature(old: Feature | None, new: Feature) -> Feature:
    if isinstance(old, Category) and isinstance(new, Category):
        return _category(old, new)
    if not (isinstance(old, Scaled) and isinstance(new, Scaled) and type(old) is type(new)):
        return new
    if len(old.mean) != len(new.mean) or (old.deviation is None) != (new.deviation is None):
        return new
    if getattr(old, "unit", "") != getattr(new, "unit", ""):
        return new  # Such as 5% and 5, whose own z-scores are alike.
    if old.deviation is not None and not any(old.deviation):
        return new  # It was constant, and its old scale would turn every value into 0.
    new = replace(new, mean=old.mean, deviation=old.deviation)
    if isinstance(old, Date) and isinstance(new, Date):
        return replace(new, clock=old.clock or new.clock)
    return new


def _category(old: Category, new: Category) -> Category:
    """Keep each value in its place. One that is gone stays, unless a new one needs the place."""
    wanted = _spelled_as(old.values, new.values)
    present, known = set(wanted), set(old.values)
    added = iter([value for value in wanted if value not in known])
    values = [value if value in present else next(added, value) for value in old.values]
    numeric, gaps = old.numeric and new.numeric, old.gaps or new.gaps
    return replace(new, values=[*values, *added], numeric=numeric, gaps=gaps)


def _spelled_as(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """Give new values their old spellings: `paris` is the old `Paris`, as it is for `predict`."""
    exact, taken = set(old), set(new)
    free = {looser_key(value): value for value in old if value not in taken}
    return [value if value in exact else free.pop(looser_key(value), value) for value in new]


def _channels(old: Sequence[Channel], new: Sequence[Channel]) -> list[Channel]:
    channels = []
    for before, now in zip(_namesakes(old, new), new, strict=True):
        if before and before.unit == now.unit:
            channels.append(replace(now, mean=before.mean, std=before.std))
        else:
            channels.append(now)
    return channels


def _labels(old: LabelCoder | None, new: LabelCoder) -> LabelCoder:
    if old is None:
        return new
    if new.mean and old.shape == new.shape and len(old.mean) == len(new.mean):
        return replace(new, mean=old.mean, std=old.std)
    return replace(new, classes=_classes(old.classes, new.classes))


def _classes(old: Sequence[Label], new: Sequence[Label]) -> tuple[Label, ...]:
    spelled = _spelled_as(list(map(str, old)), list(map(str, new)))
    old_spelling = dict(zip(new, spelled, strict=True))
    return tuple(_placed(list(map(str, old)), new, old_spelling.__getitem__))


def _namesakes(old: Sequence[Column], new: Sequence[Column]) -> list[Column | None]:
    by_name = {column.name: column for column in old}
    pairs = pair_up([column.name for column in new], list(by_name))
    return [by_name[pairs[column.name]] if column.name in pairs else None for column in new]


def _in_old_order(old: Sequence[Column], new: Sequence[Column]) -> list[Column]:
    names = [column.name for column in old]
    pairs = pair_up([column.name for column in new], names)
    return _placed(names, new, lambda column: pairs.get(column.name))


def _placed(old: Sequence[Hashable], new: Sequence[T], key: Callable[[T], Hashable]) -> list[T]:
    """Put the `new` items in the places that their keys have in `old`. Others fill the gaps."""
    known = set(old)
    kept = {key(item): item for item in new if key(item) in known}
    added = [item for item in reversed(new) if key(item) not in known]
    placed = []
    for name in old:
        if name in kept:
            placed.append(kept[name])
        elif added:
            placed.append(added.pop())
    return [*placed, *reversed(added)]


def _places(columns: TableEncoder) -> dict[str, tuple[Feature, slice]]:
    """Return each column's feature, and where its inputs lie among the model's."""
    places, start = {}, 0
    for feature in columns.inputs:
        places[feature.name] = (feature, slice(start, start + feature.width))
        start += feature.width
    return places


def _same_scale(old: Feature | None, new: Feature) -> bool:
    if not (isinstance(old, Scaled) and isinstance(new, Scaled)):
        return False
    return (old.width, old.mean, old.deviation) == (new.width, new.mean, new.deviation)
