"""Starting from saved weights, and choosing parameters by name."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from orchestrator.checkpoint import frozen, model_folder
from orchestrator.checkpoint.weights import aliases, from_bytes
from orchestrator.config.train import InitConfig
from orchestrator.errors import InputError, some, suggest
from orchestrator.storage import Folder
from orchestrator.training.matching import Layout, Matcher


def matching(names: Iterable[str], pattern: str, key: str) -> list[str]:
    """Return the names that a shell pattern covers. A module's name covers all that is in it."""
    names = list(names)
    found = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
    if not found:
        raise InputError(
            f"{key}: {pattern!r} matches no name in the model. {suggest(pattern, names)}"
        )
    return found


def matching_parameters(module: nn.Module, pattern: str, key: str) -> list[nn.Parameter]:
    named = dict(module.named_parameters(remove_duplicate=False))
    return [named[name] for name in matching(named, pattern, key)]


def freeze(module: nn.Module, patterns: Sequence[str]) -> None:
    """Freeze the matching parameters. A frozen batch norm also keeps its running statistics."""
    frozen = {p for each in patterns for p in matching_parameters(module, each, "train.freeze")}
    for parameter in frozen:
        parameter.requires_grad_(False)
    for layer in module.modules():
        if getattr(layer, "track_running_stats", False) and layer.weight in frozen:
            layer.eval()


def initialise(module: nn.Module, config: InitConfig, preprocessing: Mapping[str, Any]) -> str:
    """Load the tensors that fit. Returns sentences on what was left out, and on what is new."""
    folder, file = _weights_file(config)
    stored = from_bytes(model_folder.read_file(folder, file), f"train.init_from: {config.path}")
    if file == model_folder.WEIGHTS and folder.exists(model_folder.DESCRIPTION):
        stored |= frozen.read(folder, model_folder.read_description(folder).get("frozen", {}))
    state = module.state_dict()
    skipped = {n for each in config.skip for n in matching(state, each, "train.init_from.skip")}
    shared = [name for name in state if name in stored and name not in skipped]
    differences = ""
    before = stored_preprocessing(config) if "encoder" in preprocessing else {}
    if before:
        old = Layout.of(before)
        matcher = Matcher(old, Layout.of(preprocessing, like=old), str(config.path))
        stored |= matcher.matched(module, {name: stored[name] for name in shared}, bool(skipped))
        differences = matcher.differences()
    fitting = {name: stored[name] for name in shared if stored[name].shape == state[name].shape}
    if not fitting:
        raise InputError(
            f"train.init_from: no tensor in {config.path} fits the model by name and shape. "
            f"It has {some(stored)}; the model has {some(state)}."
        )
    module.load_state_dict(fitting, strict=False)
    left_out = {
        "Skipped for their shape": [name for name in shared if name not in fitting],
        "Skipped as asked": sorted(skipped),
        "Not in the file": sorted(state.keys() - stored.keys() - aliases(state, stored) - skipped),
        "Not in the model": sorted(stored.keys() - state.keys()),
    }
    details = "".join(f" {why}: {some(names)}." for why, names in left_out.items() if names)
    return f"Loaded {len(fitting)} tensors from {config.path}.{details}{differences}"


def stored_preprocessing(config: InitConfig) -> dict[str, Any]:
    """Return how the weights' data was encoded, or nothing if they come without a description."""
    folder, file = _weights_file(config)
    if file != model_folder.WEIGHTS or not folder.exists(model_folder.DESCRIPTION):
        return {}
    stored: dict[str, Any] = model_folder.read_description(folder)["preprocessing"]
    return stored if "encoder" in stored else {}


def _weights_file(config: InitConfig) -> tuple[Folder, str]:
    path = Folder.at(config.path)
    if path.name.endswith(".safetensors") and path.parent.exists(path.name):
        return path.parent, path.name
    found = model_folder.find_model(path, "train.init_from")
    return model_folder.require_single(found, "train.init_from"), model_folder.WEIGHTS
