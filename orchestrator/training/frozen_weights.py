"""Which of a run's weights its checkpoints leave out."""

from collections.abc import Callable, Mapping

from torch import Tensor

from orchestrator.checkpoint import frozen
from orchestrator.checkpoint.weights import weights_of
from orchestrator.errors import StorageError
from orchestrator.storage import Folder
from orchestrator.task import Task
from orchestrator.training.build import own_module
from orchestrator.training.distributed import ProcessGroup

LocalWeights = Callable[[], Mapping[str, Tensor]]
"""Gives this worker's part of the weights."""


class FrozenWeights:
    """The parameters that need no gradient, for as long as they are as they began.

    A model may change them itself, as it does a teacher. From then on they are saved like others.
    """

    def __init__(self, task: Task, group: ProcessGroup) -> None:
        self._task = task
        self._group = group
        self.digests: dict[str, str] = {}
        """The digest of each whole tensor, by its name."""
        self._local_digests: dict[str, str] = {}

    def store(self, job: Folder) -> None:
        """Write them into the job's folder. Call this before the model is sharded."""
        module = own_module(self._task)
        named = module.named_parameters(remove_duplicate=False)
        names = {name for name, parameter in named if not parameter.requires_grad}

        def write() -> dict[str, str]:
            tensors = {k: v for k, v in weights_of(module).items() if k in names and _is_plain(v)}
            digests = {name: frozen.digest(tensor) for name, tensor in tensors.items()}
            try:
                frozen.store(job, tensors, digests)
            except OSError as error:
                raise StorageError.of(error, f"Cannot write the frozen weights in {job}") from error
            return digests

        self.digests = self._group.lead(write) if names else {}

    def watch(self, weights: LocalWeights) -> None:
        if self.digests and not self._task.frozen_base:
            local = weights()
            self._local_digests = {name: frozen.digest(local[name]) for name in self.digests}

    def drop_changed(self, weights: LocalWeights) -> None:
        if not self._local_digests:
            return
        local = weights()
        changed = []
        for name, digest in self._local_digests.items():
            if name not in local or frozen.digest(local[name]) != digest:
                changed.append(name)
        for name in set().union(*self._group.gather(changed)):
            del self.digests[name], self._local_digests[name]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not (tensor.is_sparse or tensor.is_quantized)
