"""A module's tensors to and from safetensors, with tied weights stored once."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from orchestrator.errors import InputError

# These suffixes name the parts of a tensor that safetensors has no type or layout for.
_COMPLEX = "::real_and_imaginary"
_SPARSE = ("::indices", "::values", "::size")


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict without its aliases, as `safetensors.torch.load_model` expects."""
    state = module.state_dict()
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise InputError(
                f"model: {name} in its state dict is no tensor, so safetensors cannot hold it."
            )
    dropped = aliases(state)
    return {name: tensor for name, tensor in state.items() if name not in dropped}


def load_weights(module: nn.Module, stored: Mapping[str, Tensor], source: str) -> None:
    """Load strictly, in place, so that ties and memory layouts stay as the module made them."""
    layouts = {name: buffer.layout for name, buffer in module.named_buffers()}
    stored = {
        name: tensor.to_sparse(layout=layouts.get(name)) if tensor.is_sparse else tensor
        for name, tensor in stored.items()
    }
    try:
        missing, unexpected = module.load_state_dict(stored, strict=False)
    except RuntimeError as error:
        raise InputError(f"The weights in {source} do not fit the model. {error}") from None
    missing = sorted(set(missing) - aliases(module.state_dict(), prefer=stored))
    if missing or unexpected:
        raise InputError(
            f"The weights in {source} do not fit the model. "
            f"Missing: {', '.join(missing) or 'none'}. "
            f"Not in the model: {', '.join(unexpected) or 'none'}."
        )


def aliases(state: Mapping[str, Tensor], prefer: Collection[str] = ()) -> set[str]:
    """Return the names whose memory another name holds. Those in `prefer` are kept first."""
    by_storage = defaultdict(list)
    for name, tensor in state.items():
        if not nn.parameter.is_lazy(tensor) and tensor.numel() and tensor.layout == torch.strided:
            by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append(name)
    dropped = set()
    for names in by_storage.values():
        if len(names) == 1:
            continue
        names.sort(key=lambda name: (name not in prefer, name))
        dropped |= set(names) - _names_to_keep(names, state)
    return dropped


def _names_to_keep(names: list[str], state: Mapping[str, Tensor]) -> set[str]:
    """Of tensors in one storage, keep the first that spans it, or else the first of each view."""
    views: dict[tuple[object, ...], str] = {}
    for name in names:
        tensor = state[name]
        if tensor.nbytes == tensor.untyped_storage().nbytes():
            return {name}
        views.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), name)
    return set(views.values())


def persistent_buffers(module: nn.Module) -> list[str]:
    """Return the names of the buffers that are saved with the weights."""
    saved = module.state_dict().keys()
    return [name for name, _ in module.named_buffers() if name in saved]


def to_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    parts: list[tuple[str, Tensor]] = []
    for name, tensor in tensors.items():
        parts.extend(_parts(name, tensor.detach()).items())
    # safetensors refuses tensors that are strided or share memory, so those are copied.
    users = Counter(part.untyped_storage().data_ptr() for _, part in parts)
    packed = {}
    for key, part in parts:
        is_shared = users[part.untyped_storage().data_ptr()] > 1
        packed[key] = part.to("cpu", copy=is_shared).contiguous()
    try:
        return safetensors.torch.save(packed)
    except KeyError as error:
        name = next(name for name, tensor in packed.items() if tensor.dtype in error.args)
        raise InputError(f"model: safetensors cannot hold {name}, a {error} tensor.") from None


def from_bytes(content: bytes, source: str) -> dict[str, Tensor]:
    try:
        tensors = safetensors.torch.load(content)
    except SafetensorError as error:
        raise InputError(f"{source} is damaged, or is no safetensors file: {error}") from None
    for key in [key for key in tensors if key.endswith(_COMPLEX)]:
        tensors[key.removesuffix(_COMPLEX)] = torch.view_as_complex(tensors.pop(key))
    for name in [key.removesuffix(_SPARSE[0]) for key in tensors if key.endswith(_SPARSE[0])]:
        indices, values, size = (tensors.pop(name + part) for part in _SPARSE)
        sparse = torch.sparse_coo_tensor(indices, values, size.tolist(), check_invariants=True)
        tensors[name] = sparse.coalesce()
    return tensors


def _parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        indices, values, size = (name + part for part in _SPARSE)
        layout = {indices: sparse.indices(), size: torch.tensor(sparse.shape)}
        return layout | _parts(values, sparse.values())
    if tensor.is_complex() and tensor.dtype != torch.complex64:
        return {name + _COMPLEX: torch.view_as_real(tensor.resolve_conj())}
    return {name: tensor.resolve_conj().resolve_neg()}
