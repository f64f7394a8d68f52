"""The user's `transform` and `collate`, and batches from the items of their dataset."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.config.data import DataConfig
from orchestrator.data.io import FORMAT
from orchestrator.data.io.blocks import Block
from orchestrator.data.loader import seeding
from orchestrator.datainfo import LABEL_MASK
from orchestrator.errors import InputError
from orchestrator.training.arguments import parameters_of
from orchestrator.training.randomness import keeping_random_state
from orchestrator.usercode.resolving import resolve

Batch = dict[str, Tensor]


def tensors(block: Block) -> Batch:
    return {name: torch.from_numpy(array) for name, array in block.items()}


def set_apart(block: Block) -> Batch:
    """Remove and return what only the loss needs, and `transform` and `collate` do not see."""
    names = ("soft_logits", "weights", LABEL_MASK)
    return tensors({name: block.pop(name) for name in names if name in block})


class BlockItems:
    """A block's rows, in the forms that a dataset's items have."""

    def __init__(self, block: Block) -> None:
        self._batch = tensors(block)

    def __getitem__(self, row: int) -> Any:
        item = {name: values[row] for name, values in self._batch.items()}
        if item.keys() == {"inputs", "labels"}:
            return item["inputs"], item["labels"]
        return item["inputs"] if len(item) == 1 else item


class Hooks:
    """Applies the user's `transform` and `collate`, with seeds that follow from an item's place."""

    def __init__(self, config: DataConfig, format: int = FORMAT) -> None:
        self.processes = config.loader_workers
        self._seeds = seeding.ItemSeeds(format)
        self._transform = resolve(config.transform, "data.transform") if config.transform else None
        self._collate = resolve(config.collate, "data.collate") if config.collate else None
        self.collates = bool(self._collate)
        self._label_keys = ("labels", "label", *config.targets)
        self.only_training_is_augmented = format >= 3
        self.knows_training = _takes_training(self._transform)
        self.collate_knows_training = False
        self._modules: list[nn.Module] = []
        if self.only_training_is_augmented:
            self.knows_training |= _forward_takes_training(self._transform)
            self.collate_knows_training = _takes_training(self._collate)
            self.collate_knows_training |= _forward_takes_training(self._collate)
            modules = [_module_of(self._transform), _module_of(self._collate)]
            self._modules = [module for module in modules if module is not None]

    def __bool__(self) -> bool:
        return bool(self._transform or self._collate)

    def batch(
        self,
        items: Any,
        rows: Sequence[int],
        seed: Sequence[int] = (),
        first: int = 0,
        training: bool = False,
    ) -> Batch:
        """Make a batch of some `items`. They are seeded by their positions: `first` and on."""
        with keeping_random_state():
            return self.reseeding_batch(items, rows, seed, first, training)

    def reseeding_batch(
        self, items: Any, rows: Sequence[int], seed: Sequence[int], first: int, training: bool
    ) -> Batch:
        """Do as `batch` does, for a caller that restores the global generators itself."""
        with self.in_mode(training):
            return self._batch(items, rows, seed, first, training)

    @contextlib.contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Put hooks that are modules in eval mode, unless `training`."""
        modules = [] if training else self._modules
        switched = [layer for module in modules for layer in module.modules() if layer.training]
        for module in modules:
            module.eval()
        try:
            yield
        finally:
            for layer in switched:
                layer.training = True

    def collated(self, items: list[Any], training: bool) -> Any:
        assert self._collate is not None
        options = {"training": training} if self.collate_knows_training else {}
        return self._collate(items, **options)

    def _batch(
        self, items: Any, rows: Sequence[int], seed: Sequence[int], first: int, training: bool
    ) -> Batch:
        def make_items(seed_for: seeding.Seed | None) -> list[Any]:
            if not seed_for:
                return self._fetch_all(items, rows, training)
            made = []
            for position, row in enumerate(rows, first):
                seed_for(position)
                made.append(self.transformed(items[row], training))
            return made

        made = self._seeds.make(make_items, seed)
        if not self._collate:
            return self._stacked(made)
        self._seeds.seed_all(*seed, first, 2)
        collated = self._named(self.collated(made, training))
        batch = {name: _tensor(value, name) for name, value in collated.items()}
        for name, values in batch.items():
            if values.shape[:1] != (len(rows),):
                raise InputError(
                    f"data.collate made {name!r} of shape {list(values.shape)} from {len(rows)} "
                    "items. Every tensor needs the items along its first axis."
                )
        return batch

    def _fetch_all(self, items: Any, rows: Sequence[int], training: bool) -> list[Any]:
        fetched: list[Any]
        if _fetches_in_batches(items):
            fetched = items.__getitems__(list(rows))
        else:
            fetched = [items[row] for row in rows]
        if not self._transform:
            return fetched
        return [self.transformed(item, training) for item in fetched]

    def _stacked(self, items: list[Any]) -> Batch:
        if all(type(item) is tuple and len(item) == 2 for item in items):
            inputs, labels = zip(*items, strict=True)
            if not isinstance(inputs[0], Mapping):
                return {"inputs": _stack(inputs, "inputs"), "labels": _stack(labels, "labels")}
        named = items if all(type(item) is dict for item in items) else [*map(self._named, items)]
        if any(item.keys() != named[0].keys() for item in named):
            raise InputError("The items of the data do not all have the same names.")
        columns = self._named({name: [item[name] for item in named] for name in named[0]})
        return {name: _stack(values, name) for name, values in columns.items()}

    def transformed(self, item: Any, training: bool) -> Any:
        """Apply the transform to an item's inputs, and leave its label as it is."""
        transform = self._transform
        if transform is None:
            return item
        options = {"training": training} if self.knows_training else {}

        def apply(inputs: Any) -> Any:
            changed = transform(inputs, **options)
            if changed is None:
                raise InputError("data.transform returned None. It should return the new inputs.")
            return changed

        if isinstance(item, Mapping):
            labels = {name: value for name, value in item.items() if name in self._label_keys}
            inputs = {name: value for name, value in item.items() if name not in labels}
            changed = apply(inputs["inputs"] if inputs.keys() == {"inputs"} else inputs)
            if not isinstance(changed, Mapping):
                changed = {"inputs": changed}
            return {**changed, **labels}
        if _has_parts(item):
            return (apply(item[0]), *item[1:])
        return apply(item)

    def _named(self, item: Any) -> dict[str, Any]:
        """Give the parts of an item or a batch the names that a task knows."""
        if isinstance(item, Mapping):
            return {"labels" if k in self._label_keys else k: v for k, v in item.items()}
        if not _has_parts(item):
            return {"inputs": item}
        if len(item) > 2:
            raise InputError(
                f"An item of the data has {len(item)} parts. It should be (inputs, label), or a "
                "mapping that gives each tensor a name."
            )
        named = dict(item[0]) if isinstance(item[0], Mapping) else {"inputs": item[0]}
        if len(item) == 2:
            named["labels"] = item[1]
        return named


def _fetches_in_batches(dataset: Any) -> bool:
    """Tell whether it has `__getitems__`, and no subclass has overridden just `__getitem__`."""
    for base in type(dataset).__mro__:
        if "__getitems__" in vars(base):
            return True
        if "__getitem__" in vars(base):
            return False
    return False


def _forward_takes_training(hook: Any) -> bool:
    module = _module_of(hook)
    return module is not None and _takes_training(module.forward)


def _takes_training(hook: Any) -> bool:
    return hook is not None and "training" in parameters_of(hook)


def _module_of(hook: Any) -> nn.Module | None:
    """Return the module that a hook is, is a method of, or binds arguments to."""
    hook = hook.func if isinstance(hook, functools.partial) else hook
    hook = getattr(hook, "__self__", hook)
    return hook if isinstance(hook, nn.Module) else None


def _has_parts(item: Any) -> bool:
    """Tell whether an item has parts, unlike a plain list of numbers."""
    if isinstance(item, list):
        return bool(item) and not isinstance(item[0], int | float)
    return isinstance(item, tuple)


def _tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"The data's {name!r} is a {type(value).__name__}, not a tensor or numbers. "
            "Convert it in the dataset, in data.transform or in data.collate."
        ) from None


def _stack(values: Sequence[Any], name: str) -> Tensor:
    kinds = set(map(type, values))
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # The slow way says why.
        if kinds == {Tensor}:
            return torch.stack(tuple(values))
        if kinds <= {int, float, bool, list}:
            return torch.tensor(values)
        if len(kinds) == 1 and isinstance(values[0], np.ndarray | np.generic):
            return torch.from_numpy(np.array(values))
    values = [_tensor(value, name) for value in values]
    shapes = {tuple(value.shape) for value in values}
    if len(shapes) > 1:
        one, other = sorted(shapes)[:2]
        raise InputError(
            f"The data's {name!r} has the shapes {list(one)} and {list(other)}. Give "
            "data.collate a function that pads a list of items into one batch."
        )
    return torch.stack(values)
