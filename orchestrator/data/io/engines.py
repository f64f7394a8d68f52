"""The two ways to map a function over the parts of the data. Both keep the parts' order."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import pyarrow as pa

from orchestrator.errors import OrchestratorError

Engine = Literal["ray", "local"]
Item = TypeVar("Item")
Result = TypeVar("Result")

READ_AHEAD_BYTES = 128 << 20
NODE = "ray.io/node-id"


def run(
    engine: Engine, function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Yield the function's result for each item, which should be small.

    An OrchestratorError or an OSError in a Ray task is raised here as itself.
    """
    if engine == "local":
        yield from map(function, items)
        return
    import ray

    # An item may hold a slice of a data frame, which only its own task should be sent.
    stored = [ray.put(item) for item in items]

    def compute(index: int) -> pa.Table:
        result: object
        try:
            result = function(ray.get(stored[index]))
        except (OrchestratorError, OSError) as error:
            result = error
        return packed(result)

    # A further process takes seconds to start, so each should have several items to do.
    concurrency = max(1, min(int(ray.cluster_resources().get("CPU", 1)), len(items) // 4))
    for table in tables_of(_dataset(compute, range(len(items)), concurrency)):
        for result in unpacked(table):
            if isinstance(result, Exception):
                raise result
            yield result


def stream(
    engine: Engine, read: Callable[[int], pa.Table], numbers: Sequence[int]
) -> Iterator[pa.Table]:
    """Yield the tables that `read` gives, with only a few of them in memory at once."""
    if engine == "local":
        return map(read, numbers)
    return tables_of(reading_ahead(_dataset(read, numbers, concurrency=1)))


def hold(read: Callable[[int], pa.Table], numbers: Sequence[int]) -> list[Any]:
    """Put the tables that `read` gives into Ray's object store, and return their references."""
    return list(_dataset(read, numbers, concurrency=1).to_arrow_refs())


def in_order(dataset: Any) -> Any:
    """Set a Ray Dataset to keep its order, and to run in silence."""
    context = dataset.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.enable_operator_progress_bars = False
    context.print_on_execution_start = False
    # A stream stands still during a validation, however long that takes.
    context.execution_no_progress_timeout_s = -1
    return dataset


def reading_ahead(dataset: Any) -> Any:
    """Set a Ray Dataset to run no further ahead of its reader than `READ_AHEAD_BYTES`."""
    from ray.data import ExecutionResources

    limits = ExecutionResources.for_limits(object_store_memory=READ_AHEAD_BYTES)
    dataset.context.execution_options.resource_limits = limits
    return dataset


def tables_of(dataset: Any) -> Iterator[pa.Table]:
    yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)


def packed(value: object) -> pa.Table:
    return pa.table({"value": pa.array([pickle.dumps(value)], pa.large_binary())})


def unpacked(table: pa.Table) -> Iterator[Any]:
    return (pickle.loads(cell.as_py()) for cell in table["value"])


def _dataset(compute: Callable[[int], pa.Table], numbers: Sequence[int], concurrency: int) -> Any:
    import ray.data

    def data_task(batch: Any) -> Iterator[pa.Table]:
        yield from map(compute, batch["item"].to_pylist())

    dataset = in_order(ray.data.from_items(list(numbers), override_num_blocks=len(numbers)))
    # No CPU is reserved, since training workers may hold them all.
    return dataset.map_batches(
        data_task,
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=0,
        compute=ray.data.TaskPoolStrategy(size=concurrency),
    )


def missing_on_other_nodes(paths: Sequence[str]) -> list[tuple[dict[str, Any], list[str]]]:
    """Return each other node that answers, with the absolute paths or globs that it cannot see."""
    import ray

    def missing() -> list[str]:
        absent = [path for path in paths if not Path(path).exists()]
        return [pattern for pattern in absent if not any(Path("/").glob(pattern[1:]))]

    task = ray.remote(num_cpus=0)(missing)
    this_node = ray.get_runtime_context().get_node_id()
    nodes_by_call = {}
    for node in ray.nodes():
        if node["Alive"] and node["NodeID"] != this_node:
            call = task.options(label_selector={NODE: node["NodeID"]}).remote()
            nodes_by_call[call] = node
    answered, silent = ray.wait(list(nodes_by_call), num_returns=len(nodes_by_call), timeout=60)
    for call in silent:
        ray.cancel(call)
    found = []
    for call in answered:
        with contextlib.suppress(ray.exceptions.RayError):  # That node has just left.
            found.append((nodes_by_call[call], ray.get(call)))
    return found
