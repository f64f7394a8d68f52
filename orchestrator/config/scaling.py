"""The `scaling` and `tracking` sections: where a job runs, and where it is recorded."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from orchestrator.config.section import Count, Real, Seconds, Section, Whole


class ScalingConfig(Section):
    workers: Count = 1
    """Processes that train one trial together."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """With `ddp` each worker holds the whole model, and with `fsdp` a share of it."""
    cpus_per_worker: Count | Literal["auto"] = "auto"
    """The CPUs of each worker, and so torch's threads. `auto` shares the CPUs among the workers."""
    gpus_per_worker: Annotated[Real, Field(ge=0, le=1)] | Literal["auto", "pack"] = "auto"
    """0, 1, or a fraction for one-worker trials that share a GPU. `auto` is 1 if there are GPUs.
    `pack` takes the fraction from the memory that the first trial used."""
    accelerator_type: str | None = None
    """Use only GPUs of this type, as Ray names it: `A10G`, `H100`."""
    max_failures: Annotated[Whole, Field(ge=0)] = 3
    """How often a trial goes on from its checkpoint after losing a worker."""
    timeout: Seconds = 1800
    """How long workers wait for each other before the trial counts as hung. If given, also how
    long a trial with one worker, or with `run`, may go without an update, a report or output."""

    @property
    def longest_silence(self) -> float | None:
        """How long a trial may be silent. There is a limit only if the user gave `timeout`."""
        return self.timeout if "timeout" in self.model_fields_set else None

    @model_validator(mode="after")
    def _whole_gpus_for_ddp(self) -> Self:
        if self.workers > 1 and self.gpus_per_worker not in ("auto", 0, 1):
            raise ValueError(
                "pack or a fraction in gpus_per_worker needs workers: 1. NCCL shares no GPU"
            )
        if self.accelerator_type and self.gpus_per_worker == 0:
            raise ValueError("accelerator_type would have no effect with gpus_per_worker: 0")
        return self


class TrackingConfig(Section):
    uri: str | None = None
    """MLflow's tracking URI. Else `MLFLOW_TRACKING_URI`, else SQLite at `runs/mlflow.db`.
    `tracking: false` records nothing in MLflow."""
