"""The controller's side of the queue: it says what the job wants, and keeps within its grant."""

from collections.abc import Callable

from orchestrator.control.commands import Command
from orchestrator.control.queueing.claims import EVERYTHING, Demand, Grant, HeldSlot
from orchestrator.control.sizing import Sizing
from orchestrator.control.slots import Slot, Slots
from orchestrator.runs.recorder import Recorder

_REPEAT_SECONDS = 0.5
"""How often a demand is sent in which only the durations have changed."""
_PATIENCE_SECONDS = 15
"""After this long without a slot, and with no known reason, the user gets a notice."""
_LINGER_SECONDS = 10
"""For how long a job that is not alone keeps a slot that only paused trials may come to need."""


class GivingWay:
    """The part of the controller that claims slots in the queue, and gives them back."""

    def __init__(
        self,
        slots: Slots,
        sizing: Sizing,
        can_pause: bool,
        log: Recorder,
        send: Callable[[Command], None],
        clock: Callable[[], float],
    ) -> None:
        self._slots, self._sizing, self._can_pause = slots, sizing, can_pause
        self._log, self._send, self._clock = log, send, clock
        self._grant = sizing.first_grant
        self._ready_at: dict[int, float] = {}
        self._changed_at: float | None = None
        self._served = 0.0
        self._slotless_since: float | None = None
        self._peak_need, self._peak_until = 0, 0.0
        self._last_sent: object = None
        self._repeat_at = 0.0

    def on_grant(self, grant: Grant) -> None:
        self._grant = grant

    def give_back_slots(self) -> None:
        """Give back the idle slots that the grant does not allow, and call trials off the others.

        Where trials cannot pause, the slot that is free first goes in the place of the one named.
        """
        self._record_slot_count()  # before a trial starts on a new one
        if self._grant == EVERYTHING:
            return
        for slot in self._slots:
            if slot.number not in self._grant.leave:
                continue
            if not slot.work:
                self._slots.release(slot, kill=not slot.is_ready)
            elif self._can_pause and slot.work.trial.action == "train":
                slot.work.gives_way = True
                self._log.notice(
                    f"Trial {slot.work.trial.key} gives way to another job, and will go on from "
                    "its checkpoint."
                )
        staying = [slot for slot in self._slots if not _is_leaving(slot)]
        excess = max(len(staying) - self._grant.slots, 0)
        idle = [slot for slot in self._slots if not slot.work]
        idle.sort(key=lambda slot: slot.ready_ranks)
        for slot in idle[:excess]:
            self._slots.release(slot, kill=not slot.is_ready)

    def resize(self, needed: int, paused: int) -> None:
        """Ask for as many slots as the job may have. `needed` counts the `paused` trials too."""
        sizing, allowed = self._sizing, self._grant.slots
        if self._grant != EVERYTHING:
            needed = self._recent_need(needed, paused)
        if sizing.spare_a_cpu:  # Other jobs fill the rest of the cluster.
            allowed = max(allowed - 1, 0)
        size = min(sizing.size_for(needed), allowed)
        self._slots.resize(size, sizing.shape, self._grant.placements)
        self._record_slot_count()

    def on_tick(self, needed: int, paused: int) -> None:
        self._record_slot_count()
        self._explain_waiting(needed)
        self._send_demand(self._recent_need(needed, paused))

    def _recent_need(self, needed: int, paused: int) -> int:
        """Return the most slots that trials have lately needed, not counting paused ones."""
        now, at_present = self._clock(), max(needed - paused, 1)
        if at_present >= self._peak_need or now > self._peak_until:
            self._peak_need, self._peak_until = at_present, now + _LINGER_SECONDS
        return min(needed, self._peak_need)

    def _record_slot_count(self) -> None:
        now, before = self._clock(), self._log.state.slots
        if self._changed_at is None:
            self._changed_at = now
        if len(self._slots) != before:
            if before:
                self._served += now - self._changed_at
            self._changed_at = now
            self._log.record("slots", count=len(self._slots))

    def _explain_waiting(self, needed: int) -> None:
        shape, now = self._sizing.shape, self._clock()
        if len(self._slots) or not needed:
            self._slotless_since = None
        elif not self._sizing.fit_now:
            self._record_waiting(f"Waiting for the cluster to grow by nodes for {shape}.")
        elif self._grant.reason:
            self._record_waiting(self._grant.reason)
        elif self._slotless_since is None:
            self._slotless_since = now
        elif now - self._slotless_since > _PATIENCE_SECONDS and not self._sizing.spare_a_cpu:
            self._record_waiting(
                f"Still waiting for {shape}. The cluster may be busy with other work."
            )

    def _record_waiting(self, reason: str) -> None:
        self._slotless_since = None
        if reason != self._log.state.reason:
            self._log.record("waiting", reason=reason, queued=True)
            self._log.notice(reason)

    def _send_demand(self, needed: int) -> None:
        now, sizing = self._clock(), self._sizing
        ready = [slot.number for slot in self._slots if slot.is_ready]
        self._ready_at = {number: self._ready_at.get(number, now) for number in ready}
        held = [
            HeldSlot(
                number=slot.number,
                shape=slot.shape,
                seconds=now - self._ready_at.get(slot.number, now),
                is_idle=not slot.work,
                is_leaving=_is_leaving(slot),
            )
            for slot in self._slots
        ]
        wanted = sizing.most_for(needed)
        summary = (sizing.shape, wanted, [slot.number for slot in held], self._log.state.reason)
        if summary == self._last_sent and now < self._repeat_at:
            return
        self._last_sent, self._repeat_at = summary, now + _REPEAT_SECONDS
        assert self._changed_at is not None
        self._send(
            Demand(
                shape=sizing.shape,
                wanted=wanted,
                held=held,
                can_pause=self._can_pause,
                can_grow=sizing.can_grow,
                unchanged_for=now - self._changed_at,
                served=self._served,
            )
        )


def _is_leaving(slot: Slot) -> bool:
    return slot.work is not None and slot.work.gives_way
