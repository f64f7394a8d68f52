"""What can be found wrong with `run` and `params` before anything runs."""

import ast
import contextlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.config import lossless, tree
from orchestrator.config.experiment import Experiment
from orchestrator.config.program import is_script, kind_of, words_of
from orchestrator.config.space import refuse_range
from orchestrator.errors import InputError, suggest
from orchestrator.programs import config_file
from orchestrator.programs.command_line import (
    ARGS,
    CONFIG,
    PLACEHOLDER,
    case_of,
    check_placeholders,
    template_of,
    with_trial,
)
from orchestrator.programs.invocation import among_its_neighbours, config_params, config_text
from orchestrator.programs.placement import directory_for, place_for_a_look
from orchestrator.programs.probe.parser import Refusal
from orchestrator.programs.probing import ask, target_of
from orchestrator.programs.spelling import Question, Spelling, WritesBeforeParsing, settle
from orchestrator.training.arguments import check_arguments
from orchestrator.usercode.resolving import resolve


def check_program(run: Any, params: Mapping[str, Any], workdir: str | None) -> None:
    for name, value in params.items():
        refuse_range(f"params.{name}", value)
    if kind_of(run) == "function":
        with contextlib.chdir(directory_for(run, workdir)):
            check_arguments(resolve(run, "run"), params, "params")
        return
    for name, value in params.items():
        if not lossless.is_plain(value):
            raise InputError(
                f"params.{name} is a Python object, which only a function can be given."
            )
    words = words_of(run)
    first = words[0]
    if kind_of(run) == "script":
        _check_script(Path(first))
    elif not (PLACEHOLDER.search(first) or is_script(first) or shutil.which(first)):
        raise InputError(f"run: there is no program {first}, or it may not be executed.")
    if ARGS in words or ARGS not in template_of(run):
        check_placeholders(words, params)


def _check_script(script: Path) -> None:
    if not script.is_file():
        nearby = [path.name for path in script.parent.glob("*.py")]
        raise InputError(f"run: there is no file {script}. {suggest(script.name, nearby)}")
    try:
        ast.parse(script.read_bytes())
    except SyntaxError as error:
        raise InputError(f"run: {script}, line {error.lineno}: {error.msg}.") from None


def check_delivery(
    experiment: Experiment, variants: Sequence[Experiment], refuses: bool
) -> Spelling | None:
    """Check that these variants' `params` arrive, and return how trials are to write them."""
    _check_keys(experiment)
    if kind_of(experiment.run) == "function":
        return None
    all_params = list(_with_new_values(variants))
    if experiment.config_file:
        _check_config(experiment, all_params)
    known: Spelling | None = experiment._spelling
    if refuses and known is None:
        check_false_placeholders(experiment, all_params)
    if ARGS not in template_of(experiment.run):
        return Spelling()
    if known and all(map(known.covers, all_params)):
        return known
    try:
        return _ask_parser(experiment, all_params, refuses)
    except WritesBeforeParsing:
        return _ask_parser(experiment.model_copy(update={"shared": []}), all_params, refuses)


def _ask_parser(
    experiment: Experiment, all_params: Sequence[Mapping[str, Any]], refuses: bool
) -> Spelling:
    guarded = [folder for folder in (experiment.workdir, experiment.project) if folder]
    placed = place_for_a_look(experiment)
    experiment = placed.experiment
    with contextlib.ExitStack() as stack:
        files = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cases, configured = [], set[str]()
        for given in all_params:
            params, config = with_trial(dict(given), files, experiment.seed), None
            if experiment.config_file:
                original = Path(experiment.config_file)
                text = config_text(experiment.run, params, original)
                config = stack.enter_context(among_its_neighbours(original, text))
                in_config = config_params(experiment.run, params, config_file.read_config(original))
                configured |= {*in_config, *tree.flatten(in_config)}
            cases.append(case_of(experiment.run, params, files, experiment.seed, config))
        question = Question(
            cases,
            experiment.arguments,
            placed.directory,
            guarded,
            configured,
            refuses,
            distributed=experiment.scaling.workers > 1,
            has_shared_folders=bool(experiment.shared),
        )
        return settle(question)


def _check_keys(experiment: Experiment) -> None:
    """Check that `arguments` and `config_file` each have their placeholder."""
    template = template_of(experiment.run)
    has_config = any(CONFIG in word for word in template)
    if experiment.arguments != "auto" and ARGS not in template:
        why = f'`run` has no "{ARGS}"' if template else "a function takes keyword arguments"
        raise InputError(f"arguments would have no effect: {why}.")
    if experiment.config_file and not has_config:
        name = Path(template[0]).name if template else "train.py"
        raise InputError(
            f'config_file would have no effect: `run` has no "{CONFIG}". Write it like '
            f'run: [{name}, --config, "{CONFIG}"].'
        )
    if has_config and not experiment.config_file:
        raise InputError(f'run: "{CONFIG}" needs `config_file`, the file that is to be copied.')


def _check_config(experiment: Experiment, all_params: Sequence[Mapping[str, Any]]) -> None:
    file = Path(experiment.config_file or "")
    content = config_file.read_config(file)
    swept = [key.removeprefix("params.") for key in experiment.sweep.space]
    for params in all_params:
        in_config = config_params(experiment.run, params, content)
        for name in config_file.lacking_keys(content, in_config):
            config_file.refuse_lacking_key(file, content, name, swept)
        config_file.merged_text(file, in_config)


def _with_new_values(variants: Sequence[Experiment]) -> Iterator[Mapping[str, Any]]:
    """Yield the `params` of enough variants to cover every value of every key."""
    seen: set[tuple[str, str]] = set()
    for index, variant in enumerate(variants):
        params = lossless.plain(variant.params, str)
        values = {(name, json.dumps(value)) for name, value in tree.flatten(params).items()}
        if index == 0 or not values <= seen:
            yield params
        seen |= values


def check_false_placeholders(
    experiment: Experiment, all_params: Sequence[Mapping[str, Any]]
) -> None:
    """Refuse a placeholder that writes `false` for an option that would take it for true.

    argparse's `type=bool` does so. The parser is asked only if a placeholder can be false.
    """
    false_names = {
        name
        for params in all_params
        for name, value in tree.flatten(params).items()
        if value is False
    }
    template = template_of(experiment.run)
    options = {flag: name for flag, name in _options_in(template) if name in false_names}
    if not options or not target_of(template):
        return
    placed = place_for_a_look(experiment)
    template = template_of(placed.experiment.run)
    if not (target := target_of(template)):
        return
    fixed = [word for word in template[target.start :] if not PLACEHOLDER.search(word)]
    params = {flag.lstrip("-"): "false" for flag in options}
    guarded = [folder for folder in (experiment.workdir, experiment.project) if folder]
    case = {"before": fixed, "params": params, "after": []}
    answer = ask(target, fixed, placed.directory, guarded, [case])
    if answer["parser"] != "argparse" or "refusal" not in answer["cases"][0]:
        return
    refusal = Refusal(*answer["cases"][0]["refusal"])
    for flag, name in options.items():
        if flag.lstrip("-") == refusal.name and refusal.arrives_as_true:
            raise InputError(
                f"params.{name}: {target.name} would take `{flag} false` for true. Write "
                f'"{ARGS}" in the place of that option, with the key {refusal.name}.'
            )


def _options_in(template: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the flag and the parameter of each `--flag={name}` and `--flag {name}`."""
    for previous, word in itertools.pairwise(template):
        flag, _, value = word.rpartition("=")
        placeholder = PLACEHOLDER.fullmatch(value)
        if placeholder and (flag or previous).startswith("-"):
            yield flag or previous, placeholder[1]
