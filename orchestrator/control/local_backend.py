"""The calling process as a job's one slot, without Ray.

The trials run on the calling thread, where a debugger reaches them. The loop gets another.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from orchestrator.cluster.resources import Capacity, Shape, plan_shape, refuse_cuda_without_gpu
from orchestrator.config.scaling import ScalingConfig
from orchestrator.control import commands
from orchestrator.control.backend import Inbox, JobContext
from orchestrator.control.datasets import Datasets, Ready
from orchestrator.control.events import Event, SlotGranted, WorkerReported
from orchestrator.control.requests import Requests
from orchestrator.control.sizing import Sizing
from orchestrator.environment import NO_GPUS, variables
from orchestrator.errors import RunError
from orchestrator.forking.owner import Forker
from orchestrator.forking.server import limit_threads
from orchestrator.search.messages import ToScheduler
from orchestrator.search.replay import Replay
from orchestrator.search.schedulers import Scheduler, open_scheduler
from orchestrator.usercode.modules import forget_imported
from orchestrator.worker.protocol import Disconnected, Reply, TrialRequest, WorkerMessage
from orchestrator.worker.runners import runner_for
from orchestrator.worker.serving import IsolatingWorker, Worker

if TYPE_CHECKING:
    from orchestrator.data.prepare.prepared import Prepared

_SHAPE = Shape(workers=1, cpus=1, gpus=0)
_FORKER = Forker()
"""Its server stays for the next job, and ends with this process."""


@dataclass(frozen=True)
class _Delivery:
    trial_request: TrialRequest
    ready: Ready | None

    def request(self) -> TrialRequest:
        return self.trial_request

    def data(self) -> "Prepared":
        assert self.ready is not None
        return self.ready.prepared


class _Channel:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self.replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        """None says that the loop has ended."""

    def ask(self, message: WorkerMessage) -> Reply:
        self.send(message)
        if reply := self.replies.get():
            return reply
        self.replies.put(None)
        raise Disconnected("The job has ended.")

    def send(self, message: WorkerMessage) -> None:
        """Send the message, as a sign of progress.

        Nothing could end a trial that hangs here, and it may well be in a debugger.
        """
        self._inbox.post(replace(message, active=True))


class LocalBackend:
    def __init__(self, job: JobContext) -> None:
        experiment = job.experiment
        refuse_cuda_without_gpu(experiment.scaling, experiment.train.device)
        if (workers := experiment.scaling.workers) > 1:
            job.journal.notice(f"This process stands for all {workers} workers.")
        self.sizing = Sizing(_SHAPE, 1, Capacity([{"CPU": 1}]))
        self._job, self._runner = job, runner_for(experiment)
        self._is_sweep = job.journal.state.kind == "sweep"
        self._inbox = Inbox()
        self._channel = _Channel(self._inbox)
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        datasets = Datasets(job, "local", self._tasks.put, lambda: self._inbox.post(None))
        self._requests = Requests(job, datasets)
        self._scheduler: Scheduler | None = None
        self._worker: Worker | None = None
        self._libraries: Any = None
        """The loaded libraries that have thread pools. Finding them is slow, so it is done once."""
        self._slot = 0
        self._events: list[Event] = []
        self._unfit_ending: WorkerMessage | None = None
        """The ending of a trial that has left this process unfit for another."""

    def open_scheduler(self, replay: Replay) -> None:
        self._scheduler = open_scheduler(self._job.experiment, self._job.journal.state, replay)

    def now(self) -> float:
        return time.time()

    def receive(self, timeout: float) -> list[Event]:
        events = self._events + self._requests.poll()
        self._events = []
        for item in self._inbox.take(0 if events else timeout):
            if isinstance(item, BaseException):
                raise item
            if isinstance(item, WorkerMessage):
                events.append(WorkerReported(self._slot, 0, item))
                if item.needs_restart and self._is_sweep:
                    self._unfit_ending = item
        return events

    def execute(self, given: Sequence[commands.Command]) -> None:
        for command in given:
            if isinstance(command, commands.Answer):
                self._channel.replies.put(command.reply)
            elif isinstance(command, commands.StartTrial):
                self._start(command)
            elif isinstance(command, commands.PrepareData):
                self._requests.prepare(command.trial)
            elif isinstance(command, commands.DiscardFiles):
                self._requests.discard(command)
            elif isinstance(command, ToScheduler):
                assert self._scheduler is not None
                self._events += self._scheduler.answer(command)
        requests = [command for command in given if isinstance(command, commands.RequestSlots)]
        if requests and requests[-1].count:
            self._slot += 1
            ready = WorkerReported(self._slot, 0, WorkerMessage(state="ready"))
            self._events += [SlotGranted(self._slot, _SHAPE), ready]

    def host(self, loop: Callable[[], None]) -> None:
        errors: list[BaseException] = []

        def run_loop() -> None:
            try:
                loop()
            except BaseException as error:
                errors.append(error)
                self._channel.replies.put(None)
            self._tasks.put(None)

        thread = threading.Thread(target=run_loop, name="controller", daemon=True)
        thread.start()
        try:
            while task := self._tasks.get():
                task()
        except BaseException as error:  # such as a second Ctrl-C in a notebook
            self._inbox.post(error)
            raise
        finally:
            thread.join()
        if errors:
            raise errors[0]

    def close(self) -> None:
        pass

    def _start(self, command: commands.StartTrial) -> None:
        if ending := self._unfit_ending:
            text = (
                "A trial has left this process unfit for another. Resume the sweep without "
                "--in-process, which replaces such a worker."
            )
            if ending.state == "declined":
                text += f" Importing your code again gave:\n{ending.failure}"
            raise RunError(text)
        if self._is_sweep:
            # A searcher may use the global generators, so it runs only while the trial waits.
            command = replace(command, rungs=None)
        request, data = self._requests.build(command)
        self._tasks.put(lambda: self._serve(request, data))

    def _serve(self, request: TrialRequest, data: Ready | None) -> None:
        experiment, hidden = request.experiment, {}
        if experiment.scaling.gpus_per_worker == 0 and not self._runner.has_data:
            hidden = NO_GPUS
        elif experiment.scaling.gpus_per_worker == 0 and experiment.train.device == "auto":
            # Our loop is told instead: CUDA reads the variables once, and a notebook may want it.
            train = experiment.train.model_copy(update={"device": "cpu"})
            request = replace(request, experiment=experiment.model_copy(update={"train": train}))
        # An earlier `ray.init` in this process has put Ray's debugger in the place of pdb.
        hook = os.environ.get("PYTHONBREAKPOINT", "")
        debugger = {"PYTHONBREAKPOINT": "" if hook.startswith("ray.") else hook}
        with variables(**debugger, **hidden), self._limited_threads():
            if self._worker is None:
                self._worker = self._new_worker()
            self._worker.handle(_Delivery(request, data))

    def _new_worker(self) -> Worker:
        distributed = self._job.experiment.scaling.workers > 1
        fields: dict[str, Any] = {"echoes": True, "distributed": distributed, "forker": _FORKER}
        if not self._is_sweep:
            return Worker(self._channel, hosts_scripts=True, **fields)
        if self._runner.own_process:
            return Worker(self._channel, **fields)
        forget_imported()  # by the checks before the job, so that each trial imports it anew
        return IsolatingWorker(self._channel, **fields)

    def _limited_threads(self) -> contextlib.AbstractContextManager[object]:
        """Limit a trial's threads, unless it is a single run that has not asked for a number."""
        scaling = self._job.experiment.scaling
        if scaling.cpus_per_worker != "auto":
            count = scaling.cpus_per_worker
        elif self._is_sweep:
            count = _threads_on_ray(scaling)
        else:
            return contextlib.nullcontext()
        if self._is_sweep and self._runner.own_process:
            return variables(OMP_NUM_THREADS=str(count))
        import threadpoolctl
        import torch  # noqa: F401  (first, so that its libraries are found)

        if self._libraries is None:
            self._libraries = threadpoolctl.ThreadpoolController()
        return limit_threads(count, self._libraries)


def _threads_on_ray(scaling: ScalingConfig) -> int:
    """Return the threads that a lone trial would get on Ray. They shape a result's last bits."""
    one_cpu_worker = {"workers": 1, "gpus_per_worker": 0, "accelerator_type": None}
    capacity = Capacity([{"CPU": _cores()}])
    return plan_shape(scaling.model_copy(update=one_cpu_worker), "cpu", 1, capacity).cpus


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
