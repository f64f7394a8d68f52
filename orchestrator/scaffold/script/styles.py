"""How a script takes its settings: a parser, a config file, Hydra, LightningCLI or globals."""

import ast
import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.programs.probe.parser import Declared
from orchestrator.programs.probing import Description, describe_script
from orchestrator.scaffold.script import configs
from orchestrator.scaffold.script.folders import data_for, is_output
from orchestrator.scaffold.script.source import Source, called_name, literal
from orchestrator.scaffold.script.space import has_rate

_ARGUMENTS, _CONFIG = "{trial.args}", "{trial.config}"
_MAINS = ("main", "train", "objective", "run", "fit")
_CONFIG_OPTION = re.compile(
    r"(train_|hparams_)?(config|cfg|conf|settings|hparams|yaml|opt)(_?(file|path|yaml|json))?"
)
_MOST_LISTED = 12
"""Of a parser with more numbers than this, only those that are swept are written down."""


@dataclass
class Style:
    settings: dict[str, Any]
    """`run` and what goes with it. A `Path` among its words starts at the working folder."""
    values: dict[str, Any]
    """All that `params` may set, by dotted key, as the script would have it otherwise."""
    params: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def style_of(source: Source, config: Path | None) -> Style:
    """Find out how a script takes its settings. `config` is a file that the user names."""
    if main := _uncalled_function(source):
        return _function_style(source, main)
    words = [str(source.script)]
    if any(_has_subcommands(call) for call in source.calls("LightningCLI")):
        words.append("fit")  # This saves a second import of Lightning.
    description = describe_script(words, str(source.project))
    if description.commands:
        training = [name for name in description.commands if name.startswith(("fit", "train"))]
        words.append((training or description.commands)[0])
        description = describe_script(words, str(source.project))

    if description.parser == "hydra":
        return _hydra_style(words, description)
    if description.parser == "omegaconf":
        return _omegaconf_style(source)
    if description.parser == "globals":
        return _globals_style(source, description)
    if description.parser == "jsonargparse" and source.imports("LightningCLI"):
        return _lightning_cli_style(source, words, description, config)
    return _config_file_style(source, words, description, config) or _parser_style(
        source, words, description
    )


def _has_subcommands(cli: ast.Call) -> bool:
    return all(given.arg not in ("run", "args", None) for given in cli.keywords)


def _uncalled_function(source: Source) -> ast.FunctionDef | None:
    """Return the main function of a file that would do nothing if it were run as a script."""
    body = source.main.body
    if any(isinstance(node, ast.If | ast.For | ast.While | ast.With | ast.Try) for node in body):
        return None
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    used = {node.id for node in ast.walk(source.main) if isinstance(node, ast.Name)}
    unused = [functions[name] for name in _MAINS if name in functions.keys() - used]
    return next((function for function in unused if not function.decorator_list), None)


def _function_style(source: Source, main: ast.FunctionDef) -> Style:
    arguments = main.args
    names = [argument.arg for argument in arguments.args + arguments.kwonlyargs]
    defaults = [None] * (len(arguments.args) - len(arguments.defaults))
    pairs = dict(zip(names, [*defaults, *arguments.defaults, *arguments.kw_defaults], strict=True))
    values = {name: literal(default) for name, default in pairs.items()}
    params = {n: v for n, v in values.items() if pairs[n] is None or type(v) in (int, float)}
    return Style({"run": f"{source.script}:{main.name}"}, values, params)


def _defaults(description: Description) -> dict[str, Any]:
    values = {option.name: option.default for option in description.options}
    for option in description.options:
        if option.type == "float" and isinstance(option.default, str):
            with contextlib.suppress(ValueError):  # argparse converts default="1e-3".
                values[option.name] = float(option.default)
    return values


def _run(words: list[Any]) -> Any:
    return words[0] if len(words) == 1 else [*words, _ARGUMENTS]


def _parser_style(source: Source, words: list[Any], description: Description) -> Style:
    values = _defaults(description)
    numbers = {
        name: value
        for name, value in values.items()
        if type(value) in (int, float) and not re.search("rank$|world.size", name)
    }
    params = numbers if len(numbers) <= _MOST_LISTED else {}
    params |= {o.name: _required_value(o, source) for o in description.options if o.required}
    style = Style({"run": _run(words)}, values, params)
    if description.problem and not description.parser:
        style.notes.append(f"The script's options could not be read: {description.problem}")
    elif not values and (config := configs.named_in(source)):
        style.notes.append(
            f"The script names {config.name} itself. To sweep that file, let the script take its "
            "path as --config, and run init again."
        )
    return style


def _required_value(option: Declared, source: Source) -> Any:
    """Guess a value for a required option. Return None where only the user can know."""
    if option.default is not None or option.type in ("int", "float"):
        return option.default
    if option.choices:
        return "train" if "train" in option.choices else option.choices[0]
    if is_output(option.name) and re.search("dir|folder|^out(put)?$", option.name):
        return "{trial.folder}"
    return data_for(option.name, source.project)


def _hydra_style(words: list[str], description: Description) -> Style:
    values = _defaults(description)
    params = {o.name: None for o in description.options if o.required or o.default == "???"}
    style = Style({"run": _run(words), "arguments": "hydra"}, values, params)
    if description.problem:
        style.notes.append(f"The config could not be composed: {description.problem}")
    for group in description.options:
        if group.choices and len(group.choices) > 1 and not style.notes:
            choices = ", ".join(map(str, group.choices))
            style.notes.append(
                f"A config group can be swept too:   params.{group.name}: {{choice: [{choices}]}}"
            )
    return style


def _omegaconf_style(source: Source) -> Style:
    """The script merges `lr=0.1` into a config that it loads."""
    config = configs.named_in(source) or configs.likeliest(source, source.words())
    values = configs.values_in(config) if config else {}
    return Style({"run": str(source.script), "arguments": "hydra"}, values)


def _globals_style(source: Source, description: Description) -> Style:
    """Describe a script like nanoGPT's, where a Python file of settings may precede the options."""
    values = _defaults(description)
    words: list[Any] = [str(source.script)]
    if config := _python_config(source, values):
        words.append(config)
        values |= _assigned_in(config)
    style = Style({"run": _run(words), "arguments": "equals"}, values)
    if str(values.get("device")).startswith("cuda") and not _has_gpu():
        style.params["device"] = "cpu"
        if values.get("compile"):
            style.params["compile"] = False
        style.notes.append("This machine has no GPU, so `params` asks for the CPU.")
    return style


def _python_config(source: Source, values: dict[str, Any]) -> Path | None:
    """Find a Python config whose data has been prepared, unless the script's own data has."""

    def is_prepared(settings: dict[str, Any]) -> bool:
        folder = source.project / "data" / str(settings.get("dataset"))
        return any(file.suffix not in (".py", ".md") for file in folder.glob("*.*"))

    if "dataset" not in values or is_prepared(values):
        return None
    files = [file for file in configs.files_near(source, (".py",)) if file not in source.trees]
    files.sort(key=lambda file: not file.stem.startswith("train"))
    for file in files:
        assigned = _assigned_in(file)
        if is_prepared(assigned) and not assigned.get("eval_only"):
            return file
    return None


def _assigned_in(file: Path) -> dict[str, Any]:
    module = Source(file, file.parent).trees.get(file)
    assignments = [node for node in module.body if isinstance(node, ast.Assign)] if module else []
    values = {ast.unparse(node.targets[0]): literal(node.value) for node in assignments}
    return {name: value for name, value in values.items() if value is not None}


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _lightning_cli_style(
    source: Source, words: list[Any], description: Description, config: Path | None
) -> Style:
    values = _defaults(description)
    required = [option.name for option in description.options if option.required]
    settings = {"run": _run(words)}
    named = config is not None
    config = config or configs.likeliest(source, {"model", "trainer", "class_path", "init_args"})
    if config:
        given = {key.removeprefix("fit."): v for key, v in configs.values_in(config).items()}
        has_sections = given.keys() != configs.values_in(config).keys()
        if named and not has_sections:
            settings = {"run": [*words, "--config", _CONFIG], "config_file": str(config)}
            values = given
        else:
            # A file with a section for each subcommand comes before the subcommand.
            place = 1 if has_sections else len(words)
            settings = {"run": _run([*words[:place], "--config", config, *words[place:]])}
            values |= given
        required = [n for n in required if not any(f"{k}.".startswith(f"{n}.") for k in given)]
    return Style(settings, values, dict.fromkeys(required))


def _config_file_style(
    source: Source, words: list[Any], description: Description, config: Path | None
) -> Style | None:
    option = next(filter(_takes_a_config, description.options), None)
    flags: list[str]
    if option:
        flags = [] if option.positional else [max(option.flags, key=len)]
        config = config or configs.existing(source, option.default)
    elif not description.options and _reads_a_named_config(source):
        flags = sorted(source.words() & {"--config", "--cfg", "-c"})[:1]
        config = config or configs.named_in(source)
    else:
        return None

    config = config or configs.likeliest(source, source.words())
    if config is None:
        if option and option.required:
            raise InputError(
                f"{source.script.name} needs a config file, and none was found. Name it: "
                f"orchestrator init {os.path.relpath(source.script)} config_file=FILE"
            )
        return None

    others = [own for own in description.options if own is not option]
    required = {own.name: _required_value(own, source) for own in others if own.required}
    values, options = configs.values_in(config), {own.name: own.default for own in others}
    if has_rate(options) and not has_rate(values):  # The file is about something else.
        return Style({"run": _run([*words, *flags, config])}, options, required)

    style = Style({"run": [*words, *flags, _CONFIG], "config_file": str(config)}, values)
    for own in others:
        if not own.required:
            continue
        word = str(required[own.name] or own.name.upper())
        if own.positional and option and option.positional and _is_before(own, option, description):
            style.settings["run"].insert(style.settings["run"].index(_CONFIG), word)
        else:
            style.settings["run"] += [*own.flags[-1:], word]
        if required[own.name] is None:
            style.notes.append(f"Replace {word} in `run`: the script needs it.")
    return style


def _is_before(first: Declared, second: Declared, description: Description) -> bool:
    return description.options.index(first) < description.options.index(second)


def _takes_a_config(option: Declared) -> bool:
    name = option.name.lower().replace("-", "_")
    if option.type in ("int", "float", "bool") or option.choices:
        return False
    if isinstance(option.default, str) and option.default:
        is_named_so = _CONFIG_OPTION.fullmatch(name) or name in ("c", "params", "file", "f")
        return bool(is_named_so) and option.default.endswith(configs.SUFFIXES)
    return bool(_CONFIG_OPTION.fullmatch(name)) or name == "c"


def _reads_a_named_config(source: Source) -> bool:
    """Whether a script loads a config with no parser, as in `load(open(sys.argv[1]))`."""
    loads = any("load" in called_name(call) for call in source.calls())
    return loads and "argv" in source.words()
