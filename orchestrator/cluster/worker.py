"""The function that Ray Train runs on each worker of a slot: one request after another."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import ray
import torch

from orchestrator.cluster.messages import Channel, TrialRequest, WorkerEvent, WorkerSetup
from orchestrator.cluster.reporter import Reporter
from orchestrator.failure import Failure
from orchestrator.inference.sample_outputs import save_sample_outputs
from orchestrator.training.contract import TrialData
from orchestrator.training.loop import Trainer, score_test
from orchestrator.usercode.snapshot import locate_code


def serve(setup: WorkerSetup) -> None:
    _take_after_driver(setup)
    rank = torch.distributed.get_rank()
    channel = Channel(setup.mailbox, setup.slot, rank)
    opened: dict[str, TrialData] = {}
    channel.send(WorkerEvent(state="ready"))
    while request := channel.next_request():
        torch.set_num_threads(setup.threads)
        with _reporting(channel) as reporter:
            reporter.finish(_carry_out(ray.get(request[0]), opened, reporter))


def _take_after_driver(setup: WorkerSetup) -> None:
    """Let the user's imports and relative paths mean here what they meant on the driver."""
    with contextlib.suppress(OSError):
        os.chdir(setup.directory)
    sys.path += [entry for entry in setup.import_path if entry not in sys.path]


def _carry_out(request: TrialRequest, opened: dict[str, TrialData], reporter: Reporter) -> Any:
    if request.data_key not in opened:
        opened.clear()  # one set at a time, so that a sweep over data settings stays flat
        opened[request.data_key] = locate_code(ray.get(request.data), request.run).open()
    experiment, data = locate_code(request.experiment, request.run), opened[request.data_key]
    if request.action == "test":
        scores = score_test(experiment, data, request.folder)
        if torch.distributed.get_rank() == 0:
            try:
                save_sample_outputs(experiment, data, request.folder)
            except Exception:  # a picture for the report is not worth a failed job
                traceback.print_exc()
        return scores
    return Trainer(experiment, data, request.folder, reporter).run()


@contextlib.contextmanager
def _reporting(channel: Channel) -> Iterator[Reporter]:
    """Whatever the user's code raises, `sys.exit` included, ends the request and not the worker."""
    reporter = Reporter(channel)
    try:
        yield reporter
    except BaseException as error:
        traceback.print_exc()
        unusable = isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError | MemoryError)
        reporter.fail(Failure.of(error), cut_off=_is_collective(error), worker_unusable=unusable)


def _is_collective(error: BaseException) -> bool:
    # Gloo's errors are plain RuntimeErrors that begin with the place in its source.
    from_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
    return from_gloo or isinstance(error, torch.distributed.DistError)
