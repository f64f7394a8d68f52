"""Tracing a function of tensors, and compiling it once for all the processes of a machine.

This is the only file that uses `make_fx` and Inductor, which torch does not make public. Whatever
goes wrong in them is a `NotCompiled`, and the caller then trains eagerly.

Inductor builds the whole graph as one extension module. That is stored under a description of what
was traced, so that another process loads it in milliseconds, with no trace and no compiler.
"""

import contextlib
import functools
import gc
import hashlib
import importlib.util
import logging
import os
import shutil
import stat
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from orchestrator.environment import log_level, variables
from orchestrator.training import graph_passes, onednn
from orchestrator.training.graph_passes import Draw, NotCompiled
from orchestrator.training.randomness import keeping_random_state


class Computation(NamedTuple):
    """What a kernel is made from."""

    function: Callable[[], tuple[list[Tensor], Any]]
    """Returns its results, and plain values that say what they are."""
    inputs: list[Tensor]
    """The very tensors that the function uses."""
    dropout_layers: int = 0
    """So many have `graph_passes.marker_rates` while the function runs."""
    least_operations: int = 0
    """A graph with fewer is not compiled."""


class Trace(NamedTuple):
    """A graph that takes the computation's inputs, then the draws, and then the constants."""

    graph: torch.fx.GraphModule
    layout: Any
    draws: list[Draw]
    constants: list[Tensor]


_OPTIONS = {
    "cpp_wrapper": True,
    "size_asserts": False,  # The shapes are part of the description.
    "compile_threads": 1,
    "cpp_cache_precompile_headers": False,  # They cost more than they save on one file.
    "cpp.vec_isa_ok": True,  # Otherwise it imports torch in a new process for each instruction set.
}
_GRAIN = 32_768
"""As in torch's own kernels, fewer elements than this are not worth a second thread."""
_OBJECTS_BETWEEN_COLLECTIONS = 500_000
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

    def __call__(self, inputs: list[Tensor], dropout_rates: Sequence[float]) -> list[Tensor]:
        drawn = [draw(dropout_rates) for draw in self._draws]
        handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(
            inputs + drawn + self._constants
        )
        return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(self._entry(handles))


_kernels: dict[tuple[str, int], Kernel | str] = {}
"""Those that this process has loaded, and the reason for each that it could not make."""
_other_work: ContextVar[Callable[[], None] | None] = ContextVar("other_work", default=None)


def compiler() -> str | None:
    """The path of the C++ compiler that Inductor would use."""
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", usual))


def kernel_for(description: Sequence[str], computation: Computation) -> Kernel:
    """Load or build the kernel. The function is run only if no process has compiled it.

    `description` must tell it from every function that computes something else.
    """
    settings: list[Any] = [compiler(), torch.get_default_dtype()]
    settings.append(torch.are_deterministic_algorithms_enabled())
    text = "\n".join([_installation(), repr(settings), *description])
    key = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:40]
    here = key, torch.get_num_threads()
    if here not in _kernels:
        try:
            _kernels[here] = _load_or_build(key, computation)
        except NotCompiled as error:
            _kernels[here] = str(error)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            _kernels[here] = f"compiling it failed ({type(error).__name__}: {first_line:.200})"
    kernel = _kernels[here]
    if isinstance(kernel, str):
        raise NotCompiled(kernel)
    return kernel


@contextlib.contextmanager
def before_waiting(work: Callable[[], None] | None) -> Iterator[None]:
    """Inside, `work` is done first if another process is building the kernel that is wanted."""
    token = _other_work.set(work)
    try:
        yield
    finally:
        _other_work.reset(token)


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[None]:
    lock = FileLock(file)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        if work := _other_work.get():
            with before_waiting(None):
                work()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """The compiler makes millions of objects, and next to no garbage among them."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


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


def _load_or_build(key: str, computation: Computation) -> Kernel:
    folder = _private_folder()
    # The loops of a small graph use one thread, so it serves whatever the number of threads.
    serial, threaded = folder / f"k{key}.so", folder / f"k{key}_{torch.get_num_threads()}.so"
    with _locked(folder / f"k{key}.lock"):  # A second worker waits here, and then loads.
        if kernel := _load(serial) or _load(threaded):
            return kernel
        try:
            return _build(computation, serial, threaded)
        except Exception as error:
            if not _is_compiler_failure(error):
                raise
        # A Ctrl-C, which the run survives until its next checkpoint, kills the C++ compiler.
        return _build(computation, serial, threaded)


def _is_compiler_failure(error: Exception) -> bool:
    from torch._inductor.exc import CppCompileError

    return isinstance(getattr(error, "inner_exception", error), CppCompileError)


def _private_folder() -> Path:
    """The folder of the kernels. They are programs, so nobody else may be able to put one there."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    folder = Path(cache_dir()) / "orchestrator"
    folder.mkdir(mode=0o700, exist_ok=True)
    own, above = folder.lstat(), folder.parent.stat()
    is_private = own.st_uid == os.getuid() and not own.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    anyone_may_rename = above.st_mode & stat.S_IWOTH and not above.st_mode & stat.S_ISVTX
    if not is_private or anyone_may_rename or above.st_uid not in (os.getuid(), 0):
        raise NotCompiled(f"another user could change {folder}")
    return folder


@_collecting_seldom()
def _build(computation: Computation, serial: Path, threaded: Path) -> Kernel:
    """Inductor starts from an empty cache each time.

    Its own may hold what a killed compiler left, or code that was made for another processor.
    """
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    with warnings.catch_warnings(action="ignore"), log_level("torch", logging.CRITICAL):
        graph, layout, draws, constants = _trace(computation)
        if len(graph.graph.nodes) - len(computation.inputs) < computation.least_operations:
            raise NotCompiled("it has too few operations to gain")
        is_small = _largest_tensor(graph) < _GRAIN
        library, threads = (serial, 1) if is_small else (threaded, torch.get_num_threads())
        rates = graph_passes.marker_rates(computation.dropout_layers)
        with (
            keeping_random_state(),
            tempfile.TemporaryDirectory(dir=library.parent) as scratch,
            temporary_cache_dir(scratch),
        ):
            examples = [*computation.inputs, *(draw(rates) for draw in draws), *constants]
            built, folded = _compile(graph, examples, threads)
            built.replace(library)
    record = {
        "layout": layout,
        "constants": constants + folded,
        "draws": [tuple(draw) for draw in draws],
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


def _trace(computation: Computation) -> Trace:
    """The function really runs, so its inputs and the random generators are put back after it."""
    from torch.fx.experimental.proxy_tensor import make_fx

    inputs = computation.inputs
    layouts = []

    def results(*_: Tensor) -> list[Tensor]:
        tensors, layout = computation.function()
        layouts.append(layout)
        return tensors

    before = [tensor.detach().clone() for tensor in inputs]
    try:
        with keeping_random_state():
            graph = make_fx(results, {torch.ops.aten._foreach_norm.Scalar: _norms})(*inputs)
            generator_after = torch.get_rng_state()
    finally:
        for tensor, kept in zip(inputs, before, strict=True):
            if not torch.equal(tensor, kept):
                tensor.data.copy_(kept)
    graph_passes.check_operations(graph)
    draws = graph_passes.take_out_draws(graph, computation.dropout_layers)
    with keeping_random_state():
        for draw in draws:
            draw(graph_passes.marker_rates(computation.dropout_layers))
        if not torch.equal(torch.get_rng_state(), generator_after):
            raise NotCompiled("it rewinds torch's random generator, as torch.utils.checkpoint does")
    constants = graph_passes.take_out_constants(graph)
    graph.recompile()
    return Trace(graph, layouts[0], draws, constants)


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

    if onednn.is_faster_here():
        onednn.take_large_products(graph)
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
