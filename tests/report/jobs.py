"""Sweeps with made-up scores, run through the real planner, and a reader of their pages."""

import math
from html.parser import HTMLParser

from orchestrator.jobs.leases import Context, TrainLease
from orchestrator.jobs.signals import Signals
from orchestrator.report.job import JobView
from orchestrator.report.page import write_report
from orchestrator.report.winner import write_winner
from orchestrator.runs.journal import read_state
from orchestrator.search.planner import Planner
from orchestrator.storage import Folder
from orchestrator.training.contract import Outcome
from tests.runs.record import experiment_of, open_journal

SPACE = {
    "optimizer.lr": {"loguniform": [1e-4, 1]},
    "model.hidden_size": {"randint": [8, 128]},
    "schedule": {"choice": ["constant", "cosine"]},
}
EPOCH = 10


def bowl(trial):
    """Nine validations. Only the rate matters, and 0.01 is best."""
    return [abs(math.log10(trial.params["optimizer.lr"]) + 2) + 1 / k for k in range(1, 10)]


def play(path, curve=bowl, kind="sweep", settings=None, status="finished", **sweep):
    """`curve` gives a trial's scores, or else the text of its error. A NaN is a divergence."""
    experiment = experiment_of(**(settings or {}), sweep={"space": SPACE, **sweep})
    journal = open_journal(path, experiment, kind)
    planner = Planner(experiment, journal, ())
    context = Context(journal, planner, Signals(), 0)
    while waiting := planner.waiting(1, ()):
        journal.record("leased", trial=waiting[0].key)
        _run(TrainLease(context, waiting[0]), curve(waiting[0]), journal)
    if winner := planner.choose_winner():
        write_winner(planner.experiment_for(winner), Folder.at(path))
        journal.record("won", trial=winner.key)
    journal.record("closed", status=status, error=None)
    journal.close()
    return JobView(read_state(Folder.at(path)), Folder.at(path))


def _run(lease, scores, journal):
    if isinstance(scores, str):
        journal.record("failed", trial=lease.trial.key, error=scores, cause="code")
        return
    lease.heard([{"event": "started", "step": 0, "total_steps": EPOCH * len(scores)}])
    metric, pick = journal.state.metric, min if journal.state.mode == "min" else max
    status, reason = "completed", None
    for count, score in enumerate(scores, 1):
        step = EPOCH * count
        if math.isnan(score):
            status, reason = "diverged", f"The loss is nan at step {step}."
            break
        event = {"step": step, "metrics": {metric: score}, "best": score == pick(scores[:count])}
        if not lease.heard([{"event": "validated", **event}]).proceed and count < len(scores):
            status = "stopped"
            break
    lease.done(Outcome(status, step, lease.trial.best_step, lease.trial.metrics, reason))


class Page(HTMLParser):
    """Writes a job's report. `page[id]` is the text of that element."""

    def __init__(self, job):
        super().__init__()
        write_report(job.state, job.run)
        self.source = job.run.read("report.html").decode()
        self._open, self._texts = [], {}
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self._open.append((tag, dict(attrs).get("id")))

    def handle_endtag(self, tag):
        while self._open.pop()[0] != tag:
            pass

    def handle_data(self, data):
        for _, name in self._open:
            self._texts.setdefault(name, []).append(data)

    def __contains__(self, name):
        return name in self._texts

    def __getitem__(self, name):
        return " ".join(" ".join(self._texts[name]).split())
