"""Tracing a function of tensors, and compiling it once for all the processes of a machine.

This is the only file that uses `make_fx` and Inductor, which torch does not make public. Whatever
goes wrong in them is a `NotCompiled`, and the caller then trains eagerly.

Inductor builds the whole graph as one extension module. That is stored under a description of what
was traced, so that another process loads it in milliseconds, with no trace and no compiler.
"""

import functools
import hashlib
import importlib.util
import logging
import operator
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from orchestrator.environment import log_level, variables
from orchestrator.training.randomness import keeping_random_state

Traced = Callable[[], tuple[list[Tensor], Any]]
"""Returns its results, and plain values that say what they are."""

_OPTIONS = {
    "cpp_wrapper": True,
    "fallback_random": True,  # so that dropout draws the masks that it draws eagerly
    "reorder_for_locality": False,  # and draws them in the same order
    "reorder_for_peak_memory": False,
    "size_asserts": False,  # The shapes are part of the description.
    "compile_threads": 1,
    "cpp_cache_precompile_headers": False,  # They cost more than they save on one file.
    "cpp.vec_isa_ok": True,  # Otherwise it imports torch in a new process for each instruction set.
}
_ENTRY = "inductor_entry_cpp"


class NotCompiled(Exception):
    """Its text is the reason, to follow the word "as"."""


class Kernel:
    """A compiled function. It changes its inputs in place, as the traced one did."""

    def __init__(self, library: Path, constants: list[Tensor], layout: Any) -> None:
        self.layout = layout
        self._constants = constants
        spec = importlib.util.spec_from_file_location(f"{library.stem}.{_ENTRY}", library)
        assert spec is not None
        address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
        with variables(_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR=str(address)):
            self._entry = getattr(importlib.util.module_from_spec(spec), _ENTRY)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(inputs + self._constants)
        return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(self._entry(handles))


_kernels: dict[str, Kernel | str] = {}
"""Those that this process has loaded, and the reason for each that it could not make."""


def compiler() -> str | None:
    """The path of the C++ compiler that Inductor would use."""
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", usual))


def kernel_for(
    description: Sequence[str], function: Traced, inputs: list[Tensor], least_operations: int = 0
) -> Kernel:
    """`function` uses the very tensors in `inputs`. It is run only if no process has compiled it.

    `description` must tell it from every function that computes something else.
    """
    settings = [compiler(), torch.get_num_threads(), torch.get_default_dtype()]
    settings.append(torch.are_deterministic_algorithms_enabled())
    text = "\n".join([_installation(), repr(settings), *description])
    key = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:40]
    if key not in _kernels:
        try:
            _kernels[key] = _load_or_build(key, function, inputs, least_operations)
        except NotCompiled as error:
            _kernels[key] = str(error)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            _kernels[key] = f"compiling it failed ({type(error).__name__}: {first_line:.200})"
    kernel = _kernels[key]
    if isinstance(kernel, str):
        raise NotCompiled(kernel)
    return kernel


@functools.cache
def _installation() -> str:
    """What a kernel depends on besides the model: torch, the processor and the trainer's code."""
    here = Path(__file__).parent
    code = hashlib.sha256()
    for file in [*sorted(here.glob("*.py")), here.parent / "task.py"]:
        code.update(file.read_bytes())
    processor = sorted(torch.cpu.get_capabilities().items())
    versions = [sys.version, torch.__version__, torch.version.git_version]
    return repr([*versions, processor, torch.backends.cpu.get_cpu_capability(), code.hexdigest()])


def _load_or_build(key: str, function: Traced, inputs: list[Tensor], least: int) -> Kernel:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    folder = Path(cache_dir()) / "orchestrator"
    folder.mkdir(mode=0o700, exist_ok=True)
    if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
        raise NotCompiled(f"{folder} belongs to another user")
    library, record = folder / f"k{key}.so", folder / f"k{key}.pt"
    with FileLock(folder / f"k{key}.lock"):  # A second worker waits here, and then loads.
        stored = _read_record(record, library)
        if stored is None:
            with warnings.catch_warnings(action="ignore"), log_level("torch", logging.CRITICAL):
                graph, layout = _trace(function, inputs)
                if len(graph.graph.nodes) - len(inputs) < least:
                    raise NotCompiled("it has too few operations to gain")
                built, constants = _compile(graph, inputs)
            library.unlink(missing_ok=True)  # Another process may have it mapped.
            shutil.copyfile(built, library)
            stored = {"layout": layout, "constants": constants, "digest": _digest(library)}
            torch.save(stored, record)
        return Kernel(library, stored["constants"], stored["layout"])


def _read_record(record: Path, library: Path) -> dict[str, Any] | None:
    """None unless both files are whole."""
    try:
        stored: dict[str, Any] = torch.load(record, weights_only=True)
        return stored if stored["digest"] == _digest(library) else None
    except Exception:
        return None


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _trace(function: Traced, inputs: list[Tensor]) -> tuple[torch.fx.GraphModule, Any]:
    """The function really runs, so its inputs and the random generators are put back after it."""
    from torch.fx.experimental.proxy_tensor import make_fx

    storages = [tensor.untyped_storage().data_ptr() for tensor in inputs if tensor.numel()]
    if len(set(storages)) < len(storages):
        raise NotCompiled("two of its tensors share their memory")
    layouts = []

    def results(*_: Tensor) -> list[Tensor]:
        tensors, layout = function()
        layouts.append(layout)
        return tensors

    before = [tensor.detach().clone() for tensor in inputs]
    try:
        with keeping_random_state():
            graph = make_fx(results, {torch.ops.aten._foreach_norm.Scalar: _norms})(*inputs)
    finally:
        for tensor, kept in zip(inputs, before, strict=True):
            if not torch.equal(tensor, kept):
                tensor.data.copy_(kept)
    for node in graph.graph.nodes:
        _check_operation(node)
    return graph, layouts[0]


def _norms(tensors: list[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    """Inductor would call back into Python for `_foreach_norm`."""
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def _check_operation(node: torch.fx.Node) -> None:
    aten = torch.ops.aten
    if node.op == "get_attr":
        if any(user.target is not aten.lift_fresh_copy.default for user in node.users):
            raise NotCompiled("it uses a tensor or a generator that cannot be watched")
    elif isinstance(node.target, torch._ops.OpOverload):
        if node.target.namespace not in ("aten", "prims"):
            raise NotCompiled(f"it calls {node.target}")
        if node.target is aten.index.Tensor:
            indices: Any = node.args[1]
            kinds = [index.meta["val"].dtype for index in indices if index is not None]
            depends_on_values = torch.bool in kinds or torch.uint8 in kinds
        else:
            depends_on_values = torch.Tag.dynamic_output_shape in node.target.tags
        if depends_on_values:
            raise NotCompiled("the shape of a tensor depends on the data")


def _loosen_views(graph: torch.fx.GraphModule) -> None:
    """Inductor may lay a tensor out otherwise than it was traced, and a `view` of it then fails.

    A `reshape` may copy, which is as good unless something writes to that memory.
    """
    aten = torch.ops.aten
    owners: dict[torch.fx.Node, torch.fx.Node] = {}
    written: set[torch.fx.Node] = set()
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
    graph.recompile()


def _compile(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> tuple[Path, list[Tensor]]:
    """Returns the extension module's file, and the constants that it takes after the inputs."""
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    counts = len(inputs), len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
    compiled: list[Any] = []

    def keep_compiled(inner: torch.fx.GraphModule, examples: Any, **options: Any) -> Any:
        # The module is called without torch's wrappers, so those must have nothing to do.
        if (len(examples), len(inner.graph.output_node().args[0])) != counts:  # type: ignore[arg-type]
            raise NotCompiled("it changes a tensor in a way that a graph cannot")
        compiled.append(compile_fx_inner(inner, examples, **options))
        return compiled[-1]

    for node in graph.graph.nodes:  # Inductor infers the shapes anew, and refuses the trace's.
        node.meta.clear()
    _loosen_views(graph)
    examples = [tensor.detach() for tensor in inputs]
    with (
        keeping_random_state(),
        torch.no_grad(),
        autograd_config.patch(enable_autograd_cache=False),
    ):
        compile_fx(graph, examples, inner_compile=keep_compiled, config_patches=dict(_OPTIONS))
    (result,) = compiled
    wrapper = result.current_callable.__globals__
    constants = [wrapper[name] for name in result.constants or ()]
    return Path(wrapper["inductor_entry"].__self__.__file__), constants
