"""One module for each kind of data."""

from orchestrator.config.data import DataConfig
from orchestrator.data.kinds.arrays import ArraysKind
from orchestrator.data.kinds.base import Kind
from orchestrator.data.kinds.dataset import DatasetKind
from orchestrator.data.kinds.images import ImagesKind
from orchestrator.data.kinds.series import SeriesKind
from orchestrator.data.kinds.table import TableKind
from orchestrator.data.kinds.text import TextKind
from orchestrator.data.kinds.tokens import TokensKind


def kind_for(name: str, config: DataConfig, sample_rows: int | None = None) -> Kind:
    kinds: dict[str, type[Kind]] = {
        "table": TableKind,
        "series": SeriesKind,
        "arrays": ArraysKind,
        "tokens": TextKind if config.features or config.target else TokensKind,
        "images": ImagesKind,
        "dataset": DatasetKind,
    }
    return kinds[name](config, sample_rows)
