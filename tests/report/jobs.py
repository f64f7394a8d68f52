"""Sweeps with made-up scores, run through the real planner, and a reader of their pages."""

import math
from html.parser import HTMLParser

from orchestrator.report.job import JobView
from orchestrator.report.page import write_report
from orchestrator.report.winner import write_winner
from orchestrator.runs.journal import read_state
from orchestrator.storage import Folder
from tests.runs.record import experiment_of, open_journal
from tests.search.offline import Offline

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
    experiment = experiment_of(
        **(settings or {}), sweep={"space": SPACE, "search": "random", **sweep}
    )
    journal = open_journal(path, experiment, kind)

    def scores(trial):
        given = curve(trial)
        return given if isinstance(given, str) else [None if math.isnan(s) else s for s in given]

    job = Offline(experiment, journal, Folder.at(path), scores, EPOCH)
    if winner := job.run():
        write_winner(job.planner.experiment_for(winner), Folder.at(path))
        journal.record("won", trial=winner.key)
    journal.record("closed", status=status, error=None)
    journal.close()
    return JobView(read_state(Folder.at(path)), Folder.at(path))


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
