"""Preparing an experiment's data once, and finding it again by its fingerprint."""

import json
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from orchestrator.config.data import DataConfig, is_function
from orchestrator.config.experiment import Experiment
from orchestrator.config.model import data_of
from orchestrator.config.references import source_file
from orchestrator.data.io import FORMAT, engines
from orchestrator.data.io.engines import Engine
from orchestrator.data.io.shards import StoredSplit
from orchestrator.data.kinds import classes_of, sources
from orchestrator.data.kinds.table_sources import Table
from orchestrator.data.prepare import classes, overlap, trained_rows
from orchestrator.data.prepare.building import build
from orchestrator.data.prepare.inherited import Inherited
from orchestrator.data.prepare.prepared import Prepared, UserDataset
from orchestrator.data.prepare.raw_data import RawData, kind_name, open_sources
from orchestrator.data.prepare.split_plan import SplitReport
from orchestrator.data.prepare.trained_rows import TrainedRows
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError, suggest
from orchestrator.storage import Folder

_MANIFEST = "manifest-1.json"


def check_sources(config: DataConfig, format: int = FORMAT, needs_target: bool = True) -> None:
    """Refuse what shows at a glance, such as a missing file or column. Runs no user code."""
    given = config.sources()
    hooks = {"transform": config.transform, "collate": config.collate}
    for key, reference in {**given, **hooks}.items():
        file = source_file(reference)
        if file and not file.is_file():
            raise InputError(f"data.{key}: there is no file {file}.")
    loaded = {
        split: sources.load(source, f"data.{split}", seed=0)
        for split, source in given.items()
        if not (is_function(source) or sources.is_ray_dataset(source))
    }
    if "train" not in loaded:
        return
    name = kind_name(config, loaded["train"])
    if name == "dataset":
        return
    kind, _ = classes_of(name, config)
    config = sources.with_builtin_target(config)
    train = open_sources(kind(config, None, format), loaded)["train"]
    overlap.refuse_shared_files(loaded, name, format)
    if name == "table" and isinstance(train, Table) and needs_target and not config.targets:
        hint = suggest("target", train.columns)
        raise InputError(f"data.target is missing. It names the column to predict. {hint}")


def fingerprint(experiment: Experiment, format: int = FORMAT) -> str:
    """Hash the data's content and settings. The hash stays the same when files are moved."""
    return _open(experiment, None, format).fingerprint()


def prepare(
    experiment: Experiment,
    cache: Folder,
    *,
    engine: Engine,
    sample: int | None = None,
    format: int = FORMAT,
) -> Prepared:
    """Read, split and encode the data into a folder in `cache`, unless it is there already.

    With `sample`, only a little is read, and the splits have about so many rows between them.
    """
    raw = _open(experiment, sample, format)
    overlap.refuse_shared_files(raw.loaded, raw.kind_name, format)
    if raw.kind_name == "dataset":
        engine = "local"  # Only indices are stored, and each worker reads the items itself.
    elif engine == "ray" and raw.is_small():
        engine = "local"
    name = f"sample-{uuid.uuid4().hex}" if sample else raw.fingerprint()
    stem = name if format == 1 else f"{name}-{format}"
    earlier = trained_rows.of_earlier_models(experiment, raw, engine)
    if "train.init_from" in earlier:  # What is cached has been checked against that model's rows.
        stem += f"-{zlib.crc32(earlier['train.init_from'].hashes.encode()):08x}"
    metric = classes.metric_needing_two_classes(experiment)
    if engine == "local" and not sample:
        raw = raw.parsed_once()

    def prepare_fold(fold: int) -> Prepared:
        folder = cache / (f"{stem}-fold{fold + 1}" if experiment.data.folds else stem)
        return _prepare_one(experiment, replace(raw, fold=fold), folder, name, engine, earlier)

    first = prepare_fold(0)
    # One fold of a sample will do, unless all of them show whether a metric will have a value.
    others = []
    if not sample or (metric and first.class_rows):
        others = [prepare_fold(fold) for fold in range(1, experiment.data.folds or 1)]
    for other in others:
        lost = set(other.info.classes) ^ set(first.info.classes)
        if lost:
            raise InputError(
                f"data.folds: one fold holds all the rows of the class {min(lost, key=str)!r}."
            )
    if metric:
        class_rows = [fold.class_rows for fold in (first, *others)]
        classes.require_two_classes(metric, class_rows, first.split.line)
    return first if sample else replace(first, other_folds=others)


def _prepare_one(
    experiment: Experiment,
    raw: RawData,
    folder: Folder,
    name: str,
    engine: Engine,
    earlier: Mapping[str, TrainedRows],
) -> Prepared:
    sample, format = raw.kind.sample_rows, raw.kind.format
    manifest = _cached(folder)
    if manifest is None:
        # Every file is replaced whole, by the same bytes whoever writes it, and this one last.
        # So neither a command that was killed nor one that runs beside this does any harm.
        manifest = json.loads(json.dumps(build(raw, folder, engine, earlier)))
        folder.write_json(_MANIFEST, manifest)
    split = SplitReport(**manifest.get("split", {}))
    preprocessing: dict[str, Any] = {
        "format": format,
        "settings": raw.settings() | raw.hooks(),
        "info": manifest["info"],
        "encoder": manifest["encoder"],
    }
    if "group" in split.settings:
        preprocessing["settings"].setdefault("group", split.settings["group"])
    if manifest.get(trained_rows.KEY):
        preprocessing[trained_rows.KEY] = manifest[trained_rows.KEY]
    prepared = Prepared(
        info=DataInfo.from_json(manifest["info"]),
        fingerprint=name,
        preprocessing=preprocessing,
        split=split,
        class_rows=manifest.get("class_rows", {}),
        notes=manifest["notes"],
        columns=[(column, text) for column, text in manifest["columns"]],
        splits=_splits(folder, manifest),
        config=raw.config,
        sample=sample,
        datasets={
            split: UserDataset(source, f"data.{split}", raw.seed, len(raw.loaded[split]))
            for split, source in experiment.data.sources().items()
            if raw.kind_name == "dataset"
        },
    )
    if prepared.datasets or raw.hooks():
        from orchestrator.data.prepare.probe import with_true_shapes

        prepared = with_true_shapes(prepared, raw.loaded["train"])
    return _through_ray(prepared) if engine == "ray" else prepared


def _open(experiment: Experiment, sample: int | None, format: int) -> RawData:
    distill = experiment.train.distill
    teacher = distill.teacher if distill else None
    raw = RawData.of(data_of(experiment), experiment.seed, teacher, sample, format)
    return replace(raw, inherited=Inherited.of(experiment.train.init_from, format))


def _cached(folder: Folder) -> Any:
    """Return the folder's manifest, or None if the data must be prepared again."""
    try:
        manifest = folder.read_json(_MANIFEST)
    except (FileNotFoundError, ValueError):
        return None
    if manifest["info"]["target_scale"] and "target_mean" not in manifest["info"]:
        return None  # An earlier release wrote it, and train.metrics needs that.
    is_intact = all(split.intact() for split in _splits(folder, manifest).values())
    return manifest if is_intact else None


def _splits(folder: Folder, manifest: Mapping[str, Any]) -> dict[str, StoredSplit]:
    stored = manifest["splits"]
    names = [name for name in ("train", "validation", "test") if name in stored]
    return {name: StoredSplit.from_json(folder, stored[name]) for name in names}


def _through_ray(prepared: Prepared) -> Prepared:
    """Load the splits that fit into Ray's object store, so that no worker has to run Ray Data."""
    splits = prepared.splits
    if splits["train"].piece_rows:
        # The stream needs the object store, and a worker would have the validation rows twice.
        return replace(prepared, engine="ray")
    names = [name for name, split in splits.items() if name != "test" and split.fits]
    wanted = [(name, shard) for name in names for shard in range(len(splits[name].shards))]

    def read(number: int) -> Any:
        name, shard = wanted[number]
        return splits[name].read(shard)

    references = iter(engines.hold(read, range(len(wanted))) if wanted else ())
    held = {name: [next(references) for _ in splits[name].shards] for name in names}
    return replace(prepared, engine="ray", held=held)
