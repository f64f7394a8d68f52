"""A user's callback, which also gives the moment for a kill."""

import os
import time
from pathlib import Path

import orchestrator


class Tally(orchestrator.Callback):
    """Sums the losses across resumes. With HOLD=trial,step it waits there to be killed."""

    def __init__(self):
        self.total = 0.0
        self.hold_at = None

    def on_start(self, run):
        if run.step:
            run.log({"resumed_at": run.step})
        if hold := os.environ.get("HOLD"):
            trial, step = map(int, hold.split(","))
            signs = Path(os.environ["HOLD_FOLDER"])
            begun = len(list(signs.iterdir()))
            (signs / str(begun)).touch()
            self.hold_at = step if begun == trial else None

    def on_update(self, run, loss):
        self.total += float(loss)
        if run.step == self.hold_at:
            Path(os.environ["HOLD_FOLDER"], "holding").touch()
            time.sleep(600)

    def on_validation(self, run, metrics):
        run.log({"val/total_loss": self.total})

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
