"""The loop that keeps the slots supplied with trials."""

import time
from collections.abc import Callable
from typing import Literal

from orchestrator.cluster.capacity import alive_nodes, measure_cluster
from orchestrator.cluster.messages import Order
from orchestrator.cluster.pool import Pool
from orchestrator.cluster.resources import plan_shape
from orchestrator.cluster.sharing import require_shared_storage
from orchestrator.config.experiment import Experiment
from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import InputError, RunError
from orchestrator.failure import Failure
from orchestrator.jobs.datasets import Datasets
from orchestrator.jobs.leases import Context, TestLease, TrainLease, record_failure
from orchestrator.runs import layout
from orchestrator.runs.state import TrialState
from orchestrator.storage import Folder

_POLL_SECONDS = 0.1
_MEASURE_SECONDS = 2
_PATIENCE_SECONDS = 60
_MOST_PENDING = 4
"""Slots asked of an autoscaler beyond what fits now. Each costs a process on the driver's node."""


class Driver:
    def __init__(
        self,
        experiment: Experiment,
        context: Context,
        run: Folder,
        private: bool,
        tick: Callable[[], None],
    ) -> None:
        self._context, self._run, self._tick = context, run, tick
        self._journal, self._planner = context.journal, context.planner
        sweeping = self._journal.state.kind == "sweep"
        asked = experiment.sweep.concurrency if sweeping else 1
        self._concurrency = self._journal.state.planned if asked == "auto" else asked
        capacity = measure_cluster(private)
        self._last_ready = self._measured = time.monotonic()
        # From the plan and not from what is left of it: the number of threads shapes the last
        # bits of a result, so a resume must come to the same.
        at_once = min(self._concurrency, self._journal.state.planned)
        self._shape = plan_shape(experiment.scaling, experiment.train.device, at_once, capacity)
        self._fit_now = self._shape.slots_on(capacity.nodes)
        self._fit_at_most = capacity.most_slots(self._shape)
        self._grows = capacity.open_ended or bool(capacity.possible)
        require_shared_storage(run, experiment)
        self._announce(asked, at_once)
        self._pool = Pool(self._shape, experiment.scaling, private)
        self._datasets = Datasets(self._journal, run)
        swept = experiment.sweep.space if sweeping else {}
        varies = any(key.startswith(("data", "train.distill")) for key in swept)
        self._common_data = None if varies else experiment

    def train(self) -> None:
        """Until every trial has ended, or a signal has made them all write a checkpoint."""
        held = self._context.held
        while not self._interrupted and (outstanding := self._planner.outstanding(held)):
            self._resize(outstanding)
            # Data that every trial needs is started early, and its faults end the job.
            if not self._common_data or self._datasets.get(self._common_data, None):
                for trial in self._planner.waiting(self._pool.idle, held):
                    self._start(trial)
            self._poll()
        if self._interrupted and self._pool.busy:
            self._journal.record("notice", text="Writing checkpoints. Once more to leave at once.")
        while self._pool.busy:
            self._poll()

    def test(self, winner: TrialState) -> None:
        lease = TestLease(self._context, winner)
        while winner.key not in self._journal.state.tested and not self._interrupted:
            if lease.failure:
                kind = InputError if lease.failure.cause == "input" else RunError
                raise kind(f"Scoring the test split failed:\n{lease.failure}")
            self._resize(1)
            if self._pool.idle and not self._pool.busy and (order := self._order("test", winner)):
                self._pool.lease(order, lease)
            self._poll()

    def close(self) -> None:
        self._datasets.close()
        self._pool.close()

    @property
    def _interrupted(self) -> bool:
        return self._context.signals.received is not None

    def _announce(self, asked: int | str, at_once: int) -> None:
        fit = self._fit_at_most
        if asked != "auto" and at_once > fit:
            self._journal.notice(
                f"sweep.concurrency is lowered from {asked} to {fit}: the cluster holds no more."
            )
        many = (
            f"Up to {min(at_once, fit)} trials at a time" if min(at_once, fit) > 1 else "Training"
        )
        self._journal.record("notice", text=f"{many} on {self._shape}.")

    def _resize(self, outstanding: int) -> None:
        now = time.monotonic()
        if now - self._measured > _MEASURE_SECONDS:
            self._fit_now, self._measured = self._shape.slots_on(alive_nodes()), now
        wanted = min(self._fit_at_most, self._fit_now + _MOST_PENDING) if self._grows else 0
        self._pool.resize(min(outstanding, self._concurrency, max(self._fit_now, wanted, 1)))
        if self._pool.ready:
            self._last_ready = now
        elif not self._fit_now:
            self._journal.notice(f"Waiting for the cluster to grow by nodes for {self._shape}.")
        elif now - self._last_ready > _PATIENCE_SECONDS:
            self._journal.notice(f"Still waiting for {self._shape}. The cluster may be busy.")

    def _start(self, trial: TrialState) -> None:
        try:
            order = self._order("train", trial)
        except Exception as error:  # of this trial's own settings or data
            record_failure(self._journal, trial, Failure.of(error))
            return
        if order:
            self._journal.record("leased", trial=trial.key)
            self._journal.sync()
            self._pool.lease(order, TrainLease(self._context, trial))

    def _order(self, action: Literal["train", "test"], trial: TrialState) -> Order | None:
        """None while the trial's data is being prepared."""
        experiment = self._planner.experiment_for(trial)
        if not (data := self._datasets.get(experiment, trial.key)):
            return None
        # Frames stay behind: the workers get their rows from the prepared data.
        named = experiment.data.model_dump(mode="json", include=set(experiment.data.sources()))
        light: dict[str, object] = {"data": experiment.data.model_copy(update=named)}
        light |= {"seed": self._planner.seed_for(trial), "sweep": SweepConfig(space={})}
        experiment = experiment.model_copy(update=light)
        folder = layout.trial_folder(self._run, self._journal.state.kind, trial.key)
        return Order(action, experiment, data.fingerprint, data.reference, folder, self._run)

    def _poll(self) -> None:
        self._pool.poll(_POLL_SECONDS, self._journal.sync)
        self._journal.sync()
        self._tick()
