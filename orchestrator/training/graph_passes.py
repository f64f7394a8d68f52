"""Changes to a traced graph before it is compiled, so that it computes what the trace did."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

aten = torch.ops.aten

_OF_A_SHAPE = frozenset(
    {"bernoulli_.float", "bernoulli.p", "uniform_.default", "normal_.default"}
    | {"exponential_.default", "rand_like.default", "randn_like.default"}
)
"""Random operations that take a tensor only for its shape."""


class NotCompiled(Exception):
    """Its text is the reason, to follow the word "as"."""


class Draw(NamedTuple):
    """A random operation that is run eagerly, for a graph to take its result as an input."""

    operation: str
    like: tuple[list[int], list[int], torch.dtype] | None
    """The shape, strides and type of its first argument, if that is a tensor."""
    arguments: list[Any]
    keywords: dict[str, Any]
    dropout: int | None = None
    """The number of the dropout layer, if this is the scaled mask of one."""

    def __call__(self, dropout_rates: Sequence[float]) -> Tensor:
        arguments = self.arguments
        if self.like:
            shape, strides, dtype = self.like
            blank = torch.empty_strided(shape, strides, dtype=dtype)
            if self.dropout is not None:
                kept = 1 - dropout_rates[self.dropout]
                return blank.bernoulli_(kept).div_(kept)
            arguments = [blank, *arguments]
        name, overload = self.operation.split(".")
        drawn: Tensor = getattr(getattr(aten, name), overload)(*arguments, **self.keywords)
        return drawn


def marker_rates(layers: int) -> list[float]:
    """The rates that dropout layers have while they are traced, by which their masks are found."""
    return [0.3141592653589793 + number / 2**30 for number in range(layers)]


def check_operations(graph: GraphModule) -> None:
    """Refuse a trace that holds only for the values that it was made with."""
    for node in graph.graph.nodes:
        if node.op == "get_attr":
            if any(user.target is not aten.lift_fresh_copy.default for user in node.users):
                raise NotCompiled("it uses a tensor or a generator that cannot be watched")
        elif hasattr(node.target, "tags"):
            if node.target.namespace not in ("aten", "prims"):
                raise NotCompiled(f"it calls {node.target}")
            if _has_a_shape_from_values(node):
                raise NotCompiled("the shape of a tensor depends on the data")


def _has_a_shape_from_values(node: Any) -> bool:
    if node.target is aten.index.Tensor:
        kinds = [index.meta["val"].dtype for index in node.args[1] if index is not None]
        return torch.bool in kinds or torch.uint8 in kinds
    return torch.Tag.dynamic_output_shape in node.target.tags


def take_out_draws(graph: GraphModule, dropout_layers: int) -> list[Draw]:
    """Make each random tensor a further input.

    Inductor would draw other numbers. Told to use torch's generator, it may still change the order
    of the draws, and has been seen to read a dropout mask before filling it.
    """
    marked = [1 - rate for rate in marker_rates(dropout_layers)]
    draws = []
    for node in list(graph.graph.nodes):
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if not is_random or node.target is aten._scaled_dot_product_flash_attention_for_cpu.default:
            continue  # That attention is used only without dropout.
        draw = _draw_of(node)
        if node.target is aten.bernoulli_.float and draw.arguments and draw.arguments[0] in marked:
            draw = draw._replace(dropout=marked.index(draw.arguments[0]))
            _remove_scaling(graph, node)
        draws.append(draw)
        drawn = _add_input(graph, f"drawn_{len(draws)}")
        if node.target._schema.is_mutable:
            node.target, node.args = aten.copy_.default, (node.args[0], drawn)
        else:
            node.target, node.args = aten.clone.default, (drawn,)
        node.kwargs = {}
    return draws


def _remove_scaling(graph: GraphModule, mask: Node) -> None:
    """The draw divides the mask by the share that is kept, so the graph holds no rate."""
    scaling = mask.next
    if scaling.target is not aten.div_.Scalar or scaling.args != (mask, mask.args[1]):
        raise NotCompiled("this version of torch computes dropout in another way")
    scaling.replace_all_uses_with(mask)
    graph.graph.erase_node(scaling)


def _draw_of(node: Any) -> Draw:
    operation, tensors = node.target.__name__, node.all_input_nodes
    if tensors and operation not in _OF_A_SHAPE:
        raise NotCompiled(f"it draws random numbers by {operation}, from the values of a tensor")
    arguments = [list(value) if isinstance(value, list) else value for value in node.args]
    keywords = {key: value for key, value in node.kwargs.items() if key == "dtype"}
    if not tensors:
        return Draw(operation, None, arguments, keywords)
    result = node.meta["val"]
    like = list(result.shape), list(result.stride()), result.dtype
    return Draw(operation, like, arguments[1:], keywords)


def take_out_constants(graph: GraphModule) -> list[Tensor]:
    """Make each tensor that the code wrote out, as in `torch.tensor([1, 2])`, a further input."""
    constants = []
    for node in list(graph.graph.nodes):
        if node.op == "get_attr":
            constants.append(getattr(graph, node.target))
            for user in node.users:
                user.target = aten.clone.default
            node.replace_all_uses_with(_add_input(graph, f"constant_{len(constants)}"))
            graph.graph.erase_node(node)
    for name, _ in list(graph.named_buffers()):
        delattr(graph, name)
    return constants


def _add_input(graph: GraphModule, name: str) -> Node:
    first = next(node for node in graph.graph.nodes if node.op != "placeholder")
    with graph.graph.inserting_before(first):
        return graph.graph.placeholder(name)


def loosen_views(graph: GraphModule) -> None:
    """Inductor may lay a tensor out otherwise than it was traced, and a `view` of it then fails.

    A `reshape` may copy, which is as good unless something writes to that memory.
    """
    owners: dict[Node, Node] = {}
    written: set[Node] = set()
    for node in graph.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        is_alias = schema and any(result.alias_info for result in schema.returns)
        sources = node.all_input_nodes
        owners[node] = owners[sources[0]] if is_alias or node.target is operator.getitem else node
        if schema and schema.is_mutable:
            changed = node.args[0] if isinstance(node.args[0], list) else [node.args[0]]
            written.update(owners[tensor] for tensor in changed)
    for node in graph.graph.nodes:
        is_unwritten_view = node.target is aten.view.default and owners[node] not in written
        if is_unwritten_view or node.target is aten._unsafe_view.default:
            node.target = aten.reshape.default
