"""A worker's end of the conversation with the controller, for one request."""

import contextlib
import threading
import time
from collections.abc import Mapping
from typing import Any

from orchestrator import storage
from orchestrator.failure import Failure
from orchestrator.programs.contract import Supervisor
from orchestrator.training.contract import Outcome, Verdict
from orchestrator.worker.protocol import Channel, Disconnected, Reply, TrialRequest, WorkerMessage

PULSE_SECONDS = 0.5


class Reporter(Supervisor):
    """Gathers a trial's events. They are sent at each pulse, or when the trial needs a reply."""

    def __init__(self, channel: Channel, **fields: Any) -> None:
        super().__init__(**fields)
        self._channel = channel
        self._events: list[dict[str, Any]] = []
        self._active = True
        self._rungs: frozenset[int] | None = None
        self._validated_steps: set[int] = set()
        self._validated_at = time.monotonic()
        self._sending = threading.Lock()
        self._pulse_at = time.monotonic() + PULSE_SECONDS
        self._wake_pulse = threading.Event()
        self._over = False
        threading.Thread(target=self._pulse, name="pulse", daemon=True).start()

    def begin(self, request: TrialRequest) -> None:
        self._rungs = request.rungs
        self._validated_steps = {step for step, _ in request.earlier}

    def started(self, step: int, total_steps: int | None) -> None:
        self._events.append({"event": "started", "step": step, "total_steps": total_steps})

    def logged(self, step: int, metrics: Mapping[str, float]) -> None:
        self._events.append({"event": "logged", "step": step, "metrics": dict(metrics)})

    def validated(self, step: int, metrics: Mapping[str, float], best: bool) -> Verdict:
        """Report a validation, and wait only if the verdict can be other than "continue"."""
        event = {"event": "validated", "step": step, "metrics": dict(metrics), "best": best}
        event["seconds"] = round(time.monotonic() - self._validated_at, 4)
        repeated = step in self._validated_steps
        self._validated_steps.add(step)
        verdict: Verdict = "continue"
        iteration = len(self._validated_steps) - (1 if 0 in self._validated_steps else 0)
        if repeated or self._rungs is None or iteration in self._rungs:
            verdict = self._ask(event, wants_verdict=True).verdict
        else:
            self._events.append(event)
        self._validated_at = time.monotonic()
        return verdict

    def checkpointing(self, step: int) -> None:
        self.flush()

    def closing(self) -> None:
        if self._sending.locked() or any(event["event"] == "validated" for event in self._events):
            self._ask()

    def flush(self) -> None:
        if self._events or self._sending.locked():
            self._ask()

    def artifact(self, name: str) -> None:
        self._events.append({"event": "artifact", "name": name})

    def notice(self, text: str) -> None:
        self._events.append({"event": "notice", "text": text})

    def interrupted(self) -> bool:
        self._active = True
        return bool(self.shared.get("interrupt"))

    def alive(self) -> None:
        self._active = True

    def sync_ranks(self, **news: Any) -> dict[str, Any]:
        self._ask({"event": "shared", "news": news} if news else None)
        return self.shared

    def abandon(self, outcome: Outcome | Exception) -> None:
        if isinstance(outcome, Exception):
            self.end(state="failed", failure=Failure.of(outcome), needs_restart=True)
        else:
            self.end(state="done", result=outcome, needs_restart=True)

    def end(self, *, needs_restart: bool = False, **ending: Any) -> None:
        """Send the last message. Only the first call counts."""
        with self._sending:
            if self._over:
                return
            self._over = True
            self._wake_pulse.set()
            restart = needs_restart or self.needs_restart
            self._channel.send(WorkerMessage(self._take_events(), needs_restart=restart, **ending))

    def _pulse(self) -> None:
        with contextlib.suppress(Disconnected):
            while not self._over:
                self._wake_pulse.wait(self._pulse_at - time.monotonic())
                if time.monotonic() >= self._pulse_at:  # Any other message puts it off.
                    self._ask()

    def _ask(self, last: dict[str, Any] | None = None, wants_verdict: bool = False) -> Reply:
        """Send the events and wait for the reply. A lock keeps the messages in order."""
        with self._sending:
            if self._over:
                return Reply()
            self._pulse_at = time.monotonic() + PULSE_SECONDS
            events = self._take_events()
            if last:
                events.append(last)
            active = self._active or bool(events) or storage.is_waiting()
            self._active = False
            reply = self._channel.ask(WorkerMessage(events, wants_verdict, active))
            self.shared = reply.shared | {"interrupt": reply.interrupt}
            return reply

    def _take_events(self) -> list[dict[str, Any]]:
        count = len(self._events)  # The trial's thread may be adding more.
        taken = self._events[:count]
        del self._events[:count]
        return taken
