"""Frozen weights, stored once for a job: `frozen/` has a file for each, named by its content."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from orchestrator.checkpoint.model_folder import find_frozen, frozen_file
from orchestrator.checkpoint.weights import from_bytes, to_bytes
from orchestrator.errors import InputError
from orchestrator.storage import Folder

_KEY = "tensor"


def digest(tensor: Tensor) -> str:
    content = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    found = hashlib.sha256(f"{tensor.dtype}{[*tensor.shape]}".encode())
    found.update(content.data)
    return found.hexdigest()[:32]


def store(job: Folder, tensors: Mapping[str, Tensor], digests: Mapping[str, str]) -> None:
    """Write the frozen weights that the job lacks. Trials that race write the same bytes."""
    sizes = (job / "frozen").sizes()
    missing = {}
    for name, content in digests.items():
        file = frozen_file(content)
        stored_size = sizes.get(file.removeprefix("frozen/"), 0)
        if stored_size <= tensors[name].nbytes:  # A whole file also has a header.
            missing[file] = tensors[name]
    for file, tensor in missing.items():
        job.write(file, to_bytes({_KEY: tensor}))
    if missing:
        (job / "frozen").sync()  # No checkpoint or model is whole without them.


def read(folder: Folder, digests: Mapping[str, str]) -> dict[str, Tensor]:
    """Read, by name, the frozen weights that a checkpoint or a model in `folder` leaves out."""
    tensors = {}
    job = find_frozen(folder, digests)
    for name, content in digests.items():
        file = frozen_file(content)
        tensor = from_bytes(job.read(file), str(job / file)).get(_KEY)
        if tensor is None or digest(tensor) != content:
            raise InputError(f"{job / file}, the frozen weight {name}, is damaged.")
        tensors[name] = tensor
    return tensors
