"""Watching a job's workers: what they say, and what follows when they end, die or hang."""

from collections.abc import Callable

from orchestrator.config.experiment import Experiment
from orchestrator.control import events
from orchestrator.control.lifecycle import Lifecycle
from orchestrator.control.slots import GRACE_SECONDS, Slot, Slots, Work, reason_for_loss
from orchestrator.control.trials import Phase, Trial
from orchestrator.control.verdicts import Verdicts
from orchestrator.errors import RunError
from orchestrator.programs.contract import with_news
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.state import Event
from orchestrator.search.planner import Planner
from orchestrator.worker.protocol import WorkerMessage
from orchestrator.worker.runners import runner_for


class Supervisor:
    """The part of the controller that handles the workers' messages and timeouts."""

    def __init__(
        self,
        experiment: Experiment,
        slots: Slots,
        lifecycle: Lifecycle,
        verdicts: Verdicts,
        planner: Planner,
        log: Recorder,
        clock: Callable[[], float],
        on_gpu_measured: Callable[[float | None], None],
    ) -> None:
        """`on_gpu_measured` gets the share of a card's memory that a finished trial has taken."""
        self._scaling = experiment.scaling
        self._slots, self._lifecycle, self._verdicts = slots, lifecycle, verdicts
        self._planner, self._log, self._clock = planner, log, clock
        self._on_gpu_measured = on_gpu_measured
        # The ranks of our own loop notice in a collective that one of them hangs.
        ranks_notice = runner_for(experiment).notices_hung_ranks and self._scaling.workers > 1
        self._longest_silence = None if ranks_notice else self._scaling.longest_silence
        self._failed_starts = 0

    def on_tick(self) -> None:
        """Give up on the workers that have been waited for long enough."""
        now, longest = self._clock(), self._longest_silence
        for slot in self._slots:
            work = slot.work
            if not work:
                continue
            silent = longest is not None and now - work.last_progress > longest
            if work.give_up_at is not None and now > work.give_up_at:
                self._on_work_ended(slot)
            elif silent and work.trial.phase is not Phase.WAITING:
                self._free_slot(slot, reusable=False)
                reason = f"it gave no sign of progress for {longest:g} s (scaling.timeout)"
                self._lifecycle.on_lost(work.trial, reason)

    def on_delayed(self, event: events.Delayed) -> None:
        for slot in self._slots:
            if work := slot.work:
                work.last_progress += event.seconds
                work.delayed = max(work.delayed, event.seconds)
                if work.give_up_at is not None:
                    work.give_up_at += event.seconds

    def on_slot_exited(self, event: events.SlotExited) -> None:
        slot = self._slots.get(event.slot)
        if not slot:
            return
        if slot.work:
            self._on_work_ended(slot, exited=True)
            return
        self._slots.release(slot, kill=True)
        if not slot.is_ready and not event.lost_resources:
            self._failed_starts += 1
        if self._failed_starts > max(self._scaling.max_failures, 1):
            text = f"The workers could not be started: {event.cause.strip()}"
            self._lifecycle.error = RunError(text)

    def on_worker_reported(self, event: events.WorkerReported) -> None:
        slot, message = self._slots.get(event.slot), event.message
        if not slot:
            return
        if message.state == "ready":
            slot.ready_ranks += 1
            self._failed_starts = 0
            return
        work = slot.work
        assert work is not None
        if message.active and not message.state:
            work.last_progress = self._clock()
        unawaited = message.events[:-1] if message.wants_verdict else message.events
        for entry in unawaited:
            self._on_trial_event(work, entry)
        if message.wants_verdict:
            self._verdicts.on_verdict_wanted(
                work.trial, message.events[-1], self._planner.out_of_time()
            )
        elif message.state:
            self._on_rank_ended(slot, work, event.rank, message)
        else:
            self._verdicts.answer(slot, event.rank)

    def _on_trial_event(self, work: Work, entry: Event) -> None:
        trial, kind = work.trial, entry["event"]
        if kind == "notice":
            self._log.notice(entry["text"])
        elif kind == "shared":
            work.shared = with_news(work.shared, entry["news"])
        elif kind == "validated":
            self._verdicts.on_validated(trial, entry)
        else:
            if kind == "started":
                self._on_trial_started(trial, entry["step"])
            self._log.record(trial=trial.key, **entry)

    def _on_trial_started(self, trial: Trial, step: int) -> None:
        if trial.record.steps and not step:
            self._log.notice(f"Trial {trial.key} has no checkpoint, and starts again.")
        if trial.declined:  # Only now is it clear that a new process can import it.
            self._log.notice(
                "Your code cannot be imported twice in one process, so each trial gets new "
                "workers. That is slow. Move what may run only once into an installed package."
            )

    def _on_rank_ended(self, slot: Slot, work: Work, rank: int, ending: WorkerMessage) -> None:
        work.endings[rank] = ending
        if len(work.endings) == slot.shape.workers:
            self._on_work_ended(slot)
        elif ending.state != "done" and work.give_up_at is None:
            work.give_up_at = self._clock() + GRACE_SECONDS

    def _on_work_ended(self, slot: Slot, exited: bool = False) -> None:
        """Free the slot and route its trial, by the endings that the ranks have sent so far."""
        work = slot.work
        assert work is not None
        trial, endings = work.trial, list(work.endings.values())
        alike = work.ended_alike(slot.shape.workers)
        failed, done = work.first_ending("failed"), work.first_ending("done")
        reusable = alike and not exited and not any(ending.needs_restart for ending in endings)
        if failed and failed.failure:
            self._free_slot(slot, reusable=reusable)
            self._lifecycle.on_failed(trial, failed.failure, slot.shape.gpus)
        elif done and alike:
            self._free_slot(
                slot, reusable=reusable and not self._lifecycle.met_memory_cap(done.result)
            )
            self._on_gpu_measured(done.gpu_share)
            self._lifecycle.on_done(trial, done.result)
        elif work.first_ending("declined"):
            self._free_slot(slot, reusable=False)
            trial.declined = True
            self._lifecycle.retry(trial)
        else:
            self._free_slot(slot, reusable=False)
            limit, silence = self._scaling.timeout, self._clock() - work.last_progress
            if work.delayed > limit / 2:  # Its ranks gave up on one that was waiting for us.
                self._lifecycle.retry(trial)
            else:
                self._lifecycle.on_lost(trial, reason_for_loss(endings, silence, slot.shape, limit))

    def _free_slot(self, slot: Slot, *, reusable: bool) -> None:
        assert slot.work is not None
        slot.work.trial.slot = None
        slot.work = None
        if not reusable:
            self._slots.release(slot, kill=True)
