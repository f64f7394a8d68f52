"""Starting from saved weights, and choosing parameters by name."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from orchestrator.config.train import InitConfig
from orchestrator.errors import InputError, suggest
from orchestrator.storage import Folder
from orchestrator.training.saved_model import WEIGHTS
from orchestrator.training.weights import aliases, from_bytes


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
    stored = from_bytes(_read(Folder.at(config.path)), f"train.init_from: {config.path}")
    state = module.state_dict()
    skipped = {n for each in config.skip for n in matching(state, each, "train.init_from.skip")}
    shared = [name for name in state if name in stored and name not in skipped]
    fitting = {name: stored[name] for name in shared if stored[name].shape == state[name].shape}
    if not fitting:
        raise InputError(
            f"train.init_from: no tensor in {config.path} fits the model by name and shape. "
            f"It has {_some(stored)}; the model has {_some(state)}."
        )
    module.load_state_dict(fitting, strict=False)
    left_out = {
        "Skipped for their shape": [name for name in shared if name not in fitting],
        "Skipped as asked": sorted(skipped),
        "Not in the file": sorted(state.keys() - stored.keys() - aliases(state, stored) - skipped),
        "Not in the model": sorted(stored.keys() - state.keys()),
    }
    details = "".join(f" {why}: {_some(names)}." for why, names in left_out.items() if names)
    return f"Loaded {len(fitting)} tensors from {config.path}.{details}"


def _read(place: Folder) -> bytes:
    if place.name.endswith(".safetensors") and place.parent.exists(place.name):
        return place.parent.read(place.name)
    for name in (f"best/{WEIGHTS}", WEIGHTS):
        if place.exists(name):
            return place.read(name)
    raise InputError(
        f"train.init_from: {place} is no run folder, model folder or .safetensors file."
    )


def _some(names: Iterable[str], most: int = 12) -> str:
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more
