"""The calling process as a job's one slot: a worker's work and leases, without Ray."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from orchestrator.cluster.messages import Reply, WorkerEvent
from orchestrator.cluster.reporter import Reporter
from orchestrator.cluster.resources import refuse_cuda_without_gpu
from orchestrator.cluster.work import carry_out
from orchestrator.config.experiment import Experiment
from orchestrator.environment import NO_GPUS, variables
from orchestrator.failure import Failure
from orchestrator.jobs.baselines import Baselines
from orchestrator.jobs.datasets import prepare_for, record_data
from orchestrator.jobs.leases import Context, TestLease, TrainLease
from orchestrator.jobs.requests import request_for
from orchestrator.programs.child import ForkServer
from orchestrator.runs.state import TrialState
from orchestrator.search.planner import Planner
from orchestrator.storage import Folder

if TYPE_CHECKING:
    from orchestrator.data.prepare.prepared import Prepared


@dataclass
class InProcess:
    experiment: Experiment
    planner: Planner
    context: Context
    run: Folder
    tick: Callable[[], None]
    baselines: Baselines
    _prepared: "Prepared | None" = None

    def train(self) -> None:
        refuse_cuda_without_gpu(self.experiment.scaling, self.experiment.train.device)
        if (workers := self.experiment.scaling.workers) > 1:
            self.context.journal.notice(f"This process stands for all {workers} workers.")
        self._prepare()
        for trial in () if self.context.interrupted else self.planner.unjudged():
            self.context.queue.submit(trial)
            self.context.queue.started(trial)
            self._serve("train", TrainLease(self.context, trial))

    def test(self, winner: TrialState) -> None:
        self._prepare()
        self._serve("test", lease := TestLease(self.context, winner))
        if lease.failure:
            raise lease.failure.as_error("Scoring the test split failed:\n")

    def _prepare(self) -> None:
        if not (self.experiment.run or self._prepared):
            self._prepared = prepare_for(self.context.journal, self.run, self.experiment, "local")
            record_data(self.context.journal, self._prepared, None)

    def _without_unbooked_gpus(self) -> tuple[Experiment, dict[str, str]]:
        """The settings and the variables that keep a trial with no GPU off this machine's."""
        experiment = self.experiment
        if experiment.scaling.gpus_per_worker != 0:
            return experiment, {}
        if experiment.run:
            return experiment, NO_GPUS
        # Our loop is told instead: CUDA reads the variables once, and a notebook may want it later.
        if experiment.train.device == "auto":
            train = experiment.train.model_copy(update={"device": "cpu"})
            return experiment.model_copy(update={"train": train}), {}
        return experiment, {}

    def _serve(self, action: Literal["train", "test"], lease: TrainLease | TestLease) -> None:
        def deliver(event: WorkerEvent) -> Reply:
            replies: list[Reply] = []
            with self.context.queue.changed:
                lease.heard(event.events, replies.append)
                if event.failure:
                    lease.failed(event.failure)
                elif event.state == "done":
                    lease.done(event.result)
                self.context.journal.sync()
                self.tick()
            return replies[0]

        if self._prepared:
            self.baselines.offer(lease.trial.key, self.experiment, self._prepared)
        experiment, hidden = self._without_unbooked_gpus()
        request = request_for(action, lease.trial, self.planner, self.run, experiment)
        reporter = Reporter(deliver, echoes=True, distributed=self.experiment.scaling.workers > 1)
        # An earlier `ray.init` in this process has put Ray's debugger in the place of pdb.
        hook = os.environ.get("PYTHONBREAKPOINT", "")
        debugger = variables(PYTHONBREAKPOINT="" if hook.startswith("ray.") else hook)
        with contextlib.closing(ForkServer()) as server, debugger, variables(**hidden):
            try:
                data = self._prepared.open() if self._prepared else None
                result = carry_out(request, data, reporter, server, scripts_here=True)
            except (Exception, SystemExit) as error:
                reporter.fail(Failure.of(error), cut_off=False, worker_unusable=False)
            except KeyboardInterrupt:
                reporter.decline()
                raise
            else:
                reporter.finish(result, worker_unusable=False)
