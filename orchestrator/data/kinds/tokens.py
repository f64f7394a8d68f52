"""`tokens` as whole numbers: an .npz, or a folder of .npy files."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from orchestrator.data.io import digests, format_of
from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.io.files import File
from orchestrator.data.kinds.arrays import ArraySummary, LabelledArrays, check_lengths
from orchestrator.data.kinds.base import Encoder, Fitted, Source
from orchestrator.data.kinds.labels import IGNORED, LabelCoder, label_array, steps_within
from orchestrator.data.kinds.numpy_files import ArrayChunk, ArrayFiles, open_arrays
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.storage import Folder

MAX_VOCABULARY = 1 << 20
_DESCRIPTION = "dataset.json"
_INDEX_FILES = ("puzzle_indices", "group_indices")


@dataclass(frozen=True)
class Vocabulary:
    size: int

    def merge(self, other: "Vocabulary") -> "Vocabulary":
        return Vocabulary(max(self.size, other.size))


@dataclass(frozen=True)
class TokenChunk(ArrayChunk):
    declared_size: int = 0


@dataclass(frozen=True)
class TokenFolder:
    arrays: ArrayFiles
    description: Mapping[str, Any]
    group_starts: Array | None
    """The first row of each group of puzzles, such as one puzzle and its augmented copies."""

    def read(self) -> Iterator[TokenChunk]:
        ignored = self.description.get("ignore_label_id")
        length = self.description.get("seq_len")
        declared_size = self.description.get("vocab_size") or 0
        for chunk in self.arrays.read():
            arrays = dict(chunk.arrays)
            if length is not None and arrays["inputs"].shape[1:] != (length,):
                raise InputError(
                    f"{chunk.file} does not have the seq_len {length} of {_DESCRIPTION}."
                )
            labels = arrays.get("labels")
            if ignored is not None and labels is not None and labels.shape[1:] not in ((), (1,)):
                arrays["labels"] = np.where(labels == ignored, np.int32(IGNORED), labels)
            if self.group_starts is not None:
                arrays["groups"] = np.searchsorted(self.group_starts, chunk.rows, "right")
            yield TokenChunk(arrays, chunk.file, chunk.rows, declared_size)


class TokensKind(LabelledArrays):
    def open(self, source: Any, train: Source | None) -> Source:
        return self._open(source, labelled=True, is_train=train is None)

    def open_unseen(self, source: Any, encoder: Any, labelled: bool) -> Source:
        return self._open(source, labelled, is_train=False)

    def _open(self, source: Any, labelled: bool, is_train: bool) -> Source:
        names = ["inputs", "labels"] if labelled else ["inputs"]
        if hasattr(source, "columns") or (isinstance(source, str) and format_of(source)):
            raise InputError("tokens in a table need data.features and data.target: its columns.")
        if isinstance(source, str) and not source.lower().endswith((".npz", ".npy")):
            folder = Folder.at(source)
            if folder.exists():
                return _open_folder(folder, names)
        return self.open_grouped(source, names, ["lengths"], is_train)

    def survey(self, chunk: ArrayChunk) -> ArraySummary:
        inputs, labels = _tokens(chunk, "inputs"), label_array(chunk)
        declared = chunk.declared_size if isinstance(chunk, TokenChunk) else 0
        highest = inputs.max()
        if labels.ndim > 1:
            highest = max(highest, _tokens(chunk, "labels").max())
            chunk = replace(chunk, arrays={k: v for k, v in chunk.arrays.items() if k != "labels"})
        limit = declared or MAX_VOCABULARY
        if highest >= limit:
            rule = f"vocab_size in {_DESCRIPTION} is" if declared else "vocabularies are limited to"
            raise InputError(f"{chunk.file} has the token {highest}, but {rule} {limit:,}.")
        return ArraySummary.of(chunk, Vocabulary(declared or int(highest) + 1))

    def measure(self, chunk: ArrayChunk, whole: ArraySummary) -> ArraySummary | None:
        return ArraySummary.of(chunk) if whole.labels else None

    def fit(self, whole: ArraySummary, train: ArraySummary | None) -> Fitted:
        labels = LabelCoder.fit(train.labels, "classification") if train and train.labels else None
        (length,) = whole.shape
        size = whole.inputs.size
        encoder = TokenEncoder(length, size, "lengths" in whole.names, labels)
        inputs = f"{length} tokens from a vocabulary of {size}"
        return Fitted(
            encoder, (), [("inputs", inputs), ("labels", str(labels or "target: tokens"))]
        )


@dataclass(frozen=True)
class TokenEncoder(Encoder):
    length: int
    vocab_size: int
    padded: bool
    labels: LabelCoder | None
    """It is None if each token has a label, which is a token too."""

    @property
    def info(self) -> DataInfo:
        info = DataInfo(
            kind="tokens",
            input_shape=(self.length,),
            problem="classification",
            label_shape=(self.length,),
            classes=() if self.labels else tuple(range(self.vocab_size)),
            named_inputs={"lengths": ()} if self.padded else {},
            vocab_size=self.vocab_size,
        )
        return self.labels.describe(info) if self.labels else info

    def encode(self, chunk: ArrayChunk, labelled: bool) -> Block:
        block = {"inputs": _tokens(chunk, "inputs")}
        length = block["inputs"].shape[1]
        if length != self.length:
            raise InputError(f"{chunk.file} has rows of {length} tokens, not {self.length}.")
        if labelled and not self.labels:
            block["labels"] = _tokens(chunk, "labels")
        for tokens in block.values():
            chunk.refuse(
                tokens >= self.vocab_size, f"the model knows tokens below {self.vocab_size}."
            )
        if labelled and self.labels:
            block["labels"] = self.labels.encode(chunk)
        block = {name: tokens.astype(np.int32) for name, tokens in block.items()}
        if self.padded:
            block["lengths"] = steps_within(chunk, length).sum(1, dtype=np.int64)
        return block


def labels_each_token(source: str) -> bool:
    """Tell whether an .npz clearly holds tokens: rows of integers, with a label for each."""
    try:
        arrays = next(open_arrays(source, ["inputs", "labels"]).chunks()).arrays
    except InputError:
        return False  # Opening it for good will say why, and name the setting.
    inputs, labels = arrays["inputs"], arrays["labels"]
    whole = inputs.dtype.kind in "iu" and labels.dtype.kind in "iu"
    return whole and inputs.ndim == 2 and inputs.shape == labels.shape and inputs.shape[1] > 1


def _tokens(chunk: ArrayChunk, name: str) -> Array:
    tokens = chunk.arrays[name]
    if tokens.dtype.kind not in "iub" or tokens.ndim != 2:
        raise InputError(
            f"{chunk.file}: the {name} should be whole numbers of shape [rows, length], not "
            f"{tokens.dtype} with {tokens.ndim} axes."
        )
    check_lengths(chunk)
    tokens = tokens.astype(np.int64)
    filler = 0 if name == "inputs" else IGNORED
    if tokens.shape != chunk.arrays["inputs"].shape:
        raise InputError(f"{chunk.file} needs one label for each row, or one for each token.")
    tokens[~steps_within(chunk, tokens.shape[1])] = filler
    chunk.refuse((tokens < 0) & (tokens != filler), f"the {name} have a negative token.")
    return tokens


def _open_folder(folder: Folder, names: list[str]) -> Source:
    present = folder.names()
    prefixes = [name.removesuffix("inputs.npy") for name in present if name.endswith("inputs.npy")]
    if not prefixes:
        raise InputError(f"{File(folder.location)} holds no inputs.npy or all__inputs.npy.")
    locations = []
    description = {}
    if _DESCRIPTION in present:
        locations.append((folder / _DESCRIPTION).location)
        description = _read_description(File(locations[0]))
    parts = []
    for prefix in prefixes:
        indices = [name for name in _INDEX_FILES if f"{prefix}{name}.npy" in present]
        files = {name: File((folder / f"{prefix}{name}.npy").location) for name in names + indices}
        arrays = ArrayFiles({name: (files[name], None) for name in names})
        parts.append(TokenFolder(arrays, description, _group_starts(files)))
        locations += [file.location for file in files.values()]
    return Source(parts, partial(digests.of_files, locations))


def _read_description(file: File) -> dict[str, Any]:
    with file.open() as handle:
        content = handle.read()
    try:
        description = dict(json.loads(content))
    except (TypeError, ValueError) as error:
        raise InputError(f"{file} is not a JSON object: {error}") from None
    for key in ("vocab_size", "seq_len", "ignore_label_id"):
        if not isinstance(description.get(key), int | None):
            raise InputError(f"{file}: {key} should be a whole number.")
    if (description.get("vocab_size") or 0) > MAX_VOCABULARY:
        raise InputError(f"{file}: vocab_size is above the limit of {MAX_VOCABULARY:,}.")
    return description


def _group_starts(files: Mapping[str, File]) -> Array | None:
    """Find each group's first row. Puzzles are runs of rows, and groups are runs of puzzles."""
    starts = None
    for name in _INDEX_FILES:
        if name not in files:
            break
        chunks = ArrayFiles({"inputs": (files[name], None)}).read()
        indices = np.concatenate([chunk.arrays["inputs"] for chunk in chunks])
        whole = indices.ndim == 1 and indices.dtype.kind in "iu"
        if not whole or (indices[1:] < indices[:-1]).any():
            raise InputError(f"{files[name]} should list rising whole numbers.")
        starts = indices if starts is None else starts.take(indices, mode="clip")
    return starts
