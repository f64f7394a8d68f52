"""An experiment: all that a run or a sweep needs to know."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError, to_jsonable_python

from orchestrator.config import (
    effect,
    lossless,
    paths,
    program,
    tree,
    variables,
    yaml_io,
)
from orchestrator.config import overrides as overriding
from orchestrator.config.data import DataConfig, is_function
from orchestrator.config.model import ModelConfig, with_folders
from orchestrator.config.optimizer import BUILT_IN_OPTIMIZERS, OptimizerConfig, ScheduleConfig
from orchestrator.config.paths import find_experiment
from orchestrator.config.references import describe, is_reference
from orchestrator.config.scaling import ScalingConfig, TrackingConfig
from orchestrator.config.section import Section, Whole, explain
from orchestrator.config.space import inactive_keys
from orchestrator.config.sweep import SweepConfig, dotted, with_names_as_text
from orchestrator.config.train import LossConfig, TrainConfig
from orchestrator.errors import InputError
from orchestrator.redact import learn, with_options_joined

_NONE_WITH_RUN: Any = None
"""With `run` there is no `model` and no `data`. Callers check `run`, so the types omit None."""


class Experiment(Section):
    """An experiment holds a job's validated settings. Build one with these class methods."""

    name: str = Field(default="experiment", min_length=1)
    """Names the run folder and the MLflow experiment. By default the file's name."""
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 0
    """Fixes the split, the first weights, the batch order and the search."""
    run: program.Run = None
    """Code that trains by itself: file.py:function, script.py, or a command as a list. It takes
    the place of `model`, `data`, `train`, `optimizer` and `schedule`."""
    params: dict[str, Any] = Field(default={})
    """What `run` is given."""
    arguments: program.Style = "auto"
    """How a script takes `params`. options: `--lr 0.1`; equals: `--lr=0.1`; hydra: `lr=0.1`.
    auto asks the script."""
    config_file: program.ConfigFile | None = None
    """A YAML, JSON or TOML file. Each trial gets a copy with its `params` merged in, whose path
    is `{trial.config}` in `run`."""
    metrics: dict[str, program.Pattern] = Field(default={})
    """For each metric a regular expression, whose matches in the output of `run` are reports."""
    workdir: str | None = None
    """A working directory that all trials have in common. By default each has its own."""
    project: str | None = None
    """The folder with the source and configs of `run`. By default that of the experiment file."""
    shared: program.Shared = Field(default=[])
    """Folders of the project that all trials have in common and may write to, such as data. They
    are never copied."""
    resumable: bool = False
    """`run` saves a checkpoint in `trial.folder` at each validation, and goes on from it when it
    starts again. So its trials may be paused."""
    model: ModelConfig = Field(default=_NONE_WITH_RUN, validate_default=True)
    data: DataConfig = Field(default=_NONE_WITH_RUN, validate_default=True)
    train: TrainConfig = Field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = Field(default_factory=ScheduleConfig)
    scaling: ScalingConfig = Field(default_factory=ScalingConfig)
    tracking: TrackingConfig | Literal[False] = Field(default_factory=TrackingConfig)
    sweep: SweepConfig = Field(default_factory=SweepConfig)

    _written_choices: dict[str, list[Any]] = PrivateAttr(default_factory=dict)
    """Each `choice` of the search space before its paths were made absolute."""
    _written: tree.Tree = PrivateAttr(default_factory=dict)
    """The settings with their `${env:NAME}`, if they have any."""
    _variables: dict[str, str] = PrivateAttr(default_factory=dict)
    """The values of those variables, since a worker's environment need not have them."""
    _spelling: Any = PrivateAttr(default=None)
    """How the script's parser takes each parameter, once the checks of a job have asked it."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_keys_of_the_other_mode(cls, given: Any) -> Any:
        """An experiment has either `run`, or the sections of the built-in training loop."""
        if not isinstance(given, Mapping):
            return given
        if given.get("run") is None:
            for key in program.RUN_KEYS:
                is_default = key == "arguments" and given.get(key) == "auto"
                if given.get(key) and not is_default:
                    raise ValueError(f"{key} would have no effect without `run`")
            return given
        for key in program.LOOP_SECTIONS:
            if given.get(key):
                raise ValueError(
                    f"{key} would have no effect beside `run`. Put what your code takes under "
                    "`params`"
                )
        sweep = given.get("sweep", {})
        if isinstance(sweep, Mapping) and "space" not in sweep:
            return {**given, "sweep": {**sweep, "space": {}}}
        return given

    @model_validator(mode="after")
    def _check_swept_keys(self) -> Self:
        for key in self.sweep.space:
            if key.startswith("params.") != (self.run is not None):
                why = "with `run` a key is params.NAME" if self.run else "there is no `run`"
                raise ValueError(f"sweep.space: {key} cannot be swept: {why}")
        return self

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.run and self.scaling.gpus_per_worker == "pack":
            raise ValueError("scaling.gpus_per_worker: pack cannot measure `run`. Give a fraction")
        if self.scaling.strategy == "fsdp" and (conflict := _conflict_with_fsdp(self)):
            raise ValueError(f"scaling.strategy: fsdp does not work with {conflict}")
        return self

    @field_validator("model", "data", mode="wrap")
    @classmethod
    def _required_without_run(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        if value is not None:
            return validate(value)
        # A `run` that is not valid is absent from `info.data`, and has an error of its own.
        if "run" in info.data and info.data["run"] is None:
            raise PydanticKnownError("missing")
        return None

    @field_validator("name", mode="before")
    @classmethod
    def _whole_number_as_name(cls, name: Any) -> Any:
        return str(name) if type(name) is int else name

    @field_validator("tracking", mode="before")
    @classmethod
    def _true_means_defaults(cls, value: Any) -> Any:
        return {} if value is True else value

    @classmethod
    def from_file(cls, path: "str | os.PathLike[str]", overrides: Iterable[str] = ()) -> Self:
        """Read a YAML file or a shipped experiment, and apply `a.b=value` overrides."""
        file = find_experiment(os.fspath(path))
        if file.suffix in (".py", ".ipynb", ".sh"):
            raise InputError(
                f"{path} is code, and this takes an experiment file. `orchestrator init {path}` "
                f"writes one for a script that trains by itself. For a model, write "
                f"`model: {file.stem}.py:YourClass` and `data: {{train: FILE, target: COLUMN}}`."
            )
        settings = yaml_io.read(file)
        if not isinstance(settings, dict):
            raise InputError(f"{path} is no experiment: it needs `model` and `data`, or `run`.")
        return cls._load({"name": file.stem, **settings}, file.parent, overrides)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any], overrides: Iterable[str] = ()) -> Self:
        """Take the settings from a mapping, where a model may be a class and data a frame."""
        return cls._load(dict(settings), Path.cwd(), overrides)

    @classmethod
    def _load(cls, written: tree.Tree, base: Path, overrides: Iterable[str]) -> Self:
        """Build an experiment from the user's settings, whose relative paths start at `base`."""
        # A section with nothing under its heading reads as null.
        written = {k: v for k, v in written.items() if v is not None or k not in cls.model_fields}
        written = with_names_as_text(written)
        changes = overriding.parse(overrides)
        settings = overriding.apply(paths.anchor("", written, base), changes, Path.cwd())

        if any(key.startswith(("model", "data.tokenizer")) for key, _ in changes):
            settings = with_folders(settings, [Path.cwd(), base])
        else:
            settings = with_folders(settings, [base, Path.cwd()])
        if settings.get("run") is not None:
            settings.setdefault("project", str(base))
        experiment = cls._expanded(with_names_as_text(settings))

        space = overriding.apply(written, changes, None).get("sweep", {}).get("space", {})
        choices = {key: kinds["choice"] for key, kinds in space.items() if "choice" in kinds}
        experiment._written_choices = to_jsonable_python(choices, fallback=describe)
        effect.refuse_idle_settings(experiment)
        return experiment

    @classmethod
    def _expanded(cls, settings: Mapping[str, Any]) -> Self:
        """Validate the settings, with the environment's value for each `${env:NAME}`."""
        experiment = cls._checked(variables.expand(settings))
        if names := variables.names_in(settings):
            experiment._variables = {name: os.environ[name] for name in names}
            experiment._written = lossless.plain(settings, describe)
        experiment._learn_secrets()
        return experiment

    @classmethod
    def _checked(cls, settings: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise InputError(explain(error, cls)) from None

    def _with(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with dotted keys set, as a trial sets them."""
        changed = tree.assign_all(_set_fields(self), values)
        for key in inactive_keys(self.sweep.space, values):
            if key.startswith(("optimizer.", "schedule.")):  # Each name has its own keys.
                changed = tree.without(changed, key)
        touched = {tree.split(key)[0] for key in values}
        kept = {name: getattr(self, name) for name in self.model_fields_set - touched}
        copy = self._checked(changed | kept)
        copy._spelling = self._spelling
        if self._written:
            written = {key: self._as_chosen(key, value) for key, value in values.items()}
            copy._written = tree.assign_all(self._written, written)
            copy._variables = self._variables
        return copy

    def _as_chosen(self, key: str, value: Any) -> Any:
        """Return a value of the search space or of a variant as it was written."""
        written_sweep = self._written.get("sweep", {})
        for name, written_variant in (written_sweep.get("variants") or {}).items():
            variant = dotted(self.sweep.variants.get(name, {}))
            if key in variant and variant[key] is value:
                return dotted(written_variant)[key]
        written_choices = written_sweep.get("space", {}).get(key, {}).get("choice")
        if written_choices:
            choices = self.sweep.space[key].choice or []
            for written, choice in zip(written_choices, choices, strict=True):
                if choice is value:
                    return written
        return value

    def _learn_secrets(self) -> None:
        """Register the settings' secrets, so that this process masks them in logs and errors."""
        settings = self.model_dump(mode="json", exclude_unset=True, fallback=describe)
        paths.map_texts("", with_options_joined(settings), lambda key, text: learn(text, key))
        for name, value in self._variables.items():
            learn(value, variable=name)

    @property
    def _arguments(self) -> dict[str, Any]:
        """The arguments that go to the user's code as they are."""
        return self.params if self.run else self.model.arguments

    def _references(self) -> Iterator[tuple[str, Any]]:
        """Yield each key that names code of the user's for a trial, with what it names."""
        if self.run:
            if program.kind_of(self.run) == "function":
                yield "run", self.run
            return
        names = [
            ("model", self.model.name),
            ("optimizer.name", self.optimizer.name),
            ("schedule.name", self.schedule.name),
        ]
        names += [("train.callbacks", callback.name) for callback in self.train.callbacks]
        names += [("train.metrics", metric.name) for metric in self.train.metrics]
        if isinstance(self.train.loss, LossConfig):
            names.append(("train.loss", self.train.loss.name))
        for key, name in names:
            if is_reference(name):
                yield key, name
        for split, source in self.data.sources().items():
            if is_function(source):
                yield f"data.{split}", source
        if self.data.transform:
            yield "data.transform", self.data.transform
        if self.data.collate:
            yield "data.collate", self.data.collate

    def _json(self, *, defaults: bool = False) -> tree.Tree:
        """Return the settings as plain data, with objects by name and variables as written."""
        settings = self.model_dump(mode="json", exclude_unset=not defaults, fallback=describe)
        unused_keys = program.LOOP_SECTIONS if self.run else program.RUN_KEYS
        for key in unused_keys:
            settings.pop(key, None)
        # The dump turns whole-number keys into text and infinities into null, so the arguments
        # of the user's code are converted separately.
        for key in settings.keys() & {"model", "params"}:
            settings[key] |= lossless.plain(self._arguments, describe)
        for key, written in settings.get("sweep", {}).get("space", {}).items():
            if key.startswith(("model", "params")) and "choice" in written:
                written["choice"] = lossless.plain(self.sweep.space[key].choice, describe)
        if self.sweep.variants:
            settings["sweep"]["variants"] = lossless.plain(self.sweep.variants, describe)
        return dict(variables.as_written(settings, self._written))


def _set_fields(value: Any) -> Any:
    """Dump the fields that were set, as `model_dump` would, but leave the user's objects alone."""
    if not isinstance(value, BaseModel):
        return value
    return {name: _set_fields(item) for name, item in value if name in value.model_fields_set}


_ELEMENTWISE_OPTIMIZERS = {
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


def _conflict_with_fsdp(experiment: Experiment) -> str | None:
    """Name the first setting that does not work with a sharded model."""
    train = experiment.train
    if experiment.run:
        return "`run`, which shares its model by itself"
    if train.precision == "fp16":
        return "train.precision: fp16. Use bf16"
    if train.ema_decay:
        return "train.ema_decay"
    if train.compile not in (False, "auto"):
        return "train.compile"
    if train.device == "mps":
        return "train.device: mps"
    optimizer = describe(experiment.optimizer.name)
    class_name = optimizer.replace(":", ".").rpartition(".")[2]
    is_elementwise = optimizer.startswith("torch.optim") and class_name in _ELEMENTWISE_OPTIMIZERS
    if optimizer in BUILT_IN_OPTIMIZERS or is_elementwise:
        return None
    return (
        f"optimizer.name: {optimizer}, which may need whole matrices. Use one of torch's "
        f"{', '.join(sorted(_ELEMENTWISE_OPTIMIZERS))}"
    )
