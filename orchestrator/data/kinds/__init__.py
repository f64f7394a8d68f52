"""One module for each kind of data."""

from orchestrator.config.data import DataConfig
from orchestrator.data.kinds import arrays, dataset, images, series, table, text, tokens
from orchestrator.data.kinds.base import Encoder, Kind


def classes_of(name: str, config: DataConfig) -> tuple[type[Kind], type[Encoder]]:
    if name == "tokens" and (config.features or config.target):
        return text.TextKind, text.TextEncoder
    return {
        "table": (table.TableKind, table.RowEncoder),
        "series": (series.SeriesKind, series.SeriesEncoder),
        "arrays": (arrays.ArraysKind, arrays.ArrayEncoder),
        "tokens": (tokens.TokensKind, tokens.TokenEncoder),
        "images": (images.ImagesKind, images.ImageEncoder),
        "dataset": (dataset.DatasetKind, dataset.IndexEncoder),
    }[name]
