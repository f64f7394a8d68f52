"""The model's arguments, checked against each other and against the data."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orchestrator import DataInfo, InputError
from orchestrator.errors import suggest

OBJECTIVES = ("supervised", "lejepa", "recon", "saccade", "probe")

Count = Annotated[int, Field(gt=0)]


class Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class AugmentSettings(Group):
    crop: float = Field(default=0.6, gt=0, le=1, description="The least area that a crop keeps.")
    flip: bool = Field(default=True, description="Mirror half of the images left to right.")
    jitter: float = Field(
        default=0.4, ge=0, le=1, description="The largest change of brightness and of contrast."
    )


class LejepaSettings(Group):
    views: int = Field(default=2, ge=2, description="Augmented views of each image.")
    sigreg_weight: float = Field(default=0.02, gt=0, lt=1, description="SIGReg's share, λ.")
    projection_size: Count = Field(default=32, description="Width of the projected embedding.")
    directions: Count = Field(default=64, description="Random directions that SIGReg tests.")


class ReconSettings(Group):
    mask_ratio: float = Field(default=0.75, gt=0, lt=1, description="Share of patches hidden.")


class SaccadeSettings(Group):
    rollouts: int = Field(default=4, ge=2, description="Rollouts of each image in training.")
    policy_weight: float = Field(default=0.1, gt=0, description="Weight of `policy_loss`.")


class ArtifactSettings(Group):
    every: Count = Field(default=1, description="Validations from one drawing to the next.")
    images: int = Field(default=4, gt=0, le=64, description="Images shown.")
    fps: float = Field(default=2.0, ge=0.1, le=50, description="Frames a second.")
    overwrite: bool = Field(default=True, description="Keep only the latest files.")
    ffmpeg: str | bool = Field(
        default=True, description="Its path, true to look for it, or false to always write GIF."
    )


class Settings(Group):
    """The arguments of `VisionDragon`, with defaults filled in. A group that is off is None."""

    objectives: list[Literal["supervised", "lejepa", "recon", "saccade", "probe"]]
    hidden_size: Count
    heads: Count
    latent_size: Count
    patch_size: Count
    dropout: float = Field(ge=0, lt=1)
    steps: Count
    min_steps: Count
    max_steps: Count
    backprop_steps: int = Field(ge=0)
    augment: AugmentSettings | None
    lejepa: LejepaSettings | None
    recon: ReconSettings | None
    saccade: SaccadeSettings | None
    artifacts: ArtifactSettings | None


_GROUPS: dict[str, type[Group]] = {
    "augment": AugmentSettings,
    "lejepa": LejepaSettings,
    "recon": ReconSettings,
    "saccade": SaccadeSettings,
    "artifacts": ArtifactSettings,
}


def read_settings(data: DataInfo, **given: Any) -> Settings:
    """Raises an InputError that names the argument at fault."""
    _check_data(data)
    objectives = _objectives(given["objectives"], data)
    values = {**given, "objectives": objectives}
    for name in ("lejepa", "recon", "saccade"):
        if name in objectives and given[name] is None:
            values[name] = {}
        elif name not in objectives and given[name] is not None:
            raise InputError(
                f"model.{name} would have no effect: {name} is not among model.objectives."
            )
    if "lejepa" in objectives and given["augment"] is None:
        values["augment"] = True
    for name in ("augment", "artifacts"):
        if isinstance(values[name], bool):
            values[name] = {} if values[name] else None
    for name, fallback in (("max_steps", "steps"), ("min_steps", "max_steps")):
        if values[name] is None:
            values[name] = values[fallback]
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0])) from None
    _check_pairs(settings)
    _check_patches(settings, *data.input_shape[1:])
    return settings


def _check_data(data: DataInfo) -> None:
    if data.kind not in ("images", "dataset") or len(data.input_shape) != 3:
        raise InputError(
            "model.name: dragon needs images of shape [channels, height, width], but the data is "
            f"of kind {data.kind} with rows of shape {list(data.input_shape)}. "
            "Set data.kind: images."
        )
    if data.problem == "classification" and data.label_shape:
        raise InputError(
            "model.name: dragon needs one class for each image, "
            f"not labels of shape {list(data.label_shape)}."
        )


def _objectives(given: Any, data: DataInfo) -> list[str]:
    if given is None:
        return ["supervised" if data.problem else "lejepa"]
    names = list(given) if isinstance(given, list | tuple) else [given]
    for name in names:
        if name not in OBJECTIVES:
            hint = suggest(str(name), OBJECTIVES)
            raise InputError(f"model.objectives: there is no {name!r}. {hint}")
    fault = _fault_of(names, data)
    if fault:
        raise InputError(f"model.objectives: {fault}.")
    # Labelled data needs some classifier, for `predict` to answer with.
    return [*names, "probe"] if data.classes and "supervised" not in names else names


def _fault_of(names: list[str], data: DataInfo) -> str | None:
    """Return why these objectives do not go together or with the data, if they do not."""
    if set(names) <= {"probe"}:
        return "name one that trains the network: supervised, lejepa, recon or saccade"
    if "saccade" in names and ("lejepa" in names or "recon" in names):
        return "saccade sees only glimpses, so it cannot be combined with lejepa or recon"
    if "supervised" in names and not data.problem:
        return "supervised needs labels, and the data has none"
    if "probe" in names and not data.classes:
        return "probe needs class labels, and the data has none"
    if data.problem == "regression" and "supervised" not in names:
        return "only supervised can predict the data's numeric targets, so add it"
    return None


def _check_pairs(settings: Settings) -> None:
    bounds = {"max_steps": "steps", "min_steps": "max_steps", "backprop_steps": "max_steps"}
    for name, bound in bounds.items():
        value, most = getattr(settings, name), getattr(settings, bound)
        if value > most:
            raise InputError(f"model.{name} ({value}) must be at most model.{bound} ({most}).")
    augment = settings.augment
    if settings.lejepa and not (augment and (augment.crop < 1 or augment.flip or augment.jitter)):
        raise InputError("model.augment: lejepa needs views that differ, so it cannot be off.")


def _check_patches(settings: Settings, height: int, width: int) -> None:
    size = settings.patch_size
    if settings.saccade:
        return
    if height % size or width % size:
        fitting = [str(n) for n in range(1, height + 1) if height % n == width % n == 0]
        raise InputError(
            f"model.patch_size: {size} does not divide images of {height}×{width}. "
            f"Choose from: {', '.join(fitting)}."
        )
    if settings.recon and size == height == width:
        raise InputError(f"model.patch_size: {size} leaves one patch, and recon needs two or more.")


def _explain(problem: Mapping[str, Any]) -> str:
    first, *rest = problem["loc"][:2]
    key = ".".join(map(str, ["model", first, *rest]))
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        return f"{key} is not a setting. {suggest(str(rest[0]), _GROUPS[first].model_fields)}"
    if problem["type"] == "model_type":
        names = ", ".join(_GROUPS[first].model_fields)
        return f"{key} should be a mapping with some of {names}, not {problem['input']!r}."
    return f"{key} {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}."
