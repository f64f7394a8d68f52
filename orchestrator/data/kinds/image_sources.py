"""Finding images: in class folders, or in a column of a table."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.config.data import IMAGE_SUFFIXES, DataConfig
from orchestrator.data.io import ReadOptions, digests
from orchestrator.data.io.blocks import Array, view
from orchestrator.data.io.files import File, find_files
from orchestrator.data.io.names import match_column, pair_up
from orchestrator.data.kinds.base import Part, Source
from orchestrator.data.kinds.numpy_files import ArrayChunk
from orchestrator.data.kinds.table_sources import open_rows
from orchestrator.errors import DataSettingError, InputError
from orchestrator.storage import Folder

_CHUNK_IMAGES = 128
_PART_IMAGES = 2048
_TRAINING = re.compile(r"(.*[_ -])?train(ing)?([_ -]?(set|data|images))?", re.I)
_HELD_OUT = re.compile(
    r"(.*[_ -])?(test(ing)?|val(id(ation)?)?|dev|eval)([_ -]?(set|data|images))?", re.I
)


@dataclass(frozen=True)
class ImageFiles:
    name: str
    files: Sequence[File]
    labels: Sequence[str] | None
    first: int

    def read(self) -> Iterator[ArrayChunk]:
        arrays = {"inputs": _objects(self.files)}
        if self.labels is not None:
            arrays["labels"] = np.array(self.labels)
        return _in_chunks(ArrayChunk(arrays, self.name, self.first + np.arange(len(self.files))))


def list_images(location: str) -> list[tuple[File, str]]:
    """List the image files in a folder or a glob, in order, each with its class folder or ''."""
    root = Folder.at(location)
    if root.is_folder():
        names = [name for name in root.files() if _is_image(name)]
        classes = [name.partition("/")[0] if "/" in name else "" for name in names]
        return list(zip([File((root / name).location) for name in names], classes, strict=True))
    files = [file for file in find_files(location) if _is_image(Folder(file.location).name)]
    classes = [Folder(file.location).parent.name for file in files]
    return list(zip(files, classes if len(set(classes)) > 1 else [""] * len(files), strict=True))


def refuse_split_folders(name: str, found: Sequence[tuple[File, str]]) -> None:
    """Refuse folders such as `train` and `test`, unless they are classes among other classes."""
    classes = {label for _, label in found if label}
    training = sorted(filter(_TRAINING.fullmatch, classes))
    held_out = sorted(filter(_HELD_OUT.fullmatch, classes))
    if not training or not held_out:
        return
    parents = {Folder(file.location).parent.name for file, label in found if label == training[0]}
    if classes == {*training, *held_out} or training[0] not in parents:
        raise InputError(
            f"{name} has the folders {training[0]!r} and {held_out[0]!r}, which would be learnt as "
            f"classes. Set data.train={name}/{training[0]}, and name the other in data.validation "
            "or data.test."
        )


def open_files(name: str, found: Sequence[tuple[File, str]], sample: int | None) -> Source:
    if sample and len(found) > sample:
        found = _thinned(found, step=len(found) // sample)
    files, labels = zip(*found, strict=True)
    parts = []
    for first in range(0, len(files), _PART_IMAGES):
        rows = slice(first, first + _PART_IMAGES)
        parts.append(ImageFiles(name, files[rows], labels[rows] if any(labels) else None, first))

    def content() -> Iterator[bytes]:
        yield "/".join(labels).encode(errors="replace")
        yield from digests.of_files([file.location for file in files])

    return Source(parts, content)


def _thinned(found: Sequence[tuple[File, str]], step: int) -> list[tuple[File, str]]:
    """Keep one image in `step`, but at least two of each class that has so many."""
    kept = []
    for _, group in itertools.groupby(found, key=lambda pair: pair[1]):
        of_class = list(group)
        kept += of_class[:: min(step, math.ceil(len(of_class) / 2))]
    return kept


@dataclass(frozen=True)
class ImageColumn:
    rows: Part
    columns: dict[str, str]
    """The table's column for `inputs`, and perhaps for `labels` and `groups`."""

    def read(self) -> Iterator[ArrayChunk]:
        for chunk in self.rows.read():
            arrays = {name: _values(chunk.table[column]) for name, column in self.columns.items()}
            yield from _in_chunks(ArrayChunk(arrays, chunk.file, chunk.rows))


def open_column(source: Any, config: DataConfig, labelled: bool, grouped: bool) -> Source:
    """Open a table with encoded images, as bytes or as Hugging Face's {bytes, path}."""
    table = open_rows(source, ReadOptions(missing=[""]))
    schema = next(table.chunks()).table.schema
    pictures = [field.name for field in schema if _holds_images(field.type)]
    chosen = [match_column(name, table.columns, "data.features") for name in config.features or ()]
    if len(chosen or pictures) != 1 or not set(chosen) <= set(pictures):
        raise DataSettingError(
            "data.features should name one column that holds images as bytes. The table has "
            f"{', '.join(map(repr, pictures)) or 'none'}."
        )
    columns = {"inputs": (chosen or pictures)[0]}
    usual = list(pair_up(["label", "labels"], table.columns).values())
    if labelled and (config.targets or usual):
        columns["labels"] = match_column((config.targets or usual)[0], table.columns, "data.target")
    if grouped and config.group:
        columns["groups"] = match_column(config.group, table.columns, "data.group")
    parts = [ImageColumn(part, columns) for part in table.parts]
    return Source(parts, table.content, table.notes)


def _is_image(name: str) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in name.split("/"))
    return name.lower().endswith(IMAGE_SUFFIXES) and not hidden


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _values(column: pa.ChunkedArray) -> Array:
    if _holds_images(column.type):
        cells = column.to_pylist()
        return _objects([cell["bytes"] if isinstance(cell, dict) else cell for cell in cells])
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return np.asarray(column.to_numpy())
    return np.array(column.cast(pa.string()).fill_null("").to_pylist())


def _objects(values: Sequence[Any]) -> Array:
    return np.fromiter(values, object, len(values))


def _in_chunks(chunk: ArrayChunk) -> Iterator[ArrayChunk]:
    """Cut a chunk into small ones, since decoded images are far larger than their files."""
    for first in range(0, len(chunk), _CHUNK_IMAGES):
        stop = first + _CHUNK_IMAGES
        yield ArrayChunk(view(chunk.arrays, first, stop), chunk.file, chunk.rows[first:stop])
