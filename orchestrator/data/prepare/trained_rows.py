"""A sample of the rows that a model was trained on, so that no later model is scored on them."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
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
from orchestrator.errors import InputError

KEY = "trained_rows"
"""In a model's preprocessing."""
_SAMPLED = 2048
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
    measuring = MeasurePass(raw.kind, survey.summary, has_classes, keys, _SAMPLED / total.usable)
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
    )


def check_learnt(
    division: Division, earlier: Mapping[str, TrainedRows], engine: Engine
) -> str | None:
    """Refuse a model that has learnt more than a few of the held-out rows.

    Fine-tuning on data that has changed since is ordinary, and no setting gives it the old split.
    For that, a sentence is returned.
    """
    if division.partial:  # A sample is split otherwise than the whole.
        return None
    remark = None
    for key, trained in earlier.items():
        shares, is_same_data = _learnt_shares(division, trained, engine)
        for split, share in shares.items():
            if share <= _TOLERATED + trained.repeated:
                continue
            said = f"{key} was trained on about {share:.0%} of this job's {split} rows"
            if key == "train.init_from" and not is_same_data:
                remark = f"{said}, which flatters the scores. Give data.{split} newer rows."
                continue
            raise InputError(
                f"{said}, so the scores would not be those of new data. Split the data as its run "
                f"did, with data.seed: {trained.seed} and the same data.validation, data.test and "
                "data.split, or train it again on this job's split."
            )
    return remark


def _learnt_shares(
    division: Division, trained: TrainedRows, engine: Engine
) -> tuple[dict[str, float], bool]:
    """Of each held-out split, and whether `data.train` is the one that the model had."""
    assert division.census
    if sorted(map(loose, trained.targets)) != sorted(map(loose, division.census.targets)):
        return {}, False  # It has learnt something else about them.
    rows: Counter[str] = Counter()
    found: dict[str, Array] = {}
    search = partial(_find_in_part, division.raw.kind, trained)
    for counts, hits in engines.run(engine, search, division.plans):
        rows.update(counts)
        for split, own in hits.items():
            found[split] = found.get(split, own) | own
    if "train" not in found:
        return {}, False
    has_all = bool(np.any(list(found.values()), axis=0).all())
    is_same_data = has_all and division.survey.totals["train"].usable == trained.source_rows
    in_training = found.pop("train")
    rows_for_each = trained.rows / len(trained.sample)
    shares = {}
    for split, hit in found.items():
        count = int((hit & ~in_training).sum())
        if count >= min(2, rows_for_each):  # One sampled hash may match by accident.
            shares[split] = min(1.0, count * rows_for_each / rows[split])
    return shares, is_same_data


def _find_in_part(
    kind: Kind, trained: TrainedRows, plan: PartPlan
) -> tuple[Counter[str], dict[str, Array]]:
    """The rows of each split, and which of the sampled rows are among them."""
    rows: Counter[str] = Counter()
    hits: dict[str, Array] = {}
    for chunk, masks in plan.divided(kind):
        if not trained.keys.fit(chunk):
            break
        keys = trained.keys.of(chunk).astype("<u4")
        for split, mask in masks.items():
            rows[split] += int(mask.sum())
            hits[split] = hits.get(split, False) | np.isin(trained.sample, keys[mask])
    return rows, hits
