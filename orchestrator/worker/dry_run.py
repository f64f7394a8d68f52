"""One update, one validation and a checkpoint round trip on a sample, without Ray."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from torch import Tensor

from orchestrator.config.effect import goes_to_users_code
from orchestrator.config.experiment import Experiment
from orchestrator.config.references import is_reference
from orchestrator.config.space import Dimension
from orchestrator.data.prepare.cache import prepare
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.errors import InputError, RunError
from orchestrator.storage import Folder
from orchestrator.training.contract import Observer, Rows, TrialData, Verdict
from orchestrator.training.distributed import SINGLE_PROCESS
from orchestrator.training.loop import Trainer
from orchestrator.training.named_metrics import standard_metrics
from orchestrator.training.saved_model import running_best
from orchestrator.training.sensitivity import keys_without_effect, no_effect_notice
from orchestrator.usercode.process_state import keeping_settings

SAMPLE_ROWS = 20_000
_GLANCE_ROWS = 1000
_FEW_ROWS = 2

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


@dataclass
class _FirstBatch:
    rows: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, batch_size: int, **options: int) -> Iterator[dict[str, Tensor]]:
        return islice(self.rows.batches(batch_size, **options), 1)


def _asks_for_a_gpu(experiment: Experiment) -> bool:
    booked = experiment.scaling.gpus_per_worker not in ("auto", 0)
    return booked or experiment.train.device == "cuda"


def usual_metrics(experiment: Experiment) -> list[str]:
    """Return this data's standard metrics and the built-in `train.metrics`, without a model."""
    with tempfile.TemporaryDirectory() as scratch:
        info = prepare(experiment, Folder.at(scratch), engine="local", sample=_GLANCE_ROWS).info
    named = [metric.label for metric in experiment.train.metrics if not is_reference(metric.name)]
    return [f"val/{name}" for name in (*standard_metrics(info), *named)]


def dry_run(experiment: Experiment, space: Mapping[str, Dimension] | None = None) -> DryRun:
    """Train for one update, and try whether the user's code uses the keys of `space`."""
    brief = experiment._with(_ONE_UPDATE)
    for_gpu = _asks_for_a_gpu(experiment)
    if for_gpu:  # Its real batches might take this CPU an hour.
        train = experiment.train
        least = _FEW_ROWS * train.grad_accum_steps * experiment.scaling.workers
        brief = brief._with({"train.batch_size": min(train.batch_size, least)})
    # A job's workers would inherit what the model does to this process.
    with tempfile.TemporaryDirectory() as scratch, keeping_settings():
        folder = Folder.at(scratch)
        tried = DryRun(prepare(experiment, folder / "data", engine="local", sample=SAMPLE_ROWS))
        data = tried.data.open()
        if for_gpu:
            if data.validation:
                data = replace(data, validation=_FirstBatch(data.validation))
            rows = brief.train.batch_size
            tried.notice(f"This is meant for a GPU, and was tried on the CPU with {rows} rows.")
        first = Trainer(brief, data, folder, tried).run()
        if first.status != "completed":
            raise RunError(f"The first update {first.status}. {first.reason or ''}")
        # A second trainer on the same folder has to take up the checkpoint.
        if Trainer(brief, data, folder).run().steps != first.steps:
            raise RunError("The checkpoint did not come back as it was written.")
        with running_best(brief, data.info, folder, SINGLE_PROCESS) as model:
            tried.parameters = sum(parameter.numel() for parameter in model.parameters())
        for key, dimension in (space or {}).items():
            if _has_no_effect(brief, data, key, dimension):
                tried.notice(no_effect_notice(key))
    return tried


def _has_no_effect(experiment: Experiment, data: TrialData, key: str, dimension: Dimension) -> bool:
    """Whether the user's code does the same at each extreme of a swept key."""
    first, *others = dimension.extremes()
    if not others or dimension.when or not goes_to_users_code(experiment, key):
        return False
    try:
        varied = experiment._with({key: first, "train.max_steps": None, "train.epochs": 1})
        return all(keys_without_effect(varied, data, {key: other}) for other in others)
    except InputError:
        return False
