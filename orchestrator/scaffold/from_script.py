"""An experiment file for a training script, guessed from its source."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.config import overrides as overriding
from orchestrator.config import paths
from orchestrator.config.direction import infer_mode, known_terms
from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError
from orchestrator.programs.checks import check_program
from orchestrator.programs.options import calls_in, literal, options_of
from orchestrator.scaffold.writing import as_yaml
from orchestrator.usercode.imports import needed_files

_HELD_OUT = re.compile(r"val|eval|dev|test", re.IGNORECASE)
_MAINS = ("main", "train", "objective", "run", "fit")
_HEADING = """\
# Guessed from the source, which was not run. Try this file with `orchestrator check`.
# Fill in any parameter that is null. If the score is only printed, `metrics` needs a pattern
# for it, such as   metrics: {val/loss: 'valid loss (\\S+)'}

"""


def file_for_script(script: Path, output: Path, overrides: list[str]) -> str:
    if not script.is_file():
        raise InputError(f"There is no file {script}.")
    here = Path.cwd()
    check_program(str(here / script), {}, None)
    settings = paths.anchor("", _guessed_settings(script) | {"workdir": "."}, here)
    settings = overriding.apply(settings, overriding.parse(overrides), here)
    Experiment.from_dict(settings)  # Refuses a wrong override.
    return _HEADING + as_yaml(settings, output)


def _guessed_settings(script: Path) -> dict[str, Any]:
    files = needed_files(script.resolve())
    settings: dict[str, Any] = {"run": str(script)}
    params = {
        option.name: option.default
        for option in options_of(files)
        if option.required or type(option.default) in (int, float)
    }
    if main := _uncalled_function(script):
        settings["run"] = f"{script}:{main.name}"
        names = [argument.arg for argument in main.args.args]
        defaults = [None] * (len(names) - len(main.args.defaults)) + main.args.defaults
        pairs = zip(
            [*names, *(a.arg for a in main.args.kwonlyargs)],
            [*defaults, *main.args.kw_defaults],
            strict=True,
        )
        params = {n: literal(d) for n, d in pairs if d is None or type(literal(d)) in (int, float)}
    settings["params"] = params
    reported = list(_reported_names(files))
    reported = [name for name in reported if infer_mode(name) or _HELD_OUT.search(name)]
    metric = min(reported, key=_unfitness, default="val/loss")
    labels = [] if reported or main else list(_printed_labels(files))
    if labels:
        label = min(labels, key=_unfitness)
        metric = f"val/{_score_in(label)}"
        settings["metrics"] = {metric: re.escape(label).replace("\\ ", " ") + r"\s*(\S+)"}
    settings["sweep"] = {"trials": 12, "search": "bayes", "metric": metric, "space": _space(params)}
    return settings


def _uncalled_function(script: Path) -> ast.FunctionDef | None:
    """Of a file that would do nothing as a script."""
    body = ast.parse(script.read_bytes()).body
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    called = {name for name, _ in calls_in([script])}
    is_run = any(isinstance(node, ast.If | ast.For | ast.While) for node in body)
    return next(
        (functions[n] for n in _MAINS if n in functions.keys() - called and not is_run), None
    )


def _reported_names(files: list[Path]) -> Iterator[str]:
    for name, call in calls_in(files):
        first = call.args[0] if call.args else None
        if name in ("report", "log_dict") and isinstance(first, ast.Dict):
            yield from (key for key in map(literal, first.keys) if isinstance(key, str))
        elif ast.unparse(call.func) == "self.log" and isinstance(literal(first), str):
            yield literal(first)
        elif name == "transformers_callback":
            yield "eval_loss"


def _printed_labels(files: list[Path]) -> Iterator[str]:
    """The words before each value that is printed, where they name a score."""
    for name, call in calls_in(files):
        texts = (node.value for node in ast.walk(call) if isinstance(node, ast.Constant))
        for text in texts if name in ("print", "info") else ():
            for piece in re.split(r"\{[^}]*\}|%[\d.]*[a-z]|[,|;\t\n]", str(text)):
                if (label := piece.strip()) and infer_mode(label):
                    yield label


def _score_in(label: str) -> str:
    """A name for what is printed after a label: `dice` for "Val Dice:"."""
    return "_".join("accuracy" if term == "acc" else term for term in known_terms(label))


def _unfitness(name: str) -> tuple[bool, ...]:
    mode = infer_mode(name)
    is_loss = "loss" in known_terms(name)
    return not _HELD_OUT.search(name), "test" in name.lower(), not mode, not is_loss, mode != "min"


def _space(params: dict[str, Any]) -> dict[str, Any]:
    """Around the rate, or else around the first number with a fraction."""
    numbers = {n: v for n, v in params.items() if isinstance(v, float) and v > 0}
    rates = [name for name in numbers if re.search(r"(^|[_-])lr$|learning.?rate", name)]
    return {
        f"params.{name}": {"loguniform": [float(f"{numbers[name] * f:.3g}") for f in (0.1, 10)]}
        for name in (rates or list(numbers))[:1]
    }
