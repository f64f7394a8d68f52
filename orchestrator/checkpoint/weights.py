"""A module's tensors to and from safetensors, with tied weights stored once."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from orchestrator.errors import InputError


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """The state dict without its aliases, as `safetensors.torch.load_model` expects it."""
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
    """The names whose memory is all held by another name. Those in `prefer` are kept first."""
    by_storage = defaultdict(list)
    for name, tensor in state.items():
        if not nn.parameter.is_lazy(tensor) and tensor.numel():
            by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append(name)
    dropped = set()
    for names in by_storage.values():
        if len(names) == 1:
            continue
        names.sort(key=lambda name: (name not in prefer, name))
        whole = [n for n in names if state[n].nbytes == state[n].untyped_storage().nbytes()]
        views = {(state[n].data_ptr(), state[n].shape, state[n].stride()): n for n in names[::-1]}
        dropped |= set(names) - set(whole[:1] or views.values())
    return dropped


def persistent_buffers(module: nn.Module) -> list[str]:
    """The names of the buffers that are saved with the weights."""
    saved = module.state_dict().keys()
    return [name for name, _ in module.named_buffers() if name in saved]


def to_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    # Copies, because safetensors refuses tensors that are strided or share memory.
    packed = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(packed)


def from_bytes(content: bytes, source: str) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(content)
    except SafetensorError as error:
        raise InputError(f"{source} is damaged, or is no safetensors file: {error}") from None
