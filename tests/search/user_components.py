"""Tune components that a user might write."""

import json
import os
import signal
from pathlib import Path

from ray.tune import Callback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher


class Listed(Searcher):
    """Suggests the settings that it was given, and no more."""

    def __init__(self, settings):
        super().__init__()
        self.settings = list(settings)

    def suggest(self, trial_id):
        return self.settings.pop(0) if self.settings else Searcher.FINISHED

    def on_trial_complete(self, trial_id, result, **more):
        pass


class Parks(FIFOScheduler):
    """Pauses the trials with a high rate, and never goes on with them."""

    def on_trial_result(self, tune_controller, trial, result):
        if trial.config["optimizer.lr"] > 0.5:
            raise ValueError("the scheduler's own complaint")
        if trial.config["optimizer.lr"] > 0.3:
            tune_controller.request_stop_experiment()
        return self.PAUSE if trial.config["optimizer.lr"] > 0.05 else self.CONTINUE

    def choose_trial_to_run(self, tune_controller):
        return None


class Diary(Callback):
    """Notes what it hears in a file. It interrupts the job at the file's `signal_at`th result."""

    def __init__(self, file, signal_at=None):
        self.file, self.signal_at = Path(file), signal_at

    def note(self, what, trial, **more):
        with self.file.open("a") as file:
            print(json.dumps({"what": what, "trial": str(trial), **more}), file=file)

    def on_trial_result(self, iteration, trials, trial, result, **info):
        seen = {name: result[name] for name in ("val/loss", "step", "training_iteration")}
        self.note("result", trial, config=trial.config, **seen)
        if self.file.read_text().count('"result"') == self.signal_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.note("complete", trial)

    def on_trial_error(self, iteration, trials, trial, **info):
        self.note("error", trial)
