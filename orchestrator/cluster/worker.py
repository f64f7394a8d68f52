"""The function that Ray Train runs on each worker of a slot: one request after another."""

import contextlib
import os
import sys
import traceback
from dataclasses import replace
from typing import Any

import ray
import torch

from orchestrator.cluster.diagnosis import is_collective, require_gpu, spoils_worker
from orchestrator.cluster.messages import Channel, TrialRequest, WorkerEvent, WorkerSetup
from orchestrator.cluster.reporter import Reporter
from orchestrator.config.experiment import Experiment
from orchestrator.data.loader.stores import Store
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.failure import Failure, printable
from orchestrator.inference.sample_outputs import save_sample_outputs
from orchestrator.training.contract import TrialData
from orchestrator.training.loop import Trainer, score_test
from orchestrator.training.sensitivity import keys_without_effect, no_effect_notice
from orchestrator.usercode.isolation import Isolation, NeedsFreshProcess
from orchestrator.usercode.resolving import resolve
from orchestrator.usercode.snapshot import locate_code


def serve(setup: WorkerSetup) -> None:
    _take_after_driver(setup)
    rank = torch.distributed.get_rank()
    channel = Channel(setup.mailbox, setup.slot, rank)
    torch.set_num_threads(setup.threads)
    worker = _Worker(setup.has_gpu)
    channel.send(WorkerEvent(state="ready"))
    while request := channel.next_request():
        worker.handle(request[0], Reporter(channel))


def _take_after_driver(setup: WorkerSetup) -> None:
    """Let the user's imports and relative paths mean here what they meant on the driver."""
    with contextlib.suppress(OSError):
        os.chdir(setup.directory)
    sys.path += [entry for entry in setup.import_path if entry not in sys.path]


class _Worker:
    def __init__(self, has_gpu: bool = False) -> None:
        self._has_gpu = has_gpu
        self._isolation = Isolation()
        self._stores: dict[str, dict[str, Store]] = {}

    def handle(self, reference: Any, reporter: Reporter) -> None:
        """Whatever the user's code raises, `sys.exit` too, ends the request and not the worker."""
        try:
            with self._isolation.trial():
                request, data = self._isolation.import_code(lambda: self._open(reference))
                if self._has_gpu:
                    require_gpu(request.experiment.train.device)
                result = _carry_out(request, data, reporter)
        except NeedsFreshProcess:
            reporter.decline()
        except BaseException as error:
            print(printable("".join(traceback.format_exception(error))), file=sys.stderr)
            unusable = spoils_worker(error) or not self._isolation.is_as_new()
            reporter.fail(Failure.of(error), cut_off=is_collective(error), worker_unusable=unusable)
        else:
            reporter.finish(result, worker_unusable=not self._isolation.is_as_new())

    def _open(self, reference: Any) -> tuple[TrialRequest, TrialData]:
        """Imports all the code that the request names."""
        request: TrialRequest = ray.get(reference)
        request = replace(request, experiment=locate_code(request.experiment, request.run))
        _import_code(request.experiment)
        # One set at a time, so that a sweep over data settings stays flat.
        self._stores = {request.data_key: self._stores.get(request.data_key, {})}
        # Fetched anew, since the user's dataset and transform may keep state.
        prepared: Prepared = locate_code(ray.get(request.data), request.run)
        return request, prepared.open(self._stores[request.data_key])


def _import_code(experiment: Experiment) -> None:
    experiment._learn_secrets()
    for key, named in experiment._references():
        resolve(named, key)


def _carry_out(request: TrialRequest, data: TrialData, reporter: Reporter) -> Any:
    settings = request.experiment
    if request.action == "train":
        return Trainer(settings, data, request.folder, reporter).run()
    for key in keys_without_effect(settings, data, locate_code(request.rivals, request.run)):
        reporter.notice(no_effect_notice(key))
    scores = score_test(settings, data, request.folder)
    if torch.distributed.get_rank() == 0:
        try:
            save_sample_outputs(settings, data, request.folder)
        except Exception as error:  # a picture for the report is not worth a failed job
            print(Failure.of(error), file=sys.stderr)
    return scores
