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

_BESIDE_RUN: Any = None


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
    model: ModelConfig = Field(default=_BESIDE_RUN, validate_default=True)
    data: DataConfig = Field(default=_BESIDE_RUN, validate_default=True)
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
    """The values of those, since a worker's environment need not have them."""
    _spelling: Any = PrivateAttr(default=None)
    """How the script's parser takes each parameter, once the checks of a job have asked it."""

    @model_validator(mode="before")
    @classmethod
    def _one_way_to_train(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        runs = given.get("run") is not None
        for key in program.OF_OUR_LOOP if runs else program.OF_A_PROGRAM:
            if given.get(key) and (key, given[key]) != ("arguments", "auto"):
                advice = "beside `run`. Put what your code takes under `params`"
                raise ValueError(
                    f"{key} would have no effect {advice if runs else 'without `run`'}"
                )
        sweep = given.get("sweep", {})
        if runs and isinstance(sweep, Mapping) and "space" not in sweep:
            return {**given, "sweep": {**sweep, "space": {}}}
        return given

    @model_validator(mode="after")
    def _sweeps_what_it_has(self) -> Self:
        for key in self.sweep.space:
            if key.startswith("params.") != (self.run is not None):
                why = "with `run` a key is params.NAME" if self.run else "there is no `run`"
                raise ValueError(f"sweep.space: {key} cannot be swept: {why}")
        return self

    @model_validator(mode="after")
    def _fits_its_strategy(self) -> Self:
        _refuse_scaling_conflicts(self)
        return self

    @field_validator("model", "data", mode="wrap")
    @classmethod
    def _unless_run(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        if value is None and info.data.get("run", "invalid") is None:
            raise PydanticKnownError("missing")
        return value if value is None else validate(value)

    @field_validator("name", mode="before")
    @classmethod
    def _whole_number_as_name(cls, name: Any) -> Any:
        return str(name) if type(name) is int else name

    @field_validator("tracking", mode="before")
    @classmethod
    def _switched_on(cls, value: Any) -> Any:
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
        # A section with nothing under its heading reads as null.
        written = {k: v for k, v in written.items() if v is not None or k not in cls.model_fields}
        written, changes = with_names_as_text(written), overriding.parse(overrides)
        settings = overriding.apply(paths.anchor("", written, base), changes, Path.cwd())
        overridden = any(key.startswith(("model", "data.tokenizer")) for key, _ in changes)
        settings = with_folders(settings, [base, Path.cwd()][:: -1 if overridden else 1])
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
        """With the environment's values for its variables."""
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
        """A copy with dotted keys set, as a trial sets them."""
        changed = tree.assign_all(_given(self), values)
        for key in inactive_keys(self.sweep.space, values):
            if key.startswith(("optimizer.", "schedule.")):  # Another name has other keys.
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
        variants = self._written.get("sweep", {}).get("variants") or {}
        for name, own in variants.items():
            used = dotted(self.sweep.variants.get(name, {}))
            if key in used and used[key] is value:
                return dotted(own)[key]
        written = self._written.get("sweep", {}).get("space", {}).get(key, {}).get("choice", [])
        choices = (self.sweep.space[key].choice or []) if written else []
        return next((w for w, c in zip(written, choices, strict=True) if c is value), value)

    def _learn_secrets(self) -> None:
        """So that this process keeps them out of its log and its errors."""
        settings = self.model_dump(mode="json", exclude_unset=True, fallback=describe)
        paths.map_texts("", with_options_joined(settings), lambda key, text: learn(text, key))
        for name, value in self._variables.items():
            learn(value, variable=name)

    @property
    def _arguments(self) -> dict[str, Any]:
        """Those that go to the user's code as they are."""
        return self.params if self.run else self.model.arguments

    def _references(self) -> Iterator[tuple[str, Any]]:
        """The keys that name the user's code for a trial, with what they name."""
        if self.run:
            yield from [("run", self.run)] * (program.kind_of(self.run) == "function")
            return
        data = {
            **self.data.sources(),
            "transform": self.data.transform,
            "collate": self.data.collate,
        }
        named = [("model", self.model.name), ("optimizer.name", self.optimizer.name)]
        named += [("schedule.name", self.schedule.name)]
        named += [("train.callbacks", callback.name) for callback in self.train.callbacks]
        named += [("train.metrics", metric.name) for metric in self.train.metrics]
        if isinstance(self.train.loss, LossConfig):
            named += [("train.loss", self.train.loss.name)]
        yield from ((key, name) for key, name in named if is_reference(name))
        for key, value in data.items():
            if is_function(value) if key in self.data.sources() else value:
                yield f"data.{key}", value

    def _json(self, *, defaults: bool = False) -> tree.Tree:
        """The settings as plain data, with Python objects named, and variables as written."""
        settings = self.model_dump(mode="json", exclude_unset=not defaults, fallback=describe)
        # That has made text of whole-number keys, and null of infinities.
        for key in program.OF_OUR_LOOP if self.run else program.OF_A_PROGRAM:
            settings.pop(key, None)
        for key in settings.keys() & {"model", "params"}:
            settings[key] |= lossless.plain(self._arguments, describe)
        for key, written in settings.get("sweep", {}).get("space", {}).items():
            if key.startswith(("model", "params")) and "choice" in written:
                written["choice"] = lossless.plain(self.sweep.space[key].choice, describe)
        if self.sweep.variants:
            settings["sweep"]["variants"] = lossless.plain(self.sweep.variants, describe)
        return dict(variables.as_written(settings, self._written))


def _given(value: Any) -> Any:
    """Like `model_dump(exclude_unset=True)`, but the user's own objects pass untouched."""
    if not isinstance(value, BaseModel):
        return value
    return {name: _given(item) for name, item in value if name in value.model_fields_set}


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


def _refuse_scaling_conflicts(experiment: Experiment) -> None:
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
