"""The loop that keeps the slots supplied with trials."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from orchestrator.cluster.capacity import alive_nodes, measure_cluster, on_this_node
from orchestrator.cluster.messages import TrialRequest
from orchestrator.cluster.packing import Packing
from orchestrator.cluster.pool import Pool
from orchestrator.cluster.resources import plan_shape, without_one_cpu
from orchestrator.cluster.sharing import require_shared_storage
from orchestrator.cluster.spares import Spares
from orchestrator.config.experiment import Experiment
from orchestrator.config.program import kind_of
from orchestrator.data.io import users_tasks
from orchestrator.failure import Failure
from orchestrator.jobs.baselines import Baselines
from orchestrator.jobs.datasets import Datasets
from orchestrator.jobs.leases import Context, TestLease, TrainLease
from orchestrator.jobs.requests import request_for
from orchestrator.runs.state import TrialState
from orchestrator.search.components import build_components
from orchestrator.search.planner import Planner
from orchestrator.search.tuner import tuning
from orchestrator.storage import Folder

_POLL_SECONDS = 0.1
_MEASURE_SECONDS = 2
_PATIENCE_SECONDS = 60
_MOST_PENDING = 4
"""Slots asked of an autoscaler beyond what fits now."""
_SHAPE_THE_DATA = ("data", "train.distill", "train.init_from", "model.pretrained")


class Driver:
    def __init__(
        self,
        experiment: Experiment,
        planner: Planner,
        context: Context,
        run: Folder,
        private: bool,
        spares: Spares | None,
        tick: Callable[[], None],
        baselines: Baselines,
    ) -> None:
        self._context, self._run, self._tick = context, run, tick
        self._experiment, self._planner = experiment, planner
        self._journal, self._queue = context.journal, context.queue
        sweeping = self._journal.state.kind == "sweep"
        asked = experiment.sweep.concurrency if sweeping else 1
        self._concurrency = self._journal.state.planned if asked == "auto" else asked
        capacity = self._capacity = measure_cluster(private)
        self._last_ready = self._measured = time.monotonic()
        # From the plan and not from what is left of it: the number of threads shapes the last
        # bits of a result, so a resume must come to the same.
        at_once = min(self._concurrency, self._journal.state.planned)
        self._shape = plan_shape(experiment.scaling, experiment.train.device, at_once, capacity)
        self._packing = Packing() if experiment.scaling.gpus_per_worker == "pack" else None
        self._shape = replace(self._shape, gpus=1) if self._packing else self._shape
        self._fit_now = self._shape.slots_on(capacity.nodes)
        self._fit_at_most = capacity.most_slots(self._shape)
        self._grows = capacity.open_ended or bool(capacity.possible)
        require_shared_storage(run, experiment)
        self._announce(asked, at_once)
        program = experiment.run and kind_of(experiment.run)
        self._pool = Pool(self._shape, experiment.scaling, private, program, spares)
        self._datasets = Datasets(self._journal, run, baselines)
        swept = experiment.sweep.space if sweeping else {}
        varies = any(key.startswith(_SHAPE_THE_DATA) for key in swept)
        self._common_data = None if varies or experiment.run else experiment
        self._repeats = confirm.top * confirm.seeds if (confirm := experiment.sweep.confirm) else 0
        self._queue.dispatch = self._dispatch

    def train(self) -> None:
        """Until every trial has ended, or a signal has made them all write a checkpoint."""
        # Data that every trial needs is started early, and its faults end the job.
        self._serve(lambda: not self._common_data or self._datasets.get(self._common_data, None))
        state, queue = self._journal.state, self._queue
        if state.kind == "sweep" and self._planner.searching() and not self._interrupted:
            sweep, seed = self._experiment.sweep, self._experiment.seed
            parts = build_components(sweep, seed, state.objectives, state.format)
            relays = self._pool.mailbox, on_this_node()
            with tuning(self._planner, parts, queue, self._run, *relays) as tuner:
                self._serve(lambda: tuner.done() and (tuner.exception() or not queue.waiting))
            tuner.result()
            self._serve(lambda: not queue.running)  # the repeats wait for the whole search
            if sweep.scheduler != "asha" and all(t.status == "completed" for t in state.searched):
                self._journal.notice("sweep.scheduler stopped no trial. Check its max_t or grace.")
        with queue.changed:
            for trial in () if self._interrupted else self._planner.unjudged():
                queue.submit(trial)
        self._serve(lambda: not (queue.waiting or queue.running))

    def test(self, winner: TrialState) -> None:
        lease = TestLease(self._context, winner)

        def tested() -> bool:
            if lease.failure:
                raise lease.failure.as_error("Scoring the test split failed:\n")
            done = winner.key in self._journal.state.tested
            free = self._pool.idle and not self._pool.busy
            if free and not done and (request := self._request("test", winner)):
                self._pool.lease(request, lease)
            return done

        self._serve(tested)

    def close(self) -> None:
        self._datasets.close()
        self._pool.close()

    @property
    def _interrupted(self) -> bool:
        return self._context.interrupted

    def _announce(self, asked: int | str, at_once: int) -> None:
        fit = self._fit_at_most
        if asked != "auto" and at_once > fit and not self._packing:
            self._journal.notice(
                f"sweep.concurrency is lowered from {asked} to {fit}: the cluster holds no more."
            )
        many = f"Up to {most} trials at a time" if (most := min(at_once, fit)) > 1 else "Training"
        self._journal.record("notice", text=f"{many} on {self._shape}.")

    def _serve(self, until: Callable[[], object]) -> None:
        """The one loop of a job. After a signal it ends as soon as the trials have left."""
        received: list[tuple[int, int, bytes]] = []
        while True:
            with self._queue.changed:
                self._pool.handle(received)
                self._resize()
                over = until() or (self._interrupted and not self._queue.running)
                self._dispatch()
                if not self._queue.undecided:  # or else the verdict is about to write it all
                    self._journal.sync()
                self._tick()
            if over:
                return
            received = self._pool.wait(_POLL_SECONDS)

    def _dispatch(self) -> None:
        """Give the waiting trials to the idle slots. Tune's thread calls this too."""
        for trial in self._queue.startable():
            self._repack()
            if self._interrupted or not self._pool.idle:
                break
            begun = trial.repeat or trial.total_steps
            if trial.number and not begun and self._planner.out_of_time():
                self._queue.end(trial)  # it was drawn in time, but had to wait
                continue
            lease = TrainLease(self._context, trial, self._packing, self._shape.gpus)
            try:
                request = self._request("train", trial)
            except Exception as error:  # of this trial's own settings or data
                lease.failed(Failure.of(error))
                continue
            if request:
                self._queue.started(trial)
                self._pool.lease(request, lease)
        self._pool.flush(first=self._journal.sync)

    def _repack(self) -> None:
        if not (packing := self._packing):
            return
        more = self._planner.outstanding() > 1  # or new slots would not be worth their start
        if more and packing.measured(share := self._pool.gpu_share):
            text = (
                f"A trial took {share:.0%} of its GPU's memory: up to {packing.together} on a card."
            )
            self._journal.record("notice", text=text)
        if (gpus := packing.gpus(self._queue.waiting)) != self._shape.gpus:
            self._shape = replace(self._shape, gpus=gpus)
            self._pool.reshape(self._shape)
            self._fit_now = self._shape.slots_on(alive_nodes())
            self._fit_at_most = self._capacity.most_slots(self._shape)

    def _resize(self) -> None:
        if self._interrupted:
            if self._queue.slots and self._queue.running:
                text = "Writing checkpoints. Once more to leave at once."
                self._journal.record("notice", text=text)
            self._queue.slots = 0
            return
        self._repack()
        now = time.monotonic()
        if now - self._measured > _MEASURE_SECONDS:
            self._fit_now, self._measured = self._shape.slots_on(alive_nodes()), now
        wanted = min(self._fit_at_most, self._fit_now + _MOST_PENDING) if self._grows else 0
        # One slot stays for the winner's test, and enough for the repeats that follow a search.
        work = self._planner.outstanding() - len(self._queue.held)
        scored = (trial.best_step is not None for trial in self._journal.state.searched)
        if work < 1 and not self._experiment.run and any(scored):
            work = 1
        work = max(work, self._repeats if self._planner.searching() else 0)
        size = min(work, self._concurrency, max(self._fit_now, wanted, 1))
        if users_tasks.may_be_starved() and not self._grows:
            size = min(size, self._shape.slots_on(without_one_cpu(alive_nodes())))
            self._pool.forgo_spares()
        self._pool.resize(size)
        self._queue.slots = max(len(self._pool), 1)
        if self._pool.ready:
            self._last_ready = now
        elif not self._fit_now:
            self._journal.notice(f"Waiting for the cluster to grow by nodes for {self._shape}.")
        elif now - self._last_ready > _PATIENCE_SECONDS:
            self._journal.notice(f"Still waiting for {self._shape}. The cluster may be busy.")

    def _request(self, action: Literal["train", "test"], trial: TrialState) -> TrialRequest | None:
        """None while the trial's data is being prepared."""
        experiment = self._planner.experiment_for(trial)
        if experiment.run:
            return request_for(action, trial, self._planner, self._run, experiment)
        if not (data := self._datasets.get(experiment, trial.key)):
            return None
        return request_for(
            action, trial, self._planner, self._run, experiment, (data.key, data.reference)
        )
