"""A worker's end of the conversation with the driver."""

import pickle
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.cluster.messages import Answer, Letter
from orchestrator.failure import Failure
from orchestrator.training.contract import Observer

PULSE_SECONDS = 0.5


@dataclass(frozen=True)
class Line:
    mailbox: Any
    slot: int
    rank: int

    def send(self, letter: Letter) -> Answer:
        call = self.mailbox.send.remote(self.slot, self.rank, pickle.dumps(letter))
        answer: Answer = pickle.loads(ray.get(call))
        return answer


class Reporter(Observer):
    """Gathers the loop's events, and sends them at each pulse or when the loop needs an answer."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._events: list[dict[str, Any]] = []
        self._interrupt = False
        self._sending = threading.Lock()
        self._pulse_at = time.monotonic() + PULSE_SECONDS
        self._over = threading.Event()
        if line.rank == 0:
            threading.Thread(target=self._pulse, name="pulse", daemon=True).start()

    def started(self, step: int, total_steps: int) -> None:
        self._events.append({"event": "started", "step": step, "total_steps": total_steps})

    def logged(self, step: int, metrics: Mapping[str, float]) -> None:
        self._events.append({"event": "logged", "step": step, "metrics": dict(metrics)})

    def validated(self, step: int, metrics: Mapping[str, float], best: bool) -> bool:
        event = {"event": "validated", "step": step, "metrics": dict(metrics), "best": best}
        return self._send(event).proceed

    def checkpointing(self, step: int) -> None:
        self._send(only_news=True)

    def artifact(self, name: str) -> None:
        self._events.append({"event": "artifact", "name": name})

    def notice(self, text: str) -> None:
        self._events.append({"event": "notice", "text": text})

    def interrupted(self) -> bool:
        return self._interrupt

    def finish(self, result: Any) -> None:
        self._send(end="done", result=result)

    def fail(self, failure: Failure, *, cut_off: bool, spoiled: bool) -> None:
        self._send(end="cut off" if cut_off else "failed", failure=failure, spoiled=spoiled)

    def _pulse(self) -> None:
        while not self._over.wait(self._pulse_at - time.monotonic()):
            if time.monotonic() >= self._pulse_at:  # any other letter puts it off
                self._send()

    def _send(self, *last: dict[str, Any], only_news: bool = False, **ending: Any) -> Answer:
        """One letter at a time, so that they arrive in order and none follows the ending."""
        with self._sending:
            count = len(self._events)  # the loop may be adding more
            if self._over.is_set() or (only_news and not count):
                return Answer()
            events, self._events[:count] = self._events[:count], []
            answer = self._line.send(Letter([*events, *last], **ending))
            self._interrupt |= answer.interrupt
            self._pulse_at = time.monotonic() + PULSE_SECONDS
            if ending:
                self._over.set()
            return answer
