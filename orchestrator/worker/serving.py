"""One rank of a slot: it carries out one request after another."""

import sys
import traceback
from dataclasses import replace
from typing import Any

from orchestrator.failure import Failure, printable
from orchestrator.programs.contract import Killed
from orchestrator.training.contract import TrialData
from orchestrator.usercode.snapshot import locate_code
from orchestrator.worker.protocol import Channel, Delivery, TrialRequest
from orchestrator.worker.reporter import Reporter
from orchestrator.worker.runners import runner_for


class Worker:
    """Serves requests with no reset between them, as suits a single run or a child process."""

    def __init__(self, channel: Channel, **fields: Any) -> None:
        """`fields` go to each request's `Reporter`, which is a `Supervisor`."""
        self._channel, self._fields = channel, fields
        self._stores: dict[str, Any] = {}

    def handle(self, delivery: Delivery) -> None:
        """Carry out a request. Whatever the user's code raises ends it, and not the worker."""
        reporter = Reporter(self._channel, **self._fields)
        try:
            self._carry_out(delivery, reporter)
        except KeyboardInterrupt:
            reporter.end(state="cut off", needs_restart=True)
            raise
        except BaseException as error:
            self._on_error(error, reporter)

    def _carry_out(self, delivery: Delivery, reporter: Reporter) -> None:
        request, data = self._open(delivery)
        reporter.end(state="done", result=_run(request, data, reporter))

    def _on_error(self, error: BaseException, reporter: Reporter) -> None:
        state = "cut off" if isinstance(error, Killed) else "failed"
        reporter.end(state=state, failure=Failure.of(error))

    def _open(self, delivery: Delivery) -> tuple[TrialRequest, TrialData | None]:
        """Open a request and its data, and import all the code that it names."""
        request = delivery.request()
        request.experiment._learn_secrets()
        request = replace(request, experiment=locate_code(request.experiment, request.run))
        runner = runner_for(request.experiment)
        runner.import_code(request.experiment, request.run)
        if not runner.has_data:
            return request, None
        # One set at a time, so that a sweep over data settings stays flat.
        self._stores = {request.data_key: self._stores.get(request.data_key, {})}
        prepared = locate_code(delivery.data(), request.run)
        return request, prepared.open(self._stores[request.data_key])


class IsolatingWorker(Worker):
    """A worker in which each trial finds the process as the first one did."""

    def __init__(self, channel: Channel, has_gpu: bool = False, **fields: Any) -> None:
        import torch.distributed

        from orchestrator.usercode.isolation import Isolation

        super().__init__(channel, **fields)
        self._has_gpu = has_gpu
        self._had_group = torch.distributed.is_initialized()
        self._isolation = Isolation()

    def _carry_out(self, delivery: Delivery, reporter: Reporter) -> None:
        from orchestrator.usercode.isolation import NeedsFreshProcess
        from orchestrator.worker import diagnosis

        try:
            with self._isolation.trial():
                request, data = self._isolation.import_code(lambda: self._open(delivery))
                if self._has_gpu and data:
                    diagnosis.require_gpu(request.experiment.train.device)
                result = _run(request, data, reporter)
        except NeedsFreshProcess as error:
            failure = Failure.of(error.__cause__ or error)
            reporter.end(state="declined", failure=failure, needs_restart=True)
            return
        share = diagnosis.gpu_share()
        reporter.end(state="done", result=result, needs_restart=self._is_changed(), gpu_share=share)

    def _on_error(self, error: BaseException, reporter: Reporter) -> None:
        from orchestrator.worker import diagnosis

        if not reporter.echoes:  # For the run's log. A user who watches gets the failure itself.
            print(printable("".join(traceback.format_exception(error))), file=sys.stderr)
        lost = diagnosis.is_collective(error) or isinstance(error, Killed)
        reporter.end(
            state="cut off" if lost else "failed",
            failure=Failure.of(error),
            needs_restart=diagnosis.needs_restart(error) or self._is_changed(),
        )

    def _is_changed(self) -> bool:
        import torch.distributed

        lost_group = self._had_group and not torch.distributed.is_initialized()
        return lost_group or not self._isolation.is_reusable()


def _run(request: TrialRequest, data: TrialData | None, reporter: Reporter) -> Any:
    runner = runner_for(request.experiment)
    reporter.begin(request)
    if request.action == "test":
        return runner.finish(request, data, reporter)
    return runner.run(request, data, reporter)
