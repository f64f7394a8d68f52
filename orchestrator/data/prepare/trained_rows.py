"""The rows that a model was trained on, so that no later model is scored on them."""

import base64
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from orchestrator.checkpoint.model_folder import DESCRIPTION, WEIGHTS, read_description
from orchestrator.config import yaml_io
from orchestrator.config.data import DataConfig, is_function
from orchestrator.config.experiment import Experiment
from orchestrator.data.io import engines
from orchestrator.data.io.blocks import Array
from orchestrator.data.io.engines import Engine
from orchestrator.data.io.names import loose
from orchestrator.data.kinds.base import Kind
from orchestrator.data.prepare import passes
from orchestrator.data.prepare.duplicates import are_copies
from orchestrator.data.prepare.leak_stats import LeakScan
from orchestrator.data.prepare.passes import MeasurePass, Measures, PartPlan
from orchestrator.data.prepare.raw_data import RawData
from orchestrator.data.prepare.row_keys import RowKeys, group_hashes
from orchestrator.data.prepare.split_plan import SplitPlan, plan_split
from orchestrator.data.prepare.splitting import InGroups, RowSet, Splitter, WithKeys
from orchestrator.errors import InputError
from orchestrator.runs import layout
from orchestrator.runs.journal import holds_run, read_events
from orchestrator.storage import Folder

KEY = "trained_rows"
"""A model's preprocessing holds the record under this key."""
_MOST_RECORDED = 50_000
_SAMPLED = 2048
"""So many rows are sampled from a source that is too large to record whole."""
_TOLERATED = 0.05


@dataclass(frozen=True)
class TrainedRows:
    """The record of a model's training rows, which is stored with it."""

    inputs: Sequence[str]
    targets: Sequence[str]
    hashes: str
    """32 bits of each sampled row's key, in base 64."""
    rows: int
    """How many rows were trained on."""
    source_rows: int
    """How many rows its `data.train` had, including the held-out ones."""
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


def measure(split_plan: SplitPlan, engine: Engine) -> tuple[Measures, TrainedRows | None]:
    """Run the second pass, and make the record of the training rows."""
    raw, survey, scan = split_plan.raw, split_plan.survey, split_plan.scan
    total = survey.totals["train"]
    has_classes = bool(total.labels) and raw.kind.stratifies(survey.summary)
    keys = RowKeys([*scan.keys.names, *scan.targets]) if scan else None
    share = 1.0 if total.usable <= _MOST_RECORDED else _SAMPLED / total.usable
    measuring = MeasurePass(raw.kind, survey.summary, has_classes, keys, share)
    measures = measuring.run(engine, split_plan.training)
    if not (scan and measures.sampled):
        return measures, None
    rows = survey.leak_stats["train"].rows
    hashes = np.sort(np.concatenate(measures.sampled).astype("<u4"))
    return measures, TrainedRows(
        inputs=list(scan.keys.names),
        targets=list(scan.targets),
        hashes=base64.b64encode(hashes.tobytes()).decode(),
        rows=measures.sizes["train"],
        source_rows=total.usable,
        repeated=0.0 if are_copies(rows, scan.chance) else rows.repeated_share,
        seed=raw.seed,
        split=raw.config.split if raw.kind.format >= 3 else "random",
    )


@dataclass
class _Search:
    """Where a model's training rows lie in this job's splits."""

    rows: Counter[str] = field(default_factory=Counter)
    """The rows of each split."""
    unseen: Counter[str] = field(default_factory=Counter)
    """The rows of each split that are not in the record."""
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
    split_plan: SplitPlan, earlier: Mapping[str, TrainedRows], engine: Engine
) -> SplitPlan:
    """Refuse a model that has learnt more than a few of the held-out rows.

    Fine-tuning on data that has changed since is ordinary, and no setting gives it the old split.
    There the learnt rows are trained on instead.
    """
    if split_plan.partial:  # A sample is split otherwise than the whole.
        return split_plan
    for key, trained in earlier.items():
        found = _search(split_plan, trained, engine)
        shares = _learnt_shares(found, trained)
        if not shares:
            continue
        if key != "train.init_from" or _is_same_data(split_plan, trained, found):
            split, share = next(iter(shares.items()))
            raise _refusal(
                key,
                split,
                share,
                f"Split the data as its run did, with data.seed: {trained.seed}, data.split: "
                f"{trained.split} and the same data.validation and data.test, or train it again "
                "on this job's split.",
            )
        splitter = split_plan.training[0].splitter
        drawn = splitter.drawn if isinstance(splitter, Splitter) else ()
        is_fully_recorded = len(trained.sample) >= trained.rows
        for split, share in shares.items():
            can_be_redrawn = split in drawn and is_fully_recorded and found.unseen[split] > 0
            if not can_be_redrawn:
                remedy = f"Give data.{split} a source with rows that this model has not learnt."
                raise _refusal(key, split, share, remedy)
        learnt: list[RowSet] = [WithKeys(trained.keys, trained.sample)]
        if found.groups:
            learnt.append(InGroups(np.unique(np.concatenate(found.groups))))
        split_plan = split_plan.never_drawing(learnt, f"What {key} has learnt is not held out.")
    return split_plan


def _refusal(key: str, split: str, share: float, remedy: str) -> InputError:
    return InputError(
        f"{key} was trained on about {share:.0%} of this job's {split} rows, so the scores would "
        f"not be those of new data. {remedy}"
    )


def _learnt_shares(found: _Search, trained: TrainedRows) -> dict[str, float]:
    """Return the share that the model has learnt of each held-out split where that is too much."""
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


def _is_same_data(split_plan: SplitPlan, trained: TrainedRows, found: _Search) -> bool:
    has_all = bool(np.any(list(found.hits.values()), axis=0).all())
    return has_all and split_plan.survey.totals["train"].usable == trained.source_rows


def _search(split_plan: SplitPlan, trained: TrainedRows, engine: Engine) -> _Search:
    assert split_plan.scan
    found = _Search()
    # A model with other targets has learnt something else about the rows.
    if sorted(map(loose, trained.targets)) == sorted(map(loose, split_plan.scan.targets)):
        search = partial(_search_part, split_plan.raw.kind, trained)
        for in_part in engines.run(engine, search, split_plan.plans):
            found.add(in_part)
    return found


def _search_part(kind: Kind, trained: TrainedRows, plan: PartPlan) -> _Search:
    found, sample = _Search(), trained.sample
    for chunk, masks in plan.divided(kind):
        if not trained.keys.fit(chunk):
            break
        keys = trained.keys.of(chunk).astype("<u4")
        is_learnt = np.isin(keys, sample)
        in_chunk = _Search()
        for split, mask in masks.items():
            in_chunk.rows[split] = int(mask.sum())
            in_chunk.unseen[split] = int((mask & ~is_learnt).sum())
            in_chunk.hits[split] = np.isin(sample, keys[mask])
        groups = kind.groups(chunk) if plan.source == "train" else None
        if groups is not None:
            in_chunk.groups.append(np.unique(group_hashes(groups)[is_learnt]))
        found.add(in_chunk)
    return found


def of_earlier_models(
    experiment: Experiment, raw: RawData, engine: Engine
) -> dict[str, TrainedRows]:
    """Return the training rows of the teacher and of `train.init_from`, by those settings.

    A model whose rows are unknown is left out.
    """
    if raw.kind.format < 3:
        return {}
    models = {"train.distill.teacher": raw.teacher}
    if raw.inherited and experiment.train.init_from:
        models["train.init_from"] = _model_at(Folder.at(experiment.train.init_from.path))
    found = {key: _trained_rows(model, engine) for key, model in models.items() if model}
    return {key: rows for key, rows in found.items() if rows}


def _model_at(place: Folder) -> Folder | None:
    folders = [place.parent] if place.name == WEIGHTS else [place / layout.BEST, place]
    return next((folder for folder in folders if folder.exists(DESCRIPTION)), None)


def _trained_rows(model: Folder, engine: Engine) -> TrainedRows | None:
    preprocessing = read_description(model).get("preprocessing") or {}
    if preprocessing.get(KEY):
        return TrainedRows(**preprocessing[KEY])
    if "encoder" not in preprocessing:
        return None
    try:
        raw = _data_of_its_run(model, preprocessing)
        return _split_again(raw, engine) if raw else None
    except InputError:  # Its data is gone.
        return None


def _data_of_its_run(model: Folder, preprocessing: Mapping[str, Any]) -> RawData | None:
    """Open the data of a model of format 1 or 2, which has no record, if the data is unchanged."""
    fold = re.fullmatch(r"fold(\d+)", model.name)
    run = model.parent.parent if fold else model.parent
    if not (holds_run(run) and run.exists(layout.EXPERIMENT)):
        return None
    settings = yaml_io.parse(run.read(layout.EXPERIMENT).decode(), layout.EXPERIMENT)
    given = {key: settings["data"].get(key) for key in ("train", "validation", "test")}
    data = DataConfig(**given, **preprocessing["settings"])
    if any(map(is_function, data.sources().values())):
        return None
    raw = RawData.of(data, settings.get("seed", 0), None, None, preprocessing["format"])
    used = [event["fingerprint"] for event in read_events(run) if event.get("event") == "data"]
    if raw.fingerprint() not in used:
        return None
    return replace(raw, fold=int(fold[1]) - 1 if fold else 0)


def _split_again(raw: RawData, engine: Engine) -> TrainedRows | None:
    split_plan, scan = plan_split(raw, engine), LeakScan.of(raw)
    leak_stats = passes.leak_stats_of_splits(engine, raw.kind, scan, split_plan.training)
    survey = replace(split_plan.survey, leak_stats=leak_stats)
    _, trained = measure(replace(split_plan, survey=survey, scan=scan), engine)
    return trained
