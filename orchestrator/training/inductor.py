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
from orchestrator.training import graph_passes
from orchestrator.training.graph_passes import Draw, NotCompiled
from orchestrator.training.randomness import keeping_random_state

Traced = Callable[[], tuple[list[Tensor], Any]]
"""Returns its results, and plain values that say what they are."""

_OPTIONS = {
    "cpp_wrapper": True,
    "size_asserts": False,  # The shapes are part of the description.
    "compile_threads": 1,
    "cpp_cache_precompile_headers": False,  # They cost more than they save on one file.
    "cpp.vec_isa_ok": True,  # Otherwise it imports torch in a new process for each instruction set.
}
_GRAIN = 32_768
"""As in torch's own kernels, fewer elements than this are not worth a second thread."""
_ENTRY = "inductor_entry_cpp"


class Kernel:
    """A compiled function. It changes its inputs in place, as the traced one did."""

    def __init__(self, library: Path, record: dict[str, Any]) -> None:
        self.layout, self._constants = record["layout"], record["constants"]
        self._draws = [Draw(*draw) for draw in record["draws"]]
        spec = importlib.util.spec_from_file_location(f"{library.stem}.{_ENTRY}", library)
        assert spec is not None
        address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
        with variables(_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR=str(address)):
            self._entry = getattr(importlib.util.module_from_spec(spec), _ENTRY)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        drawn = [draw() for draw in self._draws]
        handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(
            inputs + drawn + self._constants
        )
        return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(self._entry(handles))


_kernels: dict[tuple[str, int], Kernel | str] = {}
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
    settings: list[Any] = [compiler(), torch.get_default_dtype()]
    settings.append(torch.are_deterministic_algorithms_enabled())
    text = "\n".join([_installation(), repr(settings), *description])
    key = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:40]
    here = key, torch.get_num_threads()
    if here not in _kernels:
        try:
            _kernels[here] = _load_or_build(key, function, inputs, least_operations)
        except NotCompiled as error:
            _kernels[here] = str(error)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            _kernels[here] = f"compiling it failed ({type(error).__name__}: {first_line:.200})"
    kernel = _kernels[here]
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
    # The loops of a small graph use one thread, so it serves whatever the number of threads.
    serial, threaded = folder / f"k{key}.so", folder / f"k{key}_{torch.get_num_threads()}.so"
    with FileLock(folder / f"k{key}.lock"):  # A second worker waits here, and then loads.
        if kernel := _load(serial) or _load(threaded):
            return kernel
        with warnings.catch_warnings(action="ignore"), log_level("torch", logging.CRITICAL):
            graph, layout = _trace(function, inputs)
            if len(graph.graph.nodes) - len(inputs) < least:
                raise NotCompiled("it has too few operations to gain")
            is_small = _largest_tensor(graph) < _GRAIN
            draws = graph_passes.take_out_draws(graph)
            constants = graph_passes.take_out_constants(graph)
            with keeping_random_state():
                examples = [*inputs, *(draw() for draw in draws), *constants]
                built, folded = _compile(
                    graph, examples, 1 if is_small else torch.get_num_threads()
                )
        library = serial if is_small else threaded
        library.unlink(missing_ok=True)  # Another process may have it mapped.
        shutil.copyfile(built, library)
        record = {
            "layout": layout,
            "constants": constants + folded,
            "draws": list(map(tuple, draws)),
            "digest": _digest(library),
        }
        torch.save(record, library.with_suffix(".pt"))
        return Kernel(library, record)


def _load(library: Path) -> Kernel | None:
    """None unless the module and the record beside it are both whole."""
    try:
        record = torch.load(library.with_suffix(".pt"), weights_only=True)
        if record["digest"] != _digest(library):
            return None
    except Exception:
        return None
    return Kernel(library, record)


def _largest_tensor(graph: torch.fx.GraphModule) -> int:
    values = [node.meta.get("val") for node in graph.graph.nodes]
    return max(value.numel() for value in values if isinstance(value, Tensor))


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
    graph_passes.check_operations(graph)
    return graph, layouts[0]


def _norms(tensors: list[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    """Inductor would call back into Python for `_foreach_norm`."""
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def _compile(
    graph: torch.fx.GraphModule, inputs: list[Tensor], threads: int
) -> tuple[Path, list[Tensor]]:
    """Returns the extension module's file, and constants of its own that follow the inputs."""
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    counts = len(inputs), len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
    compiled: list[Any] = []

    def keep_compiled(inner: torch.fx.GraphModule, examples: Any, **how: Any) -> Any:
        # The module is called without torch's wrappers, so those must have nothing to do.
        if (len(examples), len(inner.graph.output_node().args[0])) != counts:  # type: ignore[arg-type]
            raise NotCompiled("it changes a tensor in a way that a graph cannot")
        compiled.append(compile_fx_inner(inner, examples, **how))
        return compiled[-1]

    for node in graph.graph.nodes:  # Inductor infers the shapes anew, and refuses the trace's.
        node.meta.clear()
    graph_passes.loosen_views(graph)
    graph.recompile()
    options = _OPTIONS | {"cpp.threads": threads, "cpp.min_chunk_size": _GRAIN // 2}
    examples = [tensor.detach() for tensor in inputs]
    with (
        torch.no_grad(),
        autograd_config.patch(enable_autograd_cache=False),
    ):
        compile_fx(graph, examples, inner_compile=keep_compiled, config_patches=options)
    (result,) = compiled
    wrapper = result.current_callable.__globals__
    constants = [wrapper[name] for name in result.constants or ()]
    return Path(wrapper["inductor_entry"].__self__.__file__), constants
