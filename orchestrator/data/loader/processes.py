"""`data.loader_workers`: making batches in the processes of torch's DataLoader."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from orchestrator.errors import OrchestratorError
from orchestrator.training.randomness import keeping_random_state

Argument = TypeVar("Argument")
Result = TypeVar("Result")


class _Calls(Dataset[Any]):
    """A dataset whose item is the result of calling `make` with the index."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    def __getitem__(self, argument: Any) -> Any:
        try:
            return self._make(argument)
        except OrchestratorError as error:  # DataLoader would put a traceback in its message.
            return error


def _in_this_process(
    make: Callable[[Argument], Result], arguments: Iterator[Argument], ahead: float
) -> Iterator[Result]:
    seconds = 0.0  # The first result comes alone, since some callers want no other.
    while True:
        results = []
        deadline = time.perf_counter() + seconds
        with keeping_random_state():
            for argument in arguments:
                results.append(make(argument))
                if time.perf_counter() >= deadline:
                    break
        if not results:
            return
        yield from results
        seconds = ahead


def in_processes(
    make: Callable[[Argument], Result],
    arguments: Iterable[Argument],
    processes: int,
    ahead: float = 0.0,
) -> Iterator[Result]:
    """Map `make`, which may reseed the global generators, over the arguments in order.

    The processes are forked, since the user's modules exist only in this one. Without processes,
    it works `ahead` seconds at a time, since restoring the generators costs as much as a batch.
    """
    if not processes:
        yield from _in_this_process(make, iter(arguments), ahead)
        return
    with warnings.catch_warnings():
        # More processes than cores are right for items that wait for a disk or a server.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Calls(make),
            batch_size=None,
            sampler=arguments,
            num_workers=processes,
            collate_fn=lambda result: result,
            multiprocessing_context="fork",
            generator=torch.Generator(),  # or it would draw from the global one
        )
        results = iter(loader)
    for result in results:
        if isinstance(result, OrchestratorError):
            raise result
        yield result
