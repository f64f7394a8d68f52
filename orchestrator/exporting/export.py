"""The `export` function, which checks the request and puts the result in place once it is whole."""

import contextlib
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.checkpoint.model_folder import FOLDS, find_model, read_description
from orchestrator.errors import InputError, RunError, suggest
from orchestrator.exporting.earlier_export import require_earlier_export, write_manifest
from orchestrator.inference import ensemble
from orchestrator.overwriting import making_parents, not_ours
from orchestrator.storage import Folder

FORMATS = ("mlflow", "onnx", "transformers")
_ONNX_EXTRA = ("onnx", "onnxruntime", "onnxscript")


@dataclass(frozen=True)
class Exported:
    path: Path
    model_uri: str | None = None
    """The URI of the registered version, such as `models:/churn/3`."""
    tracking_uri: str | None = None
    """The URI of the store that the model is registered in, without any password."""


def export(
    directory: "str | os.PathLike[str]",
    format: str,
    output: "str | os.PathLike[str]",
    *,
    register: str | None = None,
    model: str | Callable[..., Any] | None = None,
    example: Any = None,
    adapter: bool = False,
) -> Exported:
    """Write a run's best model as an `mlflow` or `transformers` folder, or an `onnx` file.

    `register` is a name for it in MLflow's registry. `model` is the class, or its `file.py:name`,
    where the run holds no copy of it. `example` is data to try the model on in place of random
    inputs; a model that was trained on a torch Dataset needs it. With `adapter`, the transformers
    format keeps a LoRA adapter in files of its own, and else merges it.
    """
    _check_format(format, register)
    if adapter and format != "transformers":
        raise InputError(f"--adapter would have no effect with the {format} format.")
    for option, value in (("model", model), ("example", example)):
        if value is not None and format == "transformers":
            raise InputError(f"--{option} would have no effect with the {format} format.")
    folder = find_model(Folder.at(directory))
    path = _checked_output(output, format, folder)
    if format == "onnx":
        from orchestrator.exporting.onnx_graph import write_onnx

        with _draft(path, format) as draft:
            write_onnx(ensemble.load(folder, model), example, draft)
        return Exported(path)
    if format == "transformers":
        from orchestrator.exporting.transformers_folder import write_transformers

        with _draft(path, format) as draft:
            write_transformers(folder, adapter, draft)
            _write_manifest(draft, folder)
        return Exported(path)

    from orchestrator.exporting.mlflow_model import write_mlflow
    from orchestrator.exporting.registry import register_model

    with _draft(path, format) as draft:
        write_mlflow(folder, model, example, draft)
        _write_manifest(draft, folder)
        model_uri = tracking_uri = None
        if register is not None:
            model_uri, tracking_uri = register_model(draft, register, folder)
    return Exported(path, model_uri, tracking_uri)


def _check_format(format: str, register: str | None) -> None:
    if format not in FORMATS:
        raise InputError(f"There is no format {format!r}. {suggest(format, FORMATS)}")
    if register is not None:
        if format != "mlflow":
            raise InputError("Only a model in the mlflow format can be registered.")
        if not register.strip() or "/" in register or ":" in register:
            raise InputError(f"Cannot register {register!r}: MLflow takes a name without / or :.")
    if format == "onnx":
        absent = [name for name in _ONNX_EXTRA if not importlib.util.find_spec(name)]
        if absent:
            raise InputError(
                f"The onnx format needs {', '.join(absent)}. Install this package's extra: "
                "pip install '.[onnx]' in its source folder."
            )


def _checked_output(output: "str | os.PathLike[str]", format: str, model: Folder) -> Path:
    """Return the output's local path, which is free or holds an earlier export."""
    if (path := Folder.at(output).local) is None:
        raise InputError("The output should be a local path. Export there, then upload it.")
    if model.local and model.local.is_relative_to(path):
        raise InputError(f"{path} holds the model that is being exported. Choose another output.")
    require_earlier_export(path, format)
    return path


def _write_manifest(draft: Path, model: Folder) -> None:
    stored = model.read_json(FOLDS) if model.exists(FOLDS) else read_description(model)
    write_manifest(draft, {key: stored[key] for key in ("step", "metrics")})


@contextlib.contextmanager
def _draft(path: Path, format: str) -> Iterator[Path]:
    """Yield a scratch path. It and its siblings are moved into place if the block ends well."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(making_parents(path))
            scratch = Path(tempfile.mkdtemp(prefix=".export-", dir=path.parent))
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        try:
            (scratch / "new").mkdir()
            yield scratch / "new" / path.name
            require_earlier_export(path, format)  # Again, since an export can take minutes.
            # A large graph has its weights in a file beside it.
            made = sorted((scratch / "new").iterdir(), reverse=True)
            targets = {file: path.with_name(file.name) for file in made}
            for target in targets.values():
                if target.exists() and not path.exists():
                    raise not_ours(target, "part of an earlier export")
            for file, target in targets.items():
                _replace(target, file, aside=scratch / "old")
        except OSError as error:
            raise RunError(f"{path} was not written: {error}") from error


def _replace(target: Path, made: Path, aside: Path) -> None:
    """Move `made` to `target`. A rename replaces only a file, so a folder is first moved aside."""
    try:
        if target.is_dir():
            target.rename(aside)
        made.replace(target)
    except BaseException:
        if aside.exists() and not target.exists():
            aside.rename(target)
        raise
