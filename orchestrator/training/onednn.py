"""Large float32 matrix products by oneDNN, in graphs that are compiled for a processor of AMD's.

Torch gives them to Intel's MKL, which does not use AVX-512 there, and takes nearly twice as long.
Inductor calls oneDNN only for weights that never change, so the graph calls an operator of ours.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

aten = torch.ops.aten

_LEAST_MULTIPLICATIONS = 4_000_000
_LEAST_SIDE = 8
"""MKL is faster at a smaller product, or a thinner one."""


def _product(left: Tensor, right: Tensor) -> Tensor:
    left, right = left.detach(), right.detach()  # One may be a parameter.
    if not torch.backends.mkldnn.enabled:
        return left.mm(right)
    if not (right.is_contiguous() or right.t().is_contiguous()):
        right = right.contiguous()  # With gaps in it, oneDNN is hundreds of times slower, or fails.
    linear = torch.ops.mkldnn._linear_pointwise.default
    result: Tensor = linear(left, right.t(), None, "none", [], "")
    return result


_library = torch.library.Library("orchestrator", "DEF")
_library.define("product(Tensor left, Tensor right) -> Tensor")
_library.impl("product", _product, "CPU")
_library.impl("product", torch.mm, "Meta")
_library.impl("product", torch.library.fallthrough_kernel, "Autograd")


def is_faster_here() -> bool:
    processor = torch.cpu.get_capabilities()
    is_amd = "AMD" in processor.get("cpu_name", "")
    return is_amd and bool(processor.get("avx512_f")) and torch.backends.mkldnn.is_available()


def take_large_products(graph: GraphModule) -> None:
    call = graph.graph.call_function
    for node in filter(_is_large_product, list(graph.graph.nodes)):
        *bias, left, right = node.args
        with graph.graph.inserting_before(node):
            result = call(torch.ops.orchestrator.product.default, (left, right))
            if bias:
                result = call(aten.add.Tensor, (result, bias[0]))
        result.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(result)
        graph.graph.erase_node(node)


def _is_large_product(node: Any) -> bool:
    if node.target not in (aten.mm.default, aten.addmm.default):
        return False
    if node.kwargs:  # They scale the product or the bias.
        return False
    left, right = (argument.meta["val"] for argument in node.args[-2:])
    (rows, inner), columns = left.shape, right.shape[1]
    if left.dtype != torch.float32 or min(rows, inner, columns) < _LEAST_SIDE:
        return False
    return bool(rows * inner * columns >= _LEAST_MULTIPLICATIONS)
