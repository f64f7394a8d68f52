"""The function that Ray Train runs on each worker of a slot: one order after another."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import ray
import ray.train
import torch

from orchestrator.cluster.messages import Letter, Order, WorkerSetup
from orchestrator.cluster.reporter import Line, Reporter
from orchestrator.failure import Failure
from orchestrator.inference.sample_outputs import save_sample_outputs
from orchestrator.training.contract import TrialData
from orchestrator.training.loop import Trainer, score_test
from orchestrator.usercode.snapshot import locate_code


def serve(setup: WorkerSetup) -> None:
    _take_after_driver(setup)
    rank = ray.train.get_context().get_world_rank()
    line = Line(setup.mailbox, setup.slot, rank)
    opened: dict[str, TrialData] = {}
    line.send(Letter(end="ready"))
    while True:
        [reference] = ray.get(setup.mailbox.next_order.remote(setup.slot, rank))
        torch.set_num_threads(setup.threads)
        with _reporting(line) as reporter:
            reporter.finish(_carry_out(ray.get(reference), opened, reporter))


def _take_after_driver(setup: WorkerSetup) -> None:
    """Let the user's imports and relative paths mean here what they meant on the driver."""
    with contextlib.suppress(OSError):
        os.chdir(setup.directory)
    sys.path += [entry for entry in setup.import_path if entry not in sys.path]


def _carry_out(order: Order, opened: dict[str, TrialData], reporter: Reporter) -> Any:
    if order.data_key not in opened:
        opened.clear()  # one set at a time, so that a sweep over data settings stays flat
        opened[order.data_key] = locate_code(ray.get(order.data), order.run).open()
    experiment, data = locate_code(order.experiment, order.run), opened[order.data_key]
    if order.action == "test":
        scores = score_test(experiment, data, order.folder)
        if ray.train.get_context().get_world_rank() == 0:
            try:
                save_sample_outputs(experiment, data, order.folder)
            except Exception:  # a picture for the report is not worth a failed job
                traceback.print_exc()
        return scores
    return Trainer(experiment, data, order.folder, reporter).run()


@contextlib.contextmanager
def _reporting(line: Line) -> Iterator[Reporter]:
    """Whatever the user's code raises, `sys.exit` included, ends the order and not the worker."""
    reporter = Reporter(line)
    try:
        yield reporter
    except BaseException as error:
        traceback.print_exc()
        reporter.fail(Failure.of(error), cut_off=_is_collective(error), spoiled=_spoils(error))


def _is_collective(error: BaseException) -> bool:
    # Gloo's errors are plain RuntimeErrors that begin with the place in its source.
    from_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
    return from_gloo or isinstance(error, torch.distributed.DistError)


def _spoils(error: BaseException) -> bool:
    return isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError | MemoryError)
