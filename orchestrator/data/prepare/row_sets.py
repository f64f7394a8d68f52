"""Rows that are chosen by what they hold, wherever a draw would put them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.keys import looser_key
from orchestrator.data.io import arrays
from orchestrator.data.io.blocks import Array
from orchestrator.data.kinds.base import Kind
from orchestrator.data.prepare.row_keys import RowKeys


class RowSet(Protocol):
    def mask(self, kind: Kind, chunk: Any) -> Array: ...


@dataclass(frozen=True)
class OfClasses:
    labels: Sequence[str]
    """Each stands for all the spellings that count as one."""

    def mask(self, kind: Kind, chunk: Any) -> Array:
        keys = set(map(looser_key, self.labels))
        spellings, places = arrays.distinct(kind.labels(chunk))
        is_among = [looser_key(text) in keys for text in spellings.to_pylist()]
        return np.array([*is_among, False])[places]


@dataclass(frozen=True)
class WithKeys:
    keys: RowKeys
    hashes: Array
    """Of 64 bits, or their lower 32."""

    def mask(self, kind: Kind, chunk: Any) -> Array:
        return np.isin(self.keys.of(chunk).astype(self.hashes.dtype), self.hashes)


@dataclass(frozen=True)
class InGroups:
    hashes: Array

    def mask(self, kind: Kind, chunk: Any) -> Array:
        groups = kind.groups(chunk)
        assert groups is not None
        return np.asarray(np.isin(group_hashes(groups), self.hashes) & arrays.present(groups))


def group_hashes(groups: pa.Array) -> Array:
    from pandas.util import hash_array

    values = groups.fill_null("").to_numpy(zero_copy_only=False)
    return np.asarray(hash_array(values))
