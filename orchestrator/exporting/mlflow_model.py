"""Writing an MLflow pyfunc model, which carries this package and the user's code."""

import importlib.metadata
import importlib.util
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array
from torch import Tensor

from orchestrator.config.references import SHIPPED_MODELS, source_file
from orchestrator.data.kinds.characters import CharacterEncoder
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.exporting.examples import example_inputs, outputs_for
from orchestrator.exporting.portable import write_portable
from orchestrator.exporting.served import RUN
from orchestrator.inference import ensemble
from orchestrator.inference.identifiers import key_columns
from orchestrator.storage import Folder
from orchestrator.training.saved_model import SavedModel
from orchestrator.usercode.imports import imports_of
from orchestrator.usercode.package_files import own_files

_SCRIPT = """\
from mlflow.models import set_model

from orchestrator.exporting.served import ServedModel

set_model(ServedModel())
"""

logger = logging.getLogger(__name__)

# Those of this package's dependencies that predicting imports, or a model file that also
# imports `Experiment`.
_PREDICTION_DEPENDENCIES = (
    *("chardet", "mlflow", "numpy", "pandas", "pillow", "psutil", "pyarrow", "pydantic"),
    *("ruamel.yaml", "safetensors", "torch"),
)


def write_mlflow(
    folder: Folder, model: str | Callable[..., Any] | None, example: Any, path: Path
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        parts = Path(scratch)
        run = Folder.at(scratch) / RUN
        references = write_portable(folder, model, run)
        saved = ensemble.load(folder, model)
        signature = _signature(saved, example)
        for name, file in own_files().items():
            Folder(scratch).write(name, file.read_bytes())
        (parts / "model.py").write_text(_SCRIPT)
        with warnings.catch_warnings():
            # An input example would put the user's rows into the model.
            warnings.filterwarnings("ignore", ".*An input example was not provided")
            mlflow.pyfunc.save_model(
                str(path),
                python_model=str(parts / "model.py"),
                artifacts={RUN: str(run)},
                code_paths=[str(parts / "orchestrator")],
                signature=signature,
                pip_requirements=_requirements(references, parts / RUN / "code", saved.info.kind),
                metadata=_metadata(saved),
                # Else MLflow would pack the uv.lock of the working directory, and install that.
                uv_project_path=scratch,
            )


def _metadata(saved: SavedModel) -> dict[str, Any]:
    encoder = Preprocessor.from_json(saved.preprocessing).encoder
    described = {"kind": saved.info.kind, "input_shape": list(encoder.info.input_shape)}
    if columns := getattr(encoder, "feature_columns", None):
        described["columns"] = columns
    return described | {"step": saved.step, "metrics": dict(saved.metrics)}


def _signature(saved: SavedModel, example: Any) -> ModelSignature:
    """Describe what the model takes and returns, by trying it."""
    preprocessor = Preprocessor.from_json(saved.preprocessing)
    inputs = example_inputs(saved, example)
    outputs = outputs_for(saved, inputs)
    decoded = preprocessor.decode(outputs["outputs"][:1].double().numpy())
    keys = key_columns(preprocessor)
    # Keys have the types of the request's columns, and are there if the request has them.
    columns: list[Any] = [ColSpec(AnyType(), name, required=False) for name in keys]
    for field in decoded.schema:
        if field.name not in keys:
            columns.append(ColSpec(_mlflow_type(field.type), field.name))
    signature = ModelSignature(_input_schema(preprocessor, inputs), Schema(columns))
    if "embeddings" in outputs:
        signature.params = ParamSchema([ParamSpec("embeddings", DataType.boolean, False)])
    return signature


def _input_schema(preprocessor: Preprocessor, batch: dict[str, Tensor]) -> Schema | None:
    """Declare as little as possible, and leave the checks to the model's preprocessing.

    MLflow enforces types strictly: a column of doubles refuses int64, one of strings refuses a
    column that is all missing, and its server cannot read CSV for the type `any`. So a table has
    no input schema, and arrays are declared by name alone.
    """
    encoder, info = preprocessor.encoder, preprocessor.info
    if info.kind in ("table", "series", "text"):
        return None
    if isinstance(encoder, CharacterEncoder):
        return Schema([ColSpec(DataType.string, encoder.feature)])
    if info.kind == "dataset":
        # No preprocessing follows, so the types are the model's. A collate may pad to any length.
        specs: list[Any] = [
            TensorSpec(rows.numpy().dtype, (-1,) * rows.ndim, name) for name, rows in batch.items()
        ]
        return Schema(specs)
    # MLflow lets any array through as objects of this shape.
    names = ["inputs", *info.named_inputs]
    return Schema([TensorSpec(np.dtype(object), (-1,), name) for name in names])


def _mlflow_type(kind: pa.DataType) -> DataType | Array:
    if pa.types.is_list(kind):
        return Array(_mlflow_type(kind.value_type))
    if pa.types.is_boolean(kind):
        return DataType.boolean
    if pa.types.is_integer(kind):
        return DataType.long
    return DataType.double if pa.types.is_floating(kind) else DataType.string


def _requirements(references: Sequence[str], code: Path, data_kind: str) -> list[str]:
    """List what pip must install, pinned as it is here. `code` holds the user's copied files."""
    names = {*_PREDICTION_DEPENDENCIES, *_distributions(_third_party_modules(references, code))}
    if data_kind == "text":
        names.add("tokenizers")
    if SHIPPED_MODELS["transformers"] in references:
        names.update(["transformers", "peft"])
    pins = set()
    for name in names:
        distribution = importlib.metadata.distribution(name)
        # A local version, such as torch's +cpu, names a build that PyPI does not have.
        public_version = distribution.version.partition("+")[0]
        pins.add(f"{distribution.name}=={public_version}")
    return sorted(pins, key=str.lower)


def _third_party_modules(references: Sequence[str], code: Path) -> set[str]:
    """Find the top-level modules that the model's code needs, and that are not copied with it."""
    needed = set()
    for reference in references:
        if not source_file(reference):
            module = reference.partition(":")[0]
            needed.add(module.partition(".")[0])
    copied: set[str] = set()
    for file in code.rglob("*.py"):
        needed.update(parts[0] for dots, parts in imports_of(file) if not dots)
        copied.update(part.removesuffix(".py") for part in file.relative_to(code).parts)
    return needed - copied - {"orchestrator", *sys.stdlib_module_names}


def _distributions(modules: set[str]) -> Iterator[str]:
    """Yield the distributions that provide the modules, and warn of those that pip cannot get."""
    if not modules:
        return  # The look-up reads every installed package's list of files.
    providers = importlib.metadata.packages_distributions()
    for module in sorted(modules):
        names = providers.get(module, [])
        yield from names
        if any(_is_installed_from_url(name) for name in names):
            logger.warning(
                f"The model needs {module}, which was not installed from a package index. "
                "Install it yourself where the model is used."
            )
        elif not names and importlib.util.find_spec(module):
            logger.warning(
                f"The model imports {module}, which is neither in its project nor a package that "
                "pip knows of. Put it on the path where the model is used."
            )


def _is_installed_from_url(name: str) -> bool:
    return bool(importlib.metadata.distribution(name).read_text("direct_url.json"))
