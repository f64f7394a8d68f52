"""All that a model's step can read, so that a recording of the step is used only while it holds.

A compiled graph or a CUDA graph repeats the tensor operations of one step, and none of its Python.
That is right as long as nothing changes that the Python reads: attributes, globals, closures and
the code itself. `model_walk` finds them. A model in which it meets an obstacle is not recorded.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from orchestrator.task import Task
from orchestrator.training.model_walk import REPLACEABLE, Attributes, Walk, gradient_settings


class ModelState:
    """A snapshot, by reference, of what a task's step reads, and of an optimizer's tensors."""

    def __init__(self, task: Task, optimizer: Optimizer | None = None) -> None:
        walk = Walk()
        try:
            walk.follow_task(task)
            if optimizer is not None:
                walk.follow_optimizer(optimizer)
        except Exception as error:  # Looking at an object may run its code, as a proxy's does.
            walk.refuse(f"looking at a value that it reads raised a {type(error).__name__}")
        self.description = walk.description
        """All but the tensors' values. It is equal for equal models in other processes."""
        self.tensors = walk.tensors
        self.dropouts = walk.dropouts
        """The stock dropout layers whose rates no other code reads. `description` lacks those."""
        self.dropout_rates = [layer.p for layer in self.dropouts]
        self.obstacle = walk.obstacle
        """Why no recording of the step would be safe, if so."""
        self.has_users_code = walk.has_users_code
        self.names = walk.names
        """The attributes that the model's code mentions."""
        self._containers, self._keys, self._values = walk.containers, walk.keys, walk.values
        self._sized, self._classes = walk.sized, walk.classes
        self._objects, self._ordered = walk.objects, walk.ordered
        self._optimizer_states = optimizer.state.values() if optimizer else ()
        self._kept_states = list(self._optimizer_states)  # so that their ids stay theirs
        self._parameters = [tensor for tensor in self.tensors if isinstance(tensor, nn.Parameter)]
        self._outline = self._current_outline()

    def is_untouched(self) -> bool:
        """Whether every value is the very object that it was. It takes microseconds."""
        if self._current_outline() != self._outline:
            return False
        try:
            current = map(operator.getitem, self._containers, self._keys)
            return all(map(operator.is_, current, self._values))
        except (LookupError, ValueError):  # A key or the content of a closure's cell is gone.
            return False

    def equals(self, other: "ModelState") -> bool:
        """Whether both have equal values and the very same tensors."""
        if self.description != other.description or self.dropout_rates != other.dropout_rates:
            return False
        return all(map(operator.is_, self.tensors, other.tensors))

    def restorer(self) -> Callable[[], None]:
        """Returns a function that puts the Python values back as they are now."""
        unique = {id(container): container for container in (*self._sized, *self._containers)}
        for members in REPLACEABLE:  # They gain the modules that torch imports during a step.
            unique.pop(id(members), None)
        copies: list[Any] = [(c, c.copy()) for c in unique.values() if isinstance(c, dict | list)]
        owners = {id(members): kind for kind, members in self._classes.items()}
        owners |= {id(c): c.owner for c in self._containers if isinstance(c, Attributes)}
        attributes = [
            (container, key, container[key])
            for container, key in zip(self._containers, self._keys, strict=True)
            if id(container) in owners
        ]

        def restore() -> None:
            for container, content in copies:
                if isinstance(container, list):
                    container[:] = content
                    continue
                for key in container.keys() - content.keys():
                    del container[key]
                container.update(content)
            for container, key, value in attributes:
                if container[key] is not value:
                    setattr(owners[id(container)], key, value)

        return restore

    def _current_outline(self) -> tuple[list[Any], ...]:
        return (
            list(map(id, self._optimizer_states)),
            list(map(len, self._sized)),
            list(map(list, self._ordered)),
            list(map(type, self._objects)),
            list(map(Tensor.data_ptr, self.tensors)),
            list(map(Tensor.stride, self._parameters)),
            list(map(gradient_settings, self._parameters)),
        )
