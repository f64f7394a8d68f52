"""A placeholder writes `false` as that text, which argparse's `type=bool` takes for true."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestrator.config import tree
from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError
from orchestrator.programs.command_line import ARGS, PLACEHOLDER, template_of
from orchestrator.programs.placement import place_for_a_look
from orchestrator.programs.probing import ask, target_of


def check_false_placeholders(
    experiment: Experiment, all_params: Sequence[Mapping[str, Any]]
) -> None:
    """The parser is asked only if an option's placeholder can be false."""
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
    if answer["parser"] != "argparse":
        return
    refused_name, reason = answer["cases"][0].get("refusal", (None, ""))
    for flag, name in options.items():
        if flag.lstrip("-") == refused_name and reason.endswith("arrive as True"):
            raise InputError(
                f"params.{name}: {target.name} would take `{flag} false` for true. Write "
                f'"{ARGS}" in the place of that option, with the key {refused_name}.'
            )


def _options_in(template: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The flag and the parameter of each `--flag={name}` and `--flag {name}`."""
    for previous, word in itertools.pairwise(template):
        flag, _, value = word.rpartition("=")
        placeholder = PLACEHOLDER.fullmatch(value)
        if placeholder and (flag or previous).startswith("-"):
            yield flag or previous, placeholder[1]
