"""One update, one validation and a checkpoint round trip on a sample, without Ray."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.config.experiment import Experiment
from orchestrator.data.prepare.cache import prepare
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.errors import RunError
from orchestrator.storage import Folder
from orchestrator.training.contract import Observer, Verdict
from orchestrator.training.loop import Trainer
from orchestrator.training.saved_model import load_model

SAMPLE_ROWS = 20_000
_GLANCE_ROWS = 1000

_ONE_UPDATE = {
    "train.max_steps": 1,
    "train.eval_every": None,
    "train.keep_checkpoints": 1,
    "train.metric": "val/loss",
    "train.mode": None,
    "train.patience": None,
    "train.compile": False,
    # The cluster's GPUs and memory are not this machine's.
    "train.device": "cpu",
    "train.max_memory_mb": None,
}


@dataclass
class DryRun(Observer):
    data: Prepared
    parameters: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def logged(self, step: int, metrics: Mapping[str, float]) -> None:
        self.metrics |= metrics

    def validated(self, step: int, metrics: Mapping[str, float], best: bool) -> Verdict:
        self.metrics |= metrics
        return "continue"

    def notice(self, text: str) -> None:
        self.notices.append(text)


def usual_metrics(experiment: Experiment) -> list[str]:
    """Those of the standard losses for this data, found without building the model."""
    with tempfile.TemporaryDirectory() as scratch:
        info = prepare(experiment, Folder.at(scratch), engine="local", sample=_GLANCE_ROWS).info
    if info.problem == "classification":
        return ["val/accuracy", *["val/auc"] * (info.num_classes == 2)]
    return ["val/mse", "val/mae"] if info.problem else []


def dry_run(experiment: Experiment) -> DryRun:
    brief = experiment._with(_ONE_UPDATE)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Folder.at(scratch)
        tried = DryRun(prepare(brief, folder / "data", engine="local", sample=SAMPLE_ROWS))
        data = tried.data.open()
        first = Trainer(brief, data, folder, tried).run()
        if first.status != "completed":
            raise RunError(f"The first update {first.status}. {first.reason or ''}")
        # A second trainer on the same folder has to take up the checkpoint.
        if Trainer(brief, data, folder).run().steps != first.steps:
            raise RunError("The checkpoint did not come back as it was written.")
        model = load_model(folder / "last", model=brief.model.name).task
        tried.parameters = sum(parameter.numel() for parameter in model.parameters())
    return tried
