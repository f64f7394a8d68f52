"""The kinds of data. Each has a `Kind`, which reads it, and an `Encoder`, which a model keeps.

To add one, subclass both (see `base.py`), list them in `classes_of`, and add its name to
`data.kind` in `config/data.py` and to `DataInfo.kind`.
"""

from orchestrator.config.data import DataConfig
from orchestrator.data.kinds import arrays, characters, dataset, images, series, table, tokens
from orchestrator.data.kinds.base import Encoder, Kind
from orchestrator.data.kinds.text import TextKind
from orchestrator.data.kinds.text_encoder import TextEncoder


def classes_of(name: str, config: DataConfig) -> tuple[type[Kind], type[Encoder]]:
    if name == "tokens" and (config.features or config.target):
        return characters.CharactersKind, characters.CharacterEncoder
    return {
        "table": (table.TableKind, table.RowEncoder),
        "series": (series.SeriesKind, series.SeriesEncoder),
        "arrays": (arrays.ArraysKind, arrays.ArrayEncoder),
        "tokens": (tokens.TokensKind, tokens.TokenEncoder),
        "text": (TextKind, TextEncoder),
        "images": (images.ImagesKind, images.ImageEncoder),
        "dataset": (dataset.DatasetKind, dataset.IndexEncoder),
    }[name]
