"""The function that Ray Train runs on each worker of a slot: one request after another."""

import contextlib
import importlib
import os
import sys
import threading
import traceback
from dataclasses import replace
from typing import Any

import ray

from orchestrator.cluster.channel import Channel
from orchestrator.cluster.messages import TrialRequest, WorkerEvent, WorkerSetup
from orchestrator.cluster.reporter import Reporter
from orchestrator.cluster.spares import take_on
from orchestrator.cluster.work import carry_out
from orchestrator.cluster.worker_variables import forget_ray_settings
from orchestrator.failure import Failure, printable
from orchestrator.programs.child import ForkServer
from orchestrator.programs.contract import Killed
from orchestrator.programs.running import directory_for
from orchestrator.training.contract import TrialData
from orchestrator.usercode.resolving import resolve
from orchestrator.usercode.snapshot import locate_code


def serve(setup: WorkerSetup) -> None:
    """A spare gets, as its one request, the setup of the job that it is to serve."""
    _take_after_driver(setup)
    rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    place = {"rank": rank, "workers": workers, "distributed": workers > 1}
    channel, host = Channel(setup.mailbox, setup.slot, rank), ray.util.get_node_ip_address()
    if setup.spare:
        _warm_up()
        channel.send(WorkerEvent(state="ready"))
        for adopted in channel.next_request():
            done = _join_job(adopted, rank)
            serve(adopted)
            done.set()
        return
    with contextlib.closing(ForkServer()) as server:
        worker = _Launcher(setup, server) if setup.launches else _Worker(setup, server)
        channel.send(WorkerEvent(state="ready"))
        while request := channel.next_request():
            worker.handle(request[0], Reporter(channel.send, host=host, **place))


def _warm_up() -> None:
    """Import what a first trial would, of ours alone."""
    for module in ("inference.ensemble", "inference.sample_outputs", "training.folds"):
        importlib.import_module(f"orchestrator.{module}")
    for module in ("data.prepare.prepared", "data.loader.rows", "usercode.isolation"):
        importlib.import_module(f"orchestrator.{module}")


def _join_job(setup: WorkerSetup, rank: int) -> threading.Event:
    """Ray ends a job's workers with its driver, but a spare belongs to another. So it ends with
    the job's mailbox, unless the event is set.
    """
    done = threading.Event()
    sys.path[:0] = [setup.directory, *setup.import_path[:1]]  # as Ray does for a job's own

    def end_with_the_job() -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(setup.mailbox.get.remote("nothing"))
        if not done.wait(0.2):
            os._exit(1)

    threading.Thread(target=end_with_the_job, daemon=True).start()
    with contextlib.suppress(OSError), open(setup.output or os.devnull, "ab") as output:  # noqa: PTH123
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    itself = ray.get_runtime_context().current_actor
    Channel(setup.mailbox, setup.slot, rank).send(WorkerEvent(state="placed", result=itself))
    return done


def _take_after_driver(setup: WorkerSetup) -> None:
    """Let the user's imports and relative paths mean here what they meant on the driver."""
    take_on(setup.directory, setup.environment)
    forget_ray_settings()
    if setup.umask is not None:
        os.umask(setup.umask)
    importlib.invalidate_caches()
    sys.path += [entry for entry in setup.import_path if entry not in sys.path]


def _located(request: TrialRequest) -> TrialRequest:
    request.experiment._learn_secrets()
    return replace(request, experiment=locate_code(request.experiment, request.run))


class _Launcher:
    """The user's code runs in processes of its own, and so cannot change this one."""

    def __init__(self, setup: WorkerSetup, server: ForkServer) -> None:
        os.environ["OMP_NUM_THREADS"] = str(setup.threads)
        self._server = server

    def handle(self, reference: Any, reporter: Reporter) -> None:
        try:
            outcome = carry_out(_located(ray.get(reference)), None, reporter, self._server)
        except Exception as error:
            reporter.fail(
                Failure.of(error), cut_off=isinstance(error, Killed), worker_unusable=False
            )
        else:
            reporter.finish(outcome, worker_unusable=False)


class _Worker:
    def __init__(self, setup: WorkerSetup, server: ForkServer) -> None:
        import torch

        from orchestrator.usercode.isolation import Isolation

        torch.set_num_threads(setup.threads)
        self._has_gpu, self._server, self._isolation = setup.has_gpu, server, Isolation()
        self._stores: dict[str, Any] = {}

    def handle(self, reference: Any, reporter: Reporter) -> None:
        """Whatever the user's code raises, `sys.exit` too, ends the request and not the worker."""
        from orchestrator.cluster import diagnosis
        from orchestrator.usercode.isolation import NeedsFreshProcess

        try:
            with self._isolation.trial():
                request, data = self._isolation.import_code(lambda: self._open(ray.get(reference)))
                if self._has_gpu and data:
                    diagnosis.require_gpu(request.experiment.train.device)
                result = carry_out(request, data, reporter, self._server)
        except NeedsFreshProcess:
            reporter.decline()
        except BaseException as error:
            print(printable("".join(traceback.format_exception(error))), file=sys.stderr)
            unusable = diagnosis.spoils_worker(error) or not self._is_as_new()
            cut_off = diagnosis.is_collective(error)
            reporter.fail(Failure.of(error), cut_off=cut_off, worker_unusable=unusable)
        else:
            share = diagnosis.gpu_share()
            reporter.finish(result, worker_unusable=not self._is_as_new(), gpu_share=share)

    def _is_as_new(self) -> bool:
        import torch.distributed

        return self._isolation.is_as_new() and torch.distributed.is_initialized()

    def _open(self, received: TrialRequest) -> tuple[TrialRequest, TrialData | None]:
        """Imports all the code that the request names."""
        request = _located(received)
        experiment = request.experiment
        here = directory_for(experiment.run, experiment.workdir)
        with contextlib.chdir(here) if experiment.run else contextlib.nullcontext():
            for key, named in experiment._references():
                resolve(named, key)
        if experiment.run:
            return request, None
        # One set at a time, so that a sweep over data settings stays flat.
        self._stores = {request.data_key: self._stores.get(request.data_key, {})}
        # Fetched anew, since the user's dataset and transform may keep state.
        prepared = locate_code(ray.get(request.data), request.run)
        return request, prepared.open(self._stores[request.data_key])
