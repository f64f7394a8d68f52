"""What `scaling.strategy: fsdp` and `scaling.gpus_per_worker: pack` do not go together with."""

from orchestrator.config.optimizer import BUILT_IN_OPTIMIZERS
from orchestrator.config.references import describe
from orchestrator.config.settings import Settings

_ELEMENTWISE = {
    "AdamW",
    "Adam",
    "SGD",
    "Adagrad",
    "RMSprop",
    "Adadelta",
    "Adamax",
    "NAdam",
    "RAdam",
}


def refuse_conflicts(experiment: Settings) -> None:
    scaling, train = experiment.scaling, experiment.train
    if experiment.run and scaling.gpus_per_worker == "pack":
        raise ValueError("scaling.gpus_per_worker: pack cannot measure `run`. Give a fraction")
    if scaling.strategy != "fsdp":
        return
    optimizer = describe(experiment.optimizer.name)
    kind = optimizer.replace(":", ".").rpartition(".")[2]
    of_torch = optimizer.startswith("torch.optim") and kind in _ELEMENTWISE
    conflicts = {
        "`run`, which shares its model by itself": experiment.run,
        "train.precision: fp16. Use bf16": train.precision == "fp16",
        "train.ema_decay": train.ema_decay,
        "train.compile": train.compile not in (False, "auto"),
        "train.device: mps": train.device == "mps",
        f"optimizer.name: {optimizer}, which may need whole matrices. Use one of torch's "
        f"{', '.join(sorted(_ELEMENTWISE))}": not (optimizer in BUILT_IN_OPTIMIZERS or of_torch),
    }
    for conflict in filter(conflicts.get, conflicts):
        raise ValueError(f"scaling.strategy: fsdp does not work with {conflict}")
