"""The `optimizer` section."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from orchestrator.config.references import is_reference
from orchestrator.config.section import Named, Real, Reference
from orchestrator.errors import suggest

_SHARED = ("maximize", "foreach", "fused")
_ADAM = ("betas", "eps", "amsgrad", "capturable", *_SHARED)
# Listed here so that a misspelling is caught without importing torch.
BUILT_IN_OPTIMIZERS = {
    "adamw": _ADAM,
    "adam": _ADAM,
    "sgd": ("momentum", "dampening", "nesterov", *_SHARED),
    "adagrad": ("lr_decay", "initial_accumulator_value", "eps", *_SHARED),
}


class OptimizerConfig(Named):
    """Which optimizer to use. Any further key, such as `momentum` or `betas`, goes to it."""

    model_config = ConfigDict(extra="allow")

    name: Reference = "adamw"
    """`adamw`, `adam`, `sgd`, `adagrad`, or a class such as `torch.optim.RMSprop`."""
    lr: Annotated[Real, Field(ge=0)] = 1e-3
    """The learning rate that the schedule starts from or peaks at."""
    weight_decay: Annotated[Real, Field(ge=0)] | None = 0.01
    """Decoupled for `adamw`, an L2 penalty for the others. The default is for `adamw`; other
    optimizers keep their own, which is 0 in torch."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords for the optimizer's constructor."""
        decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        return {"lr": self.lr, **decay, **(self.model_extra or {})}

    @field_validator("name")
    @classmethod
    def _known_name(cls, name: Any) -> Any:
        if not is_reference(name) and name not in BUILT_IN_OPTIMIZERS:
            raise ValueError(f"{name!r} is no optimizer. {suggest(name, BUILT_IN_OPTIMIZERS)}")
        return name

    @model_validator(mode="after")
    def _fit_the_optimizer(self) -> Self:
        if self.name != "adamw" and "weight_decay" not in self.model_fields_set:
            self.__dict__["weight_decay"] = None  # Still counts as unset.
        if isinstance(self.name, str) and self.name in BUILT_IN_OPTIMIZERS:
            known = (*type(self).model_fields, *BUILT_IN_OPTIMIZERS[self.name])
            for key in self.model_extra or {}:
                if key not in known:
                    hint = suggest("lr" if key == "learning_rate" else key, known)
                    raise ValueError(f"optimizer.{key} is no setting of {self.name}. {hint}")
        return self
