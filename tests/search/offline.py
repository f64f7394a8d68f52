"""Serial sweeps with made-up scores and no cluster: a loop stands in for Tune's, and for a slot."""

import itertools
import math
from collections import defaultdict

from ray.tune.experiment import Trial

from orchestrator.failure import Failure
from orchestrator.jobs.leases import Context, TrainLease
from orchestrator.jobs.signals import Signals
from orchestrator.runs.journal import read_events
from orchestrator.search.components import build_components
from orchestrator.search.planner import Planner
from orchestrator.search.queue import TrialQueue
from orchestrator.search.tuner import adapters
from orchestrator.training.contract import Outcome


class Killed(Exception):
    pass


class Offline:
    """`curve` gives a trial's scores, or else the text of its error. Each trial starts over."""

    def __init__(self, experiment, journal, run, curve, epoch=1, die_after=math.inf):
        self.journal, self.state, self.queue = journal, journal.state, TrialQueue(journal)
        self.planner = Planner(experiment, journal)
        self._curve, self._epoch, self._left = curve, epoch, die_after
        self._mail, self._trial = defaultdict(list), None
        parts = build_components(experiment.sweep, experiment.seed, self.state.objectives)
        self._searcher, self._scheduler, self._trials = adapters(
            self.planner,
            parts,
            self.queue,
            read_events(run),
            lambda to, r: self._mail[to].extend(r),
        )

    def run(self):
        """Returns the winner."""
        if self.state.kind == "sweep":
            self.queue.judge = self._trials
            for name in map(str, itertools.count()):
                if (config := self._searcher.suggest(name)) == "FINISHED":
                    break
                if config is not None:
                    self._trial = Trial("relay", config=config, trial_id=name, stub=True)
                    self._scheduler.on_trial_add(None, self._trial)
                    self._relay()
                    self._serve()
            self.queue.judge = None
        for trial in self.planner.unjudged():
            self.queue.submit(trial)
        self._serve()
        return self.planner.choose_winner()

    def _relay(self):
        while self._trial and (mail := self._mail[self._trial.trial_id]):
            name, result = self._trial.trial_id, mail.pop(0)
            verdict = "done" in result or self._scheduler.on_trial_result(None, self._trial, result)
            if verdict == "CONTINUE":
                self._searcher.on_trial_result(name, result)
                continue
            self._scheduler.on_trial_complete(None, self._trial, result)
            self._searcher.on_trial_complete(name, result)
            self._trial = None

    def _serve(self):
        for trial in self.queue.startable():
            self.queue.started(trial)
            lease = TrainLease(Context(self.journal, self.queue, Signals(), 0), trial)
            scores = self._curve(trial)
            ending = Failure(scores) if isinstance(scores, str) else self._train(lease, scores)
            with self.queue.changed:
                (lease.failed if isinstance(ending, Failure) else lease.done)(ending)
            self._relay()

    def _train(self, lease, scores):
        replies, status, reason = [], "completed", None
        total = self._epoch * len(scores)
        lease.heard([{"event": "started", "step": 0, "total_steps": total}], replies.append)
        pick = min if self.state.mode == "min" else max
        for count, score in enumerate(scores, 1):
            step = self._epoch * count
            if score is None:
                status, reason = "diverged", f"The loss is nan at step {step}."
                break
            event = {"event": "validated", "step": step, "metrics": {self.state.metric: score}}
            lease.heard([event | {"best": score == pick(scores[:count])}], replies.append)
            self._relay()
            self._left -= 1
            if not self._left:
                raise Killed
            if replies[count].verdict == "stop" and count < len(scores):
                status = "stopped"
                break
        return Outcome(status, step, lease.trial.best_step, lease.trial.metrics, reason)
