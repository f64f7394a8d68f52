"""Serial jobs with made-up scores, through the real controller on the simulated backend."""

import math

from orchestrator.control.controller import Controller
from orchestrator.control.loop import Loop
from orchestrator.control.simulated_backend import SimulatedBackend, Workload
from orchestrator.runs.journal import read_events
from orchestrator.search.planner import Planner
from orchestrator.search.replay import Replay


class Killed(Exception):
    pass


class Offline:
    """`curve` gives a trial's scores, or else the text of its error. Each trial starts over."""

    def __init__(self, experiment, journal, run, curve, epoch=1, die_after=math.inf, seconds=0.001):
        self.journal, self.state = journal, journal.state
        self.planner = Planner(experiment, journal)
        self._left = die_after
        workload = Workload(curve, lambda trial: seconds, steps_per_epoch=epoch)
        self.backend = SimulatedBackend(experiment, self.state, workload)
        journal.sync()
        replay = Replay(self.state, read_events(run))
        self.controller = Controller(experiment, self.state, replay, self.backend.sizing)
        self.backend.open_scheduler(replay)
        journal.listeners.append(self._count)

    def run(self):
        """Returns the winner."""
        Loop(self.controller, self.backend, self.journal, list).run()
        return self.planner.choose_winner()

    def _count(self, event):
        self._left -= event["event"] == "validated"
        if not self._left:
            self._left = math.inf
            self.backend.after(0, self._die)

    def _die(self):
        raise Killed
