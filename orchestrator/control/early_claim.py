"""A job's claim in the queue while it prepares its data, before it has a controller."""

from orchestrator.control.commands import Command
from orchestrator.control.events import ClusterMeasured
from orchestrator.control.giving_way import GivingWay
from orchestrator.control.loop import Backend
from orchestrator.control.queueing.claims import Grant
from orchestrator.control.slots import Slots
from orchestrator.runs.recorder import Recorder


class EarlyClaim:
    """It starts no slot. It claims the room of one if the user's own Ray tasks may need a CPU."""

    def __init__(self, backend: Backend, log: Recorder) -> None:
        self._backend, self._sizing = backend, backend.sizing
        self._giving_way = GivingWay(
            Slots(self._send), self._sizing, True, log, self._send, backend.now
        )

    def tick(self) -> None:
        for event in self._backend.receive(0):
            if isinstance(event, ClusterMeasured):
                self._sizing.measure(event.nodes, event.spare_a_cpu)
            elif isinstance(event, Grant):
                self._giving_way.on_grant(event)
                self._sizing.first_grant = event  # The controller begins with the latest.
        self._giving_way.on_tick(needed=int(self._sizing.spare_a_cpu), paused=0)

    def _send(self, command: Command) -> None:
        self._backend.execute([command])
