"""Changes to a traced graph before it is compiled, so that it computes what the trace did."""

import operator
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

    def __call__(self) -> Tensor:
        name, overload = self.operation.split(".")
        arguments = self.arguments
        if self.like:
            shape, strides, dtype = self.like
            arguments = [torch.empty_strided(shape, strides, dtype=dtype), *arguments]
        drawn: Tensor = getattr(getattr(aten, name), overload)(*arguments, **self.keywords)
        return drawn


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


def take_out_draws(graph: GraphModule) -> list[Draw]:
    """Make each random tensor a further input.

    Inductor would draw other numbers. Told to use torch's generator, it may still change the order
    of the draws, and has been seen to read a dropout mask before filling it.
    """
    draws = []
    for node in list(graph.graph.nodes):
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if not is_random or node.target is aten._scaled_dot_product_flash_attention_for_cpu.default:
            continue  # That attention is used only without dropout.
        draws.append(_draw_of(node))
        drawn = _add_input(graph, f"drawn_{len(draws)}")
        if node.target._schema.is_mutable:
            node.target, node.args = aten.copy_.default, (node.args[0], drawn)
        else:
            node.target, node.args = aten.clone.default, (drawn,)
        node.kwargs = {}
    return draws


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
