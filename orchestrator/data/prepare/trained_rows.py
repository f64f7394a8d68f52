"""A sample of the rows that a model was trained on, so that no later model is scored on them."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from orchestrator.checkpoint.model_folder import read_description
from orchestrator.config.experiment import Experiment
from orchestrator.data.io import engines
from orchestrator.data.io.blocks import Array
from orchestrator.data.io.engines import Engine
from orchestrator.data.io.names import loose
from orchestrator.data.kinds.base import Kind
from orchestrator.data.prepare.division import Division
from orchestrator.data.prepare.duplicates import are_copies
from orchestrator.data.prepare.passes import MeasurePass, Measures, PartPlan
from orchestrator.data.prepare.raw_data import RawData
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
        repeated=0.0 if are_copies(rows, census.chance) else rows.repeated_share,
        seed=raw.seed,
    )


def of_earlier_models(experiment: Experiment, raw: RawData) -> dict[str, TrainedRows]:
    """Those of the teacher and of `train.init_from`, by the setting that names each."""
    stored = {}
    if raw.teacher:
        stored["train.distill.teacher"] = read_description(raw.teacher).get("preprocessing")
    if raw.inherited and experiment.train.init_from:
        from orchestrator.training.finetune import stored_preprocessing

        stored["train.init_from"] = stored_preprocessing(experiment.train.init_from)
    return {key: TrainedRows(**own[KEY]) for key, own in stored.items() if own and own.get(KEY)}


def refuse_learnt(division: Division, earlier: Mapping[str, TrainedRows], engine: Engine) -> None:
    """Refuse a model that has learnt more than a few of the held-out rows."""
    if division.census is None:
        return
    kind, plans, targets = division.raw.kind, division.plans, division.census.targets
    for key, trained in earlier.items():
        if sorted(map(loose, trained.targets)) != sorted(map(loose, targets)):
            continue  # It has learnt something else about them.
        rows: Counter[str] = Counter()
        found: dict[str, Array] = {}
        for counts, hits in engines.run(engine, partial(_find_in_part, kind, trained), plans):
            rows.update(counts)
            for split, own in hits.items():
                found[split] = found.get(split, own) | own
        in_training = found.pop("train", np.zeros(len(trained.sample), bool))
        rows_for_each = trained.rows / max(1, len(trained.sample))
        for split, hit in found.items():
            count = int((hit & ~in_training).sum())
            share = min(1.0, count * rows_for_each / rows[split])
            if share > _TOLERATED + trained.repeated and count >= min(2, rows_for_each):
                raise InputError(
                    f"{key} was trained on about {share:.0%} of this job's {split} rows, so the "
                    "scores would not be those of new data. Split the data as its run did, with "
                    f"data.seed: {trained.seed} and the same data.validation, data.test and "
                    "data.split, or train it again on this job's split."
                )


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
