"""`tokens` as two columns of strings of one length. Each character is a token."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.columns import match_column
from orchestrator.data.columns.keys import as_text
from orchestrator.data.io import Chunk, ReadOptions, arrays
from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.kinds.base import Encoder, Fitted, Kind, Source
from orchestrator.data.kinds.table_sources import Table, open_rows, read_options
from orchestrator.datainfo import DataInfo
from orchestrator.errors import DataSettingError, InputError


@dataclass(frozen=True)
class Alphabet:
    characters: frozenset[str] = frozenset()
    length: int = 0
    """The length of the first string, which all others must have."""
    options: ReadOptions | None = None

    def merge(self, other: "Alphabet") -> "Alphabet":
        characters = self.characters | other.characters
        return replace(self, characters=characters, length=self.length or other.length)


class CharactersKind(Kind):
    def open(self, source: Any, train: Source | None) -> Table:
        config = self.config
        options = read_options(config, train, self.format)
        table = open_rows(source, replace(options, missing=config.missing or []))
        if len(config.features or ()) != 1 or len(config.targets) != 1:
            raise DataSettingError(
                "data.features and data.target of tokens each name one text column."
            )
        match_column(self._names[0], table.columns, "data.features")
        match_column(self._names[1], table.columns, "data.target")
        if config.group and train is None:
            match_column(config.group, table.columns, "data.group")
        return replace(table, summary=Alphabet(options=table.options))

    def open_unseen(self, source: Any, encoder: Any, labelled: bool) -> Table:
        optional = [] if labelled else self._names[1:]
        return open_rows(source, replace(encoder.options, optional=optional))

    def usable(self, chunk: Chunk) -> Array:
        return arrays.present(_column(chunk, self._names[1]))

    def groups(self, chunk: Chunk) -> pa.Array | None:
        return _column(chunk, self.config.group) if self.config.group else None

    def survey(self, chunk: Chunk) -> Alphabet:
        cells = [cell for name in self._names for cell in _column(chunk, name).to_pylist() if cell]
        return Alphabet(frozenset("".join(cells)), len(cells[0]) if cells else 0)

    def fit(self, whole: Alphabet, train: None) -> Fitted:
        assert whole.options
        feature, target = self._names
        characters = "".join(sorted(whole.characters))
        encoder = CharacterEncoder(feature, target, characters, whole.length, whole.options)
        text = f"{whole.length} characters out of {len(characters)}"
        return Fitted(encoder, (), [(feature, text), (target, f"target: {text}")])

    @property
    def _names(self) -> list[str]:
        return [*(self.config.features or ()), *self.config.targets]


@dataclass(frozen=True)
class CharacterEncoder(Encoder):
    feature: str
    target: str
    characters: str
    """In sorted order, these are the tokens 1, 2 and so on. The token 0 stands for any other."""
    length: int
    options: ReadOptions

    @property
    def info(self) -> DataInfo:
        return DataInfo(
            kind="tokens",
            input_shape=(self.length,),
            problem="classification",
            label_shape=(self.length,),
            classes=("\N{REPLACEMENT CHARACTER}", *self.characters),
            vocab_size=len(self.characters) + 1,
        )

    def encode(self, chunk: Chunk, labelled: bool) -> Block:
        block = {"inputs": self._tokens(chunk, self.feature)}
        if labelled:
            block["labels"] = self._tokens(chunk, self.target)
            chunk.refuse(
                block["labels"] == 0,
                f"{self.target!r} has a character that the model does not know. "
                f"It knows {self.characters[:100]!r}.",
            )
        return block

    def decode(self, values: Array) -> dict[str, pa.Array]:
        rows = np.array(self.info.classes)[values].tolist()
        return {"prediction": pa.array(["".join(row) for row in rows], pa.string())}

    def _tokens(self, chunk: Chunk, name: str) -> Array:
        cells = _column(chunk, name).fill_null("").to_pylist()
        for row, cell in enumerate(cells):
            if len(cell) != self.length:
                raise InputError(
                    f"{chunk.where(row)}: {name!r} has {len(cell)} characters, not {self.length}. "
                    "All strings of both columns need the same length."
                )
        points, known = _code_points("".join(cells)), _code_points(self.characters)
        places = np.searchsorted(known, points)
        tokens = np.where(known.take(places, mode="clip") == points, places + 1, 0)
        return tokens.astype(np.int32).reshape(len(cells), self.length)


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _column(chunk: Chunk, name: str) -> pa.Array:
    return as_text(chunk, match_column(name, chunk.table.column_names, chunk.file))
