"""Starting from saved weights, and choosing parameters by name."""

import json
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from orchestrator.checkpoint import frozen, model_folder
from orchestrator.checkpoint.weights import aliases, from_bytes
from orchestrator.config.train import InitConfig
from orchestrator.errors import InputError, some, suggest
from orchestrator.storage import Folder


def matching(names: Iterable[str], pattern: str, key: str) -> list[str]:
    """The names that a shell pattern covers. A module's name covers all that is in it."""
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
    """A frozen batch norm also keeps its running statistics."""
    frozen = {p for each in patterns for p in matching_parameters(module, each, "train.freeze")}
    for parameter in frozen:
        parameter.requires_grad_(False)
    for layer in module.modules():
        if getattr(layer, "track_running_stats", False) and layer.weight in frozen:
            layer.eval()


def initialise(module: nn.Module, config: InitConfig) -> str:
    """Load the tensors that fit by name and shape. Returns a sentence on what was left out."""
    folder, file = _weights_file(config)
    stored = from_bytes(model_folder.read_file(folder, file), f"train.init_from: {config.path}")
    if file == model_folder.WEIGHTS and folder.exists(model_folder.DESCRIPTION):
        stored |= frozen.read(folder, model_folder.read_description(folder).get("frozen", {}))
    state = module.state_dict()
    skipped = {n for each in config.skip for n in matching(state, each, "train.init_from.skip")}
    shared = [name for name in state if name in stored and name not in skipped]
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
    return f"Loaded {len(fitting)} tensors from {config.path}.{details}"


def stored_preprocessing(config: InitConfig) -> dict[str, Any]:
    """Empty for weights that come without the description of how their data was encoded."""
    folder, file = _weights_file(config)
    if file != model_folder.WEIGHTS or not folder.exists(model_folder.DESCRIPTION):
        return {}
    stored: dict[str, Any] = model_folder.read_description(folder)["preprocessing"]
    return stored if "encoder" in stored else {}


def compare_preprocessing(config: InitConfig, preprocessing: Mapping[str, Any]) -> str | None:
    """A sentence on how this run's data is encoded unlike that of the weights, if it is."""
    folder, _ = _weights_file(config)
    stored = (
        model_folder.read_description(folder)["preprocessing"]
        if folder.exists(model_folder.DESCRIPTION)
        else {}
    )
    if "encoder" not in stored or "encoder" not in preprocessing:
        return None
    current = json.loads(json.dumps(dict(preprocessing)))
    before, now = _orders(stored), _orders(current)
    changed = [what for what in now if what in before and before[what] != now[what]]
    for what in changed:
        if sorted(before[what]) == sorted(now[what]) and not config.skip:
            key = {"input columns": "data.features", "targets": "data.target"}.get(what)
            advice = f"List them in that order in {key}, or name" if key else "Name"
            raise InputError(
                f"train.init_from: {config.path} has the same {what} in another order "
                f"({some(before[what])}), so its weights would mix them up. {advice} the layers "
                "that depend on the order in train.init_from.skip."
            )
    if _statistics(stored["encoder"]) != _statistics(current["encoder"]):
        changed.append("means and deviations")
    if not changed:
        return None
    return (
        f"The preprocessing is fitted anew, and differs from that of {config.path} in its "
        f"{some(changed)}. The loaded weights get other inputs or targets than they learnt on."
    )


def _orders(preprocessing: Mapping[str, Any]) -> dict[str, list[str]]:
    """The lists whose order gives a model's inputs and outputs their meaning."""
    encoder, kind = preprocessing["encoder"], preprocessing["info"]["kind"]
    orders = {"classes": [str(label) for label in preprocessing["info"].get("classes", ())]}
    if kind in ("table", "series"):
        columns = encoder.get("columns", encoder)
        orders["input columns"] = [column["name"] for column in columns["inputs"]]
        targets = columns["scales" if kind == "table" else "targets"]
        orders["targets"] = [column["name"] for column in targets]
        for column in columns["inputs"]:
            if "values" in column:
                orders[f"categories of {column['name']!r}"] = column["values"]
    return orders


def _statistics(stored: Any) -> list[Any]:
    if isinstance(stored, list):
        return [found for item in stored for found in _statistics(item)]
    if not isinstance(stored, dict):
        return []
    own = [stored[key] for key in ("mean", "std", "deviation") if key in stored]
    return own + _statistics([stored[key] for key in sorted(stored)])


def _weights_file(config: InitConfig) -> tuple[Folder, str]:
    place = Folder.at(config.path)
    if place.name.endswith(".safetensors") and place.parent.exists(place.name):
        return place.parent, place.name
    found = model_folder.find_model(place, "train.init_from")
    return model_folder.require_single(found, "train.init_from"), model_folder.WEIGHTS
