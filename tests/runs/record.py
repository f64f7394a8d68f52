"""A journal that is filled by hand, for the tests of its readers."""

import uuid

from orchestrator import Experiment
from orchestrator.config.resolved import ranking_of
from orchestrator.runs.journal import FORMAT, Journal, read_state
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder


def experiment_of(**settings):
    return Experiment.from_dict({"model": "mlp", "data": {"train": "builtin:digits"}, **settings})


def open_journal(path, experiment, kind="sweep", uri=None):
    """Begins a job in `path`, or goes on with the one that is there."""
    run = Folder.at(path)
    new = not run.exists("journal")
    journal = Journal(run, JobState() if new else read_state(run))
    if new:
        metric, mode = ranking_of(experiment, kind)
        choices = experiment._written_choices
        known = {"metric": metric, "mode": mode, "written_choices": choices, "provenance": {}}
        known |= {"objectives": [[metric, mode]], "python_arguments": {}, "code_digests": {}}
        journal.record("job", format=FORMAT, id=uuid.uuid4().hex, kind=kind, **known)
    planned = experiment.sweep.planned_trials if kind == "sweep" else 1
    record_opening(journal, experiment._json(), planned=planned, tracking_uri=uri)
    journal.sync()
    return journal


def record_opening(journal, settings, **fields):
    name = str(settings.get("name", "experiment"))
    usual = {"name": name, "values": {}, "check_digits": {}, "folder": ""}
    journal.record("opened", settings=settings, **usual | fields)


def begin_trial(journal, number, **params):
    journal.record("trial", number=number, repeat=0, draw={}, params=params)
    journal.record("leased", trial=str(number))
    journal.record("started", trial=str(number), step=0, total_steps=10)


def log(journal, number, steps, name="train/loss"):
    for step in steps:
        journal.record("logged", trial=str(number), step=step, metrics={name: 1 / step})


def end_trial(journal, number, status="completed", loss=0.5):
    outcome = {"steps": 10, "best_step": 10, "metrics": {"val/loss": loss}, "reason": None}
    journal.record("ended", trial=str(number), status=status, **outcome)
