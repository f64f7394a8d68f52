"""Fitting stored weights to a model whose columns, categories or classes are partly others.

Each position along an axis of a tensor gets a name, such as a category, and is moved to that name.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError, some

_ADVICE = "Name the layers that should start anew in train.init_from.skip."
# These are tuples, so that no category's name can equal them.
_UNKNOWN = ("unknown",)
_MISSING = ("missing",)
_DATE_INPUTS = 5
_DATE_AND_TIME_INPUTS = 7


class Input(NamedTuple):
    """One of a model's inputs, or one of a column's codes."""

    column: str
    encoding: str
    part: Hashable = None


@dataclass(frozen=True)
class Layout:
    """What a model's inputs and outputs mean, in their order."""

    info: DataInfo
    columns: list[str]
    inputs: list[Input]
    codes: dict[Input, list[Input]]
    """Each input that holds a category's code has a list of its codes."""
    outputs: list[str]
    unscaled: set[str]
    """These columns of numbers go in as they are."""

    @classmethod
    def of(cls, preprocessing: Mapping[str, Any], like: "Layout | None" = None) -> "Layout":
        """Read a layout. A name that `like` has with other letter case or spaces is spelled so."""
        info = DataInfo.from_json(preprocessing["info"])
        encoder = preprocessing["encoder"]
        table = encoder.get("columns", encoder)
        columns = table.get("inputs", [])
        inputs: list[Input] = []
        codes = {}
        unscaled = set()
        names = [column["name"] for column in columns]
        keys = _spelled_as(like.columns if like else [], names)
        for name, column in zip(keys, columns, strict=True):
            encoding = column.get("type", "number")
            parts = [Input(name, encoding, part) for part in _parts(column)]
            if encoding == "ordinal":
                inputs.append(Input(name, encoding))
                codes[inputs[-1]] = [Input(name, encoding, _UNKNOWN), *parts]
            else:
                inputs += parts
            if column.get("deviation", []) is None or encoder.get("normalize") is False:
                unscaled.add(name)
        if info.classes:
            outputs = [str(label) for label in info.classes]
        else:
            targets = table.get("targets" if info.kind == "series" else "scales", [])
            outputs = [target["name"] for target in targets]
        outputs = _spelled_as(like.outputs if like else [], outputs)
        return cls(info, keys, inputs, codes, outputs, unscaled)

    @property
    def all_codes(self) -> list[Input]:
        return [code for codes in self.codes.values() for code in codes]


@dataclass(frozen=True)
class Move:
    """How one axis of a stored tensor becomes that of the model's."""

    stored_size: int
    sources: tuple[int | None, ...]
    """This has the stored position for each of the model's, or None for one that is new."""
    new: Literal["zero", "mean", "fresh"] = "fresh"
    """A new position starts from this. An input of weight 0 and an average class change nothing."""

    @classmethod
    def between(cls, old: Sequence[Hashable], new: Sequence[Hashable], start: Any) -> "Move":
        positions = {name: position for position, name in enumerate(old)}
        return cls(len(old), tuple(positions.get(name) for name in new), start)

    @property
    def sizes(self) -> tuple[int, int]:
        return self.stored_size, len(self.sources)

    @property
    def changes(self) -> bool:
        return self.sources != tuple(range(self.stored_size))

    @property
    def reorders(self) -> bool:
        return any(source not in (None, position) for position, source in enumerate(self.sources))

    @property
    def keeps_any(self) -> bool:
        return any(source is not None for source in self.sources)


class Matcher:
    """Carries weights over from the `old` layout to the `new` one, or refuses to."""

    def __init__(self, old: Layout, new: Layout, source: str) -> None:
        self._old = old
        self._new = new
        self._source = source
        self._inputs = Move.between(old.inputs, new.inputs, "zero")
        self._outputs = Move.between(old.outputs, new.outputs, "mean")

    def differences(self) -> str:
        """Return sentences on what is new and what is gone."""
        old, new = self._old, self._new
        what = "classes" if new.info.classes else "targets"
        known = {*old.inputs, *old.all_codes}
        new_categories = []
        for value in (*new.inputs, *new.all_codes):
            is_category = isinstance(value.part, str)
            if is_category and value not in known and value.column in old.columns:
                new_categories.append(f"{value.part} in {value.column}")
        found = {
            "New columns": [name for name in new.columns if name not in old.columns],
            "Columns that are gone": [name for name in old.columns if name not in new.columns],
            "New categories": new_categories,
            f"New {what}": [name for name in new.outputs if name not in old.outputs],
            f"{what.title()} that are gone": [n for n in old.outputs if n not in new.outputs],
        }
        return "".join(f" {title}: {some(names)}." for title, names in found.items() if names)

    def matched(
        self, module: nn.Module, stored: Mapping[str, Tensor], skips: bool
    ) -> dict[str, Tensor]:
        """Rearrange the stored tensors for the module, which must have all of their names.

        `skips` says that the user has left some tensors out.
        """
        state = module.state_dict()
        declared = self._declared_moves(module)
        embeddings = _embedding_weights(module)
        input_weight = self._input_layer(module)
        result = {}
        for name, tensor in stored.items():
            moves = declared.get(name)
            if moves is None:
                moves = self._moves_by_size(tensor, state[name], name in embeddings)
                if name == input_weight:
                    moves[1] = self._inputs
            result[name] = _moved(tensor, state[name], moves)
        misfits = [name for name in result if result[name].shape != state[name].shape]
        if misfits and self._inputs.keeps_any and self._inputs_are_resized():
            raise self._refusal(f"{some(misfits)} cannot be matched to its inputs by name")
        if not skips:
            # Any other matrix as wide as the inputs might read them too.
            width = (len(self._new.inputs),)
            readers = [name for name, tensor in state.items() if tensor.shape[1:] == width]
            inputs_are_matched = bool(declared) or readers == [input_weight]
            self._refuse_mixing(inputs_are_matched)
        return result

    def _refuse_mixing(self, inputs_are_matched: bool) -> None:
        """Where the shapes agree, nothing else would show that the meanings do not."""
        old, new, inputs = self._old, self._new, self._inputs
        shared = set(old.columns) & set(new.columns)
        rescaled = sorted((old.unscaled ^ new.unscaled) & shared)
        if rescaled:
            raise self._refusal(f"data.normalize scales {some(rescaled)} in only one of the runs")
        if inputs.changes and len(old.inputs) == len(new.inputs):
            same_columns = all(
                before.column == now.column and before.encoding == now.encoding
                for before, now in zip(old.inputs, new.inputs, strict=True)
            )
            in_place = same_columns and not inputs.reorders
            if not in_place and not (inputs_are_matched and inputs.keeps_any):
                raise self._refusal("the weights would take one input for another")
        if self._outputs.reorders and len(old.outputs) == len(new.outputs):
            raise self._refusal(f"the weights have the outputs in the order {some(old.outputs)}")

    def _refusal(self, problem: str) -> InputError:
        return InputError(
            f"train.init_from: this data is not encoded like that of {self._source}, and "
            f"{problem}.{self.differences()} {_ADVICE}"
        )

    def _inputs_are_resized(self) -> bool:
        old, new = self._old.info, self._new.info
        widths_differ = len(self._old.inputs) != len(self._new.inputs)
        both_coded = bool(old.category_sizes and new.category_sizes)
        return widths_differ or (both_coded and old.category_sizes != new.category_sizes)

    def _declared_moves(self, module: nn.Module) -> dict[str, dict[int, Move]]:
        """Return the moves that a model's `named_axes` implies, if it has that method."""
        named_axes = getattr(module, "named_axes", None)
        if named_axes is None or not (self._old.info.bin_edges and self._inputs.keeps_any):
            return {}
        old_axes = named_axes(self._old.info, self._old.inputs, self._old.codes)
        new_axes = named_axes(self._new.info, self._new.inputs, self._new.codes)
        moves: dict[str, dict[int, Move]] = {}
        for name, axes in new_axes.items():
            if name not in old_axes:
                continue
            moves[name] = {}
            for axis, (new_names, start) in axes.items():
                old_names, _ = old_axes[name][axis]
                moves[name][axis] = Move.between(old_names, new_names, start)
        return moves

    def _input_layer(self, module: nn.Module) -> str | None:
        """Return the name of the first layer's weight, if that is a linear layer of all inputs."""
        for name, layer in module.named_modules():
            if next(layer.parameters(recurse=False), None) is not None:
                fits = isinstance(layer, nn.Linear) and layer.in_features == len(self._new.inputs)
                return _weight_name(name) if fits and self._inputs.keeps_any else None
        return None

    def _moves_by_size(
        self, stored: Tensor, current: Tensor, is_embedding: bool
    ) -> dict[int, Move]:
        """An axis that has grown or shrunk just as the inputs or the outputs have is theirs."""
        if stored.ndim != current.ndim:
            return {}
        moves = {}
        for axis, sizes in enumerate(zip(stored.shape, current.shape, strict=True)):
            holds_codes = is_embedding and axis == 0 and bool(self._new.codes)
            if sizes[0] == sizes[1] and not holds_codes:
                continue
            known = self._code_moves() if holds_codes else self._unit_moves(axis, current.ndim)
            fitting = [move for move in known if move.sizes == sizes and move.keeps_any]
            if len({move.sources for move in fitting}) == 1:
                moves[axis] = fitting[0]
        return moves

    def _unit_moves(self, axis: int, axes: int) -> list[Move]:
        """Return the moves that an axis might need, the likeliest first: a matrix's rows are
        outputs.
        """
        old, new = self._old.info, self._new.info
        inputs, outputs = [self._inputs], [self._outputs]
        if old.kind == new.kind == "series":  # A model may flatten the steps.
            inputs.append(_for_each_step(self._inputs, new.input_shape[0]))
            outputs.append(_for_each_step(self._outputs, new.label_shape[0]))
        if axes == 1:  # It may be a norm's scale, which must not start at 0.
            inputs = [Move(move.stored_size, move.sources) for move in inputs]
        return outputs + inputs if axis == 0 else inputs + outputs

    def _code_moves(self) -> list[Move]:
        """Return moves for each column's table of codes and for a joint one.

        A new code starts as the unknown one.
        """
        old, new = self._old.codes, self._new.codes
        tables = [(old[column], new[column]) for column in new if column in old]
        tables.append((self._old.all_codes, self._new.all_codes))
        moves = []
        for before, now in tables:
            known = set(before)
            names = [code if code in known else code._replace(part=_UNKNOWN) for code in now]
            moves.append(Move.between(before, names, "fresh"))
        return moves


def _moved(stored: Tensor, current: Tensor, moves: Mapping[int, Move]) -> Tensor:
    """Apply the moves, unless they do not give `stored` the shape of the `current` tensor."""
    moves = {axis: move for axis, move in moves.items() if move.changes}
    if not moves or stored.ndim != current.ndim:
        return stored
    for axis, (stored_size, size) in enumerate(zip(stored.shape, current.shape, strict=True)):
        fits = moves[axis].sizes == (stored_size, size) if axis in moves else stored_size == size
        if not fits:
            return stored
    result = stored
    fresh = torch.zeros(current.shape, dtype=torch.bool)
    for axis, move in moves.items():
        along_axis = [1] * current.ndim
        along_axis[axis] = -1
        is_new = torch.tensor([source is None for source in move.sources]).view(along_axis)
        sources = torch.tensor([source or 0 for source in move.sources])
        result = result.index_select(axis, sources)
        if move.new == "fresh":
            fresh |= is_new
        elif move.new == "zero":
            result = result.masked_fill(is_new, 0)
        else:
            kept = result.index_select(axis, (~is_new).flatten().nonzero()[:, 0])
            result = torch.where(is_new, kept.float().mean(axis, keepdim=True).to(kept), result)
    return torch.where(fresh, current.detach().to(result), result)


def _for_each_step(move: Move, steps: int) -> Move:
    sources = tuple(
        None if source is None else step * move.stored_size + source
        for step in range(steps)
        for source in move.sources
    )
    return Move(steps * move.stored_size, sources, move.new)


def _parts(column: Mapping[str, Any]) -> list[Hashable]:
    """Return what tells a column's inputs, or its codes, apart."""
    if "values" in column:
        return [*column["values"], _MISSING] if column["gaps"] else list(column["values"])
    if column.get("type") == "date":
        count = _DATE_AND_TIME_INPUTS if column["clock"] else _DATE_INPUTS
    elif column.get("type") == "list":
        count = len(column["mean"])
    else:
        count = 1
    return list(range(count))


def _embedding_weights(module: nn.Module) -> set[str]:
    return {
        _weight_name(name)
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    }


def _weight_name(layer_name: str) -> str:
    return f"{layer_name}.weight" if layer_name else "weight"


def _loose(name: str) -> str:
    return re.sub(r"[\s_]+", "", name.casefold())


def _spelled_as(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """Return the new names, each in its old spelling if that differs only in case or spaces."""
    old_names, new_names = set(old), set(new)
    unmatched = {_loose(name): name for name in old if name not in new_names}
    spelled = []
    for name in new:
        if name in old_names:
            spelled.append(name)
        else:
            spelled.append(unmatched.pop(_loose(name), name))
    return spelled
