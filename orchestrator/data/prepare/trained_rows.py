"""The rows that a model was trained on, so that no later model is scored on them."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from orchestrator.data.io import engines
from orchestrator.data.io.blocks import Array
from orchestrator.data.io.engines import Engine
from orchestrator.data.io.names import loose
from orchestrator.data.kinds.base import Kind
from orchestrator.data.prepare.division import Division
from orchestrator.data.prepare.duplicates import are_copies
from orchestrator.data.prepare.passes import MeasurePass, Measures, PartPlan
from orchestrator.data.prepare.row_keys import RowKeys
from orchestrator.data.prepare.row_sets import InGroups, RowSet, WithKeys, group_hashes
from orchestrator.data.prepare.splitting import Splitter
from orchestrator.errors import InputError

KEY = "trained_rows"
"""In a model's preprocessing."""
_MOST_RECORDED = 50_000
_SAMPLED = 2048
"""Of a source with more rows than are recorded."""
_TOLERATED = 0.05


@dataclass(frozen=True)
class TrainedRows:
    inputs: Sequence[str]
    targets: Sequence[str]
    hashes: str
    """32 bits of each sampled row's key, in base 64."""
    rows: int
    """All that were trained on."""
    source_rows: int
    """Those of its `data.train`, with the held-out ones."""
    repeated: float
    """The share of the rows that equal another by chance, as those of other data may too."""
    seed: int
    split: str = "auto"

    @property
    def sample(self) -> Array:
        return np.frombuffer(base64.b64decode(self.hashes), "<u4")

    @property
    def keys(self) -> RowKeys:
        return RowKeys([*self.inputs, *self.targets])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def measure(division: Division, engine: Engine) -> tuple[Measures, TrainedRows | None]:
    """The second pass, and the record of its training rows."""
    raw, survey, census = division.raw, division.survey, division.census
    total = survey.totals["train"]
    has_classes = bool(total.labels) and raw.kind.stratifies(survey.summary)
    keys = RowKeys([*census.keys.names, *census.targets]) if census else None
    share = 1.0 if total.usable <= _MOST_RECORDED else _SAMPLED / total.usable
    measuring = MeasurePass(raw.kind, survey.summary, has_classes, keys, share)
    measures = measuring.run(engine, division.training)
    if not (census and measures.sampled):
        return measures, None
    rows = survey.censuses["train"].rows
    hashes = np.sort(np.concatenate(measures.sampled).astype("<u4"))
    return measures, TrainedRows(
        inputs=list(census.keys.names),
        targets=list(census.targets),
        hashes=base64.b64encode(hashes.tobytes()).decode(),
        rows=measures.sizes["train"],
        source_rows=total.usable,
        repeated=0.0 if are_copies(rows, census.chance) else rows.repeated_share,
        seed=raw.seed,
        split=raw.config.split if raw.kind.format >= 3 else "random",
    )


@dataclass
class _Search:
    """Where a model's training rows lie in this job's splits."""

    rows: Counter[str] = field(default_factory=Counter)
    """By split, as are the next two."""
    unseen: Counter[str] = field(default_factory=Counter)
    """The rows that are not recorded."""
    hits: dict[str, Array] = field(default_factory=dict)
    """For each recorded row, whether the split has it."""
    groups: list[Array] = field(default_factory=list)
    """The hashes of the groups of the rows that were found."""

    def add(self, later: "_Search") -> None:
        self.rows.update(later.rows)
        self.unseen.update(later.unseen)
        self.groups += later.groups
        for split, hits in later.hits.items():
            self.hits[split] = self.hits.get(split, hits) | hits


def without_learnt(
    division: Division, earlier: Mapping[str, TrainedRows], engine: Engine
) -> Division:
    """Refuse a model that has learnt more than a few of the held-out rows.

    Fine-tuning on data that has changed since is ordinary, and no setting gives it the old split.
    There the learnt rows are trained on instead.
    """
    if division.partial:  # A sample is split otherwise than the whole.
        return division
    for key, trained in earlier.items():
        found = _search(division, trained, engine)
        if not (shares := _learnt_shares(found, trained)):
            continue
        if key != "train.init_from" or _is_same_data(division, trained, found):
            raise _refusal(
                key,
                *next(iter(shares.items())),
                f"Split the data as its run did, with data.seed: {trained.seed}, data.split: "
                f"{trained.split} and the same data.validation and data.test, or train it again "
                "on this job's split.",
            )
        splitter = division.training[0].splitter
        drawn = splitter.drawn if isinstance(splitter, Splitter) else ()
        for split, share in shares.items():
            if split not in drawn or len(trained.sample) < trained.rows or not found.unseen[split]:
                remedy = f"Give data.{split} a source with rows that this model has not learnt."
                raise _refusal(key, split, share, remedy)
        learnt: list[RowSet] = [WithKeys(trained.keys, trained.sample)]
        if found.groups:
            learnt.append(InGroups(np.unique(np.concatenate(found.groups))))
        division = division.never_drawing(learnt, f"What {key} has learnt is not held out.")
    return division


def _refusal(key: str, split: str, share: float, remedy: str) -> InputError:
    return InputError(
        f"{key} was trained on about {share:.0%} of this job's {split} rows, so the scores would "
        f"not be those of new data. {remedy}"
    )


def _learnt_shares(found: _Search, trained: TrainedRows) -> dict[str, float]:
    """Of the held-out splits of which it has learnt too much."""
    if "train" not in found.hits:
        return {}
    rows_for_each = trained.rows / len(trained.sample)
    shares = {}
    for split, hits in found.hits.items():
        count = int((hits & ~found.hits["train"]).sum())
        share = min(1.0, count * rows_for_each / found.rows[split])
        # One hash of a sample may match by accident.
        if count >= min(2, rows_for_each) and share > _TOLERATED + trained.repeated:
            shares[split] = share
    return shares


def _is_same_data(division: Division, trained: TrainedRows, found: _Search) -> bool:
    has_all = bool(np.any(list(found.hits.values()), axis=0).all())
    return has_all and division.survey.totals["train"].usable == trained.source_rows


def _search(division: Division, trained: TrainedRows, engine: Engine) -> _Search:
    assert division.census
    found = _Search()
    # A model with other targets has learnt something else about the rows.
    if sorted(map(loose, trained.targets)) == sorted(map(loose, division.census.targets)):
        search = partial(_search_part, division.raw.kind, trained)
        for own in engines.run(engine, search, division.plans):
            found.add(own)
    return found


def _search_part(kind: Kind, trained: TrainedRows, plan: PartPlan) -> _Search:
    found, sample = _Search(), trained.sample
    for chunk, masks in plan.divided(kind):
        if not trained.keys.fit(chunk):
            break
        keys = trained.keys.of(chunk).astype("<u4")
        is_learnt, own = np.isin(keys, sample), _Search()
        for split, mask in masks.items():
            own.rows[split] = int(mask.sum())
            own.unseen[split] = int((mask & ~is_learnt).sum())
            own.hits[split] = np.isin(sample, keys[mask])
        if plan.source == "train" and (groups := kind.groups(chunk)) is not None:
            own.groups.append(np.unique(group_hashes(groups)[is_learnt]))
        found.add(own)
    return found
