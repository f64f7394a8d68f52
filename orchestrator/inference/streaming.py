"""Predicting on Ray Data: one task reads the rows in order, and a pool of actors runs the model.

There is one reader, since a CSV file cannot be cut up unread, and only it knows where batches end.
"""

import functools
import logging
import os
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa
import ray
import ray.data
import torch

from orchestrator.data.io import engines
from orchestrator.data.io.engines import in_order, packed, reading_ahead, tables_of, unpacked
from orchestrator.environment import NO_GPUS, log_level, usable_resources
from orchestrator.errors import InputError, OrchestratorError, RunError
from orchestrator.failure import Failure
from orchestrator.inference.reading import Piece

Model = TypeVar("Model")
Result = TypeVar("Result")

MOST_ACTORS = 16
"""Each holds torch and the model in memory, and one reader seldom keeps more of them busy."""


def stream(
    read: Callable[[], Iterator[Piece]],
    load: Callable[[], Model],
    work: Callable[[Model, Piece], Result],
    paths: Sequence[str],
    warn: Callable[[str], None],
) -> Generator[Result, None, None]:
    """Yield each piece's result, in order. The model runs only on nodes that see `paths`."""
    # Ray Data tells of each execution, and gives advice on settings that are not the user's.
    with log_level("ray.data", logging.CRITICAL):
        with warnings.catch_warnings():
            # Ray has no named parameter for max_restarts yet.
            warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
            dataset = _dataset(read, load, work, _nodes_that_see(paths))
        try:
            for batch in tables_of(dataset):
                for notes, result in unpacked(batch):
                    for note in notes:
                        warn(note)
                    if isinstance(result, OrchestratorError):
                        raise result
                    yield result
        except ray.exceptions.RayError as error:
            raise RunError(f"Ray could not finish the work: {error}") from error


def _dataset(
    read: Callable[[], Iterator[Piece]],
    load: Callable[[], Any],
    work: Callable[[Any, Piece], Any],
    nodes: list[dict[str, Any]],
) -> Any:
    dataset = reading_ahead(in_order(ray.data.from_items([0])))
    # Each piece is a block of its own, which Ray would otherwise hold back to fill a large one.
    dataset.context.target_max_block_size = 1
    busy_gpus = ray.cluster_resources().get("GPU", 0) - ray.available_resources().get("GPU", 0)
    free_gpus = max(0, int(_total(nodes, "GPU") - busy_gpus))
    actors = max(1, min(free_gpus or _total(nodes, "CPU"), MOST_ACTORS))
    node_ids = ",".join(node["NodeID"] for node in nodes)
    # No CPU is reserved, since training workers may hold them all.
    shared: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow", "num_cpus": 0}
    # The reader runs on the caller's node, which has the files.
    here = {engines.NODE: ray.get_runtime_context().get_node_id()}
    pieces = dataset.map_batches(_read, fn_args=[read], label_selector=here, **shared)
    return pieces.map_batches(
        _Actor,
        fn_constructor_args=[load, work],
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_gpus=1 if free_gpus else 0,
        # By default a model that crashes its process is started again for ever.
        max_restarts=0,
        label_selector={engines.NODE: f"in({node_ids})"},
        **shared,
    )


def _total(nodes: Sequence[dict[str, Any]], resource: str) -> int:
    return sum(int(usable_resources(node).get(resource, 0)) for node in nodes)


def _read(_: pa.Table, read: Callable[[], Iterator[Piece]]) -> Iterator[pa.Table]:
    try:
        yield from map(packed, read())
    except Exception as error:
        yield packed(_as_our_error(error))


class _Actor:
    def __init__(self, load: Callable[[], Any], work: Callable[[Any, Piece], Any]) -> None:
        if not ray.get_gpu_ids():  # Ray leaves them in sight, and trials may hold them.
            os.environ.update(NO_GPUS)
        elif not torch.cuda.is_available():
            load = _refuse_gpu
        # The first piece loads the model, so that a failure is its result, and is not retried.
        self._model = functools.cache(load)
        self._work = work

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        for piece in unpacked(batch):
            if isinstance(piece, OrchestratorError):
                yield packed(([], piece))
                continue
            try:
                result = self._work(self._model(), piece)
            except Exception as error:
                result = _as_our_error(error)
            yield packed((piece.warnings, result))


def _refuse_gpu() -> None:
    raise InputError(
        "A GPU is booked for predicting, but torch cannot use it. Install a build of torch for "
        "CUDA on that node, or start Ray there with --num-gpus 0."
    )


def _as_our_error(error: Exception) -> OrchestratorError:
    """Wrap an error of the user's code so that it shows its own frames, without Ray's."""
    return error if isinstance(error, OrchestratorError) else RunError(str(Failure.of(error)))


def _nodes_that_see(paths: Sequence[str]) -> list[dict[str, Any]]:
    here = ray.get_runtime_context().get_node_id()
    others = [node for node, missing in engines.missing_on_other_nodes(paths) if not missing]
    return [*(node for node in ray.nodes() if node["NodeID"] == here), *others]
