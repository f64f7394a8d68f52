"""Carrying out the controller's commands on a Ray cluster."""

import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from orchestrator.cluster.capacity import alive_nodes, measure_cluster, on_this_node
from orchestrator.cluster.channel import Placed, WorkerSetup
from orchestrator.cluster.connect import Connection
from orchestrator.cluster.mailbox import Letter
from orchestrator.cluster.pool import Exited, Mail, Pool
from orchestrator.config.experiment import Experiment
from orchestrator.config.references import source_file
from orchestrator.control import commands
from orchestrator.control.backend import Inbox, JobContext
from orchestrator.control.datasets import Datasets, Ready
from orchestrator.control.events import (
    ClusterMeasured,
    Event,
    SlotExited,
    SlotGranted,
    WorkerReported,
)
from orchestrator.control.queueing.actor import Entry
from orchestrator.control.queueing.claims import Claim, Demand, Grant
from orchestrator.control.queueing.membership import Membership
from orchestrator.control.requests import Requests
from orchestrator.control.sizing import Sizing
from orchestrator.data.io import users_tasks
from orchestrator.data.io.engines import missing_on_other_nodes
from orchestrator.errors import InputError
from orchestrator.redact import redact
from orchestrator.search.messages import ToScheduler
from orchestrator.search.replay import Replay
from orchestrator.storage import Folder
from orchestrator.worker.runners import runner_for

if TYPE_CHECKING:
    from orchestrator.search.tune.tuner import TunerThread

logger = logging.getLogger(__name__)

_MEASURE_SECONDS = 2
_RESERVING_SECONDS = 0.05


class RayBackend:
    def __init__(self, job: JobContext, connection: Connection) -> None:
        """Raise if the cluster cannot run the job."""
        self._job, self._connection = job, connection
        self.sizing = Sizing.plan(
            job.experiment, job.journal.state, measure_cluster(connection.private)
        )
        if connection.most_slots:
            self.sizing.concurrency = min(self.sizing.concurrency, connection.most_slots)
        _require_shared_storage(job.run, job.experiment)
        self._announce_size()
        self._inbox = Inbox()
        scaling = job.experiment.scaling
        self._pool = Pool(
            self._worker_setup(), scaling.timeout, connection.private, self._inbox.post
        )
        self._preparations: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # A daemon, unlike an executor's thread, so that a signal need not wait for a large file.
        threading.Thread(target=self._prepare_data, name="data", daemon=True).start()
        self._datasets = Datasets(
            job, "ray", self._preparations.put, lambda: self._inbox.post(None)
        )
        self._requests = Requests(job, self._datasets)
        self._data_in_use: dict[int, Ready | None] = {}
        self._tuner: TunerThread | None = None
        self._measure_at = self._reserve_at = 0.0
        self._membership = Membership(self._inbox.post)
        self.sizing.first_grant = self._membership.first_grant

    def open_scheduler(self, replay: Replay) -> None:
        from orchestrator.search.tune.tuner import TunerThread

        job, mailbox = self._job, self._pool.mailbox
        self._tuner = TunerThread(
            job.experiment,
            job.journal.state,
            replay,
            job.run,
            mailbox,
            on_this_node(),
            self._inbox.post,
        )

    def now(self) -> float:
        return time.time()

    def host(self, loop: Callable[[], None]) -> None:
        loop()

    def receive(self, timeout: float) -> list[Event]:
        self._connection.check()
        events = self._requests.poll() + self._poll_cluster()
        for item in self._inbox.take(0 if events else timeout):
            events += self._events_of(item)
        return events

    def execute(self, given: Sequence[commands.Command]) -> None:
        letters: list[Letter] = []
        for command in given:
            if isinstance(command, commands.Answer):
                letters.append((("reply", command.slot, command.rank), astuple(command.reply)))
            elif isinstance(command, commands.StartTrial):
                letters += self._letters_to_start(command)
            elif isinstance(command, commands.PrepareData):
                self._requests.prepare(command.trial)
            elif isinstance(command, commands.DiscardFiles):
                self._requests.discard(command)
            elif isinstance(command, commands.RequestSlots):
                self._pool.request(command.count, command.shape, command.placements)
            elif isinstance(command, Demand):
                self._claim(command)
            elif isinstance(command, commands.ReleaseSlot):
                self._pool.release(command.slot, kill=command.kill)
                self._data_in_use.pop(command.slot, None)
            elif isinstance(command, ToScheduler):
                assert self._tuner is not None
                letters += self._tuner.send(command)
        self._pool.send(letters)

    def close(self) -> None:
        self._membership.stop_renewing()
        self._datasets.close()
        self._preparations.put(None)
        self._connection.check()
        try:
            if self._tuner:
                self._pool.send(self._tuner.end_trials())
                self._tuner.join(self._handle_last_posts)
        finally:
            self._pool.close(self._handle_last_posts)
            self._membership.leave()

    def _claim(self, demand: Demand) -> None:
        state = self._job.journal.state
        owner = state.owner or ""
        entry = Entry(
            folder=redact(str(self._job.run)),
            status=state.status,
            owner=owner,
            priority=state.priority,
            slots=len(demand.held),
            wanted=demand.wanted,
            reason=state.reason,
        )
        self._membership.claim(Claim(owner, state.priority, demand, self._pool.places()), entry)

    def _announce_size(self) -> None:
        journal, sizing = self._job.journal, self.sizing
        asked, fit = self._job.experiment.sweep.concurrency, sizing.fit_at_most
        at_once = min(sizing.concurrency, journal.state.planned * journal.state.seeds)
        if asked != "auto" and at_once > fit and not sizing.packing:
            journal.notice(
                f"sweep.concurrency is lowered from {asked} to {fit}: the cluster holds no more."
            )
        most = min(at_once, fit)
        many = f"Up to {most} trials at a time" if most > 1 else "Training"
        journal.record("notice", text=f"{many} on {sizing.shape}.")

    def _worker_setup(self) -> WorkerSetup:
        return WorkerSetup(
            directory=str(Path.cwd()),
            import_path=[str(Path(entry).absolute()) for entry in sys.path],
            launches=runner_for(self._job.experiment).own_process,
            fork_token=self._connection.fork_token,
        )

    def _prepare_data(self) -> None:
        while task := self._preparations.get():
            task()
            del task  # or the last set would stay in the object store

    def _poll_cluster(self) -> list[Event]:
        events: list[Event] = []
        now = time.monotonic()
        if now > self._measure_at:
            self._measure_at = now + _MEASURE_SECONDS
            events.append(ClusterMeasured(alive_nodes(), users_tasks.may_be_starved()))
        if now > self._reserve_at:
            self._reserve_at = now + _RESERVING_SECONDS
            events += [SlotGranted(*granted) for granted in self._pool.start_granted()]
        return events

    def _events_of(self, item: Any) -> Sequence[Event]:
        if isinstance(item, BaseException):
            raise item
        if isinstance(item, Grant):
            return [item]
        if isinstance(item, Mail):
            if not isinstance(item.message, Placed):
                return [WorkerReported(item.slot, item.rank, item.message)]
            self._pool.on_placed(item.slot, item.message)
        elif isinstance(item, Exited):
            logger.info("Slot %d ended: %s", item.slot, item.cause)
            # Ray Train's error for this timeout has no public type, so only its text tells.
            timed_out = "startup timed out" in item.cause
            lost_resources = timed_out and not self._pool.is_placed(item.slot)
            return [SlotExited(item.slot, item.cause, lost_resources)]
        elif item is not None and self._tuner:
            answers, letters = self._tuner.on_posted(item)
            self._pool.send(letters)
            return answers
        return []

    def _handle_last_posts(self) -> None:
        """Handle the mail while the job closes. Only a worker that starts late needs action."""
        for item in self._inbox.take(_RESERVING_SECONDS):
            if isinstance(item, Mail):
                self._events_of(item)

    def _letters_to_start(self, command: commands.StartTrial) -> list[Letter]:
        request, data = self._requests.build(command)
        if data and data.reference is None:
            data.reference = ray.put(data.prepared)
        self._data_in_use[command.slot] = data
        item = ray.cloudpickle.dumps(request), data.reference if data else None
        ranks = range(self.sizing.shape.workers)
        return [(("request", command.slot, rank), item) for rank in ranks]


def _require_shared_storage(run: Folder, experiment: Experiment) -> None:
    """Refuse a job whose files some node cannot see.

    Any node may prepare data or write a checkpoint. URIs are taken to be reachable.
    """
    sources = experiment.data.sources() if runner_for(experiment).has_data else {}
    keys = {
        source: f"data.{split}"
        for split, source in sources.items()
        if isinstance(source, str) and source.startswith("/") and not source_file(source)
    }
    if run.local:
        keys[str(run.local / "experiment.yaml")] = "--out"
    # Asked even with no path, so that each node has a job's bundle before any worker imports it.
    for node, missing in missing_on_other_nodes(list(keys)):
        if missing:
            path = missing[0]
            raise InputError(
                f"{keys[path]}: the node {node['NodeManagerAddress']} cannot see {path}. "
                "A cluster of several nodes needs shared storage: a folder that all of them "
                "mount, or a URI such as s3://bucket/runs."
            )
