"""What an MLflow model says that it takes and returns.

MLflow enforces input types strictly: a column of doubles refuses int64, one of strings refuses a
column that is all missing, and its server cannot read CSV for the type `any`. So a table has no
input schema, arrays are declared by name alone, and the model's preprocessing checks the values.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array
from torch import Tensor

from orchestrator.data.kinds.characters import CharacterEncoder
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.exporting.examples import example_inputs, outputs_for
from orchestrator.inference.identifiers import key_columns
from orchestrator.training.saved_model import SavedModel


def signature_of(saved: SavedModel, example: Any) -> ModelSignature:
    preprocessor = Preprocessor.from_json(saved.preprocessing)
    inputs = example_inputs(saved, example)
    outputs = outputs_for(saved, inputs)
    table = preprocessor.decode(outputs["outputs"][:1].double().numpy())
    # They have the types of the request's columns, and are there if the request has them.
    ids = [ColSpec(AnyType(), name, required=False) for name in key_columns(preprocessor)]
    table = table.drop_columns([spec.name for spec in ids if spec.name in table.column_names])
    columns = Schema([*ids, *(ColSpec(_type(field.type), field.name) for field in table.schema)])
    signature = ModelSignature(_inputs(preprocessor, inputs), columns)
    if "embeddings" in outputs:
        signature.params = ParamSchema([ParamSpec("embeddings", DataType.boolean, False)])
    return signature


def _inputs(preprocessor: Preprocessor, batch: dict[str, Tensor]) -> Schema | None:
    encoder, info = preprocessor.encoder, preprocessor.info
    if info.kind in ("table", "series", "text"):
        return None
    if isinstance(encoder, CharacterEncoder):
        return Schema([ColSpec(DataType.string, encoder.feature)])
    if info.kind == "dataset":
        # No preprocessing follows, so the types are the model's. A collate may pad to any length.
        return Schema(
            [
                TensorSpec(rows.numpy().dtype, (-1,) * rows.ndim, name)
                for name, rows in batch.items()
            ]
        )
    # MLflow lets any array through as objects of this shape.
    return Schema([TensorSpec(np.dtype(object), (-1,), n) for n in ("inputs", *info.named_inputs)])


def _type(kind: pa.DataType) -> DataType | Array:
    if pa.types.is_list(kind):
        return Array(_type(kind.value_type))
    if pa.types.is_boolean(kind):
        return DataType.boolean
    if pa.types.is_integer(kind):
        return DataType.long
    return DataType.double if pa.types.is_floating(kind) else DataType.string
