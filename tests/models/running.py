"""Training on tensors in memory, through the real trainer."""

from orchestrator import Callback
from orchestrator.training.contract import TrialData
from tests.training.helpers import TensorRows, experiment, run


def after_each_update(watch):
    """A callback that calls `watch(run)`."""

    class Watcher(Callback):
        def on_update(self, run, loss):
            watch(run)

    return Watcher


def scores_on_new_rows(path, model, info, rows, *, steps, lr, **train):
    """Train on `rows(512, seed=0)`, and validate on other rows at the end."""
    data = TrialData(info, TensorRows(True, **rows(512, 0)), TensorRows(**rows(256, 1)))
    settings = {"max_steps": steps, "eval_every": steps, "batch_size": 32, **train}
    outcome, _ = run(experiment(model, {"lr": lr}, "cosine", **settings), data, path)
    return outcome.metrics
