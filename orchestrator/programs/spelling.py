"""Settling, once for a job, the form in which the script is given each of its parameters."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.config import tree
from orchestrator.errors import InputError, some
from orchestrator.programs.config_file import suggest_key
from orchestrator.programs.probe.forms import LEFT_OUT, Form, Placed, conventional_form
from orchestrator.programs.probing import Target, ask, target_of
from orchestrator.programs.unread_arguments import never_reads_arguments

_READS_ITS_PARAMS = re.compile(r"\btrial\.params\b|orchestrator\.trial import .*\bparams\b")


@dataclass
class Spelling:
    """The forms that have been tried. A value between two of those is written as they are."""

    style: str = "auto"
    tried: dict[str, list[Placed]] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)
    """The names that reach the script in another way."""

    def add(self, name: str, value: Any, form: Form) -> None:
        self.tried.setdefault(name, []).append((form, value))

    def placed(self, params: Mapping[str, Any]) -> list[Placed]:
        return [
            (self._form_of(name, value) or conventional_form(name, value, self.style), value)
            for name, value in self._leaves(params)
        ]

    def covers(self, params: Mapping[str, Any]) -> bool:
        """Whether these very values have been tried."""
        return all(self._exact_form(name, value) for name, value in self._leaves(params))

    def _leaves(self, params: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for key, value in params.items():
            name = f"{prefix}{key}"
            is_whole = any(
                isinstance(tried, dict) and tried for _, tried in self.tried.get(name, ())
            )
            if name in self.left_out:
                continue
            if isinstance(value, dict) and value and not is_whole:
                yield from self._leaves(value, f"{name}.")
            else:
                yield name, value

    def _exact_form(self, name: str, value: Any) -> Form | None:
        for form, tried in self.tried.get(name, ()):
            if json.dumps(tried) == json.dumps(value):  # To `==`, 1 and true are the same.
                return form
        return None

    def _form_of(self, name: str, value: Any) -> Form | None:
        if form := self._exact_form(name, value):
            return form
        written = [(f, tried) for f, tried in self.tried.get(name, ()) if f.layout != "fixed"]
        alike = [form for form, tried in written if type(tried) is type(value)]
        # The bounds of a range may be whole where the values between them are not.
        alike.sort(key=lambda form: form.notation == "int")
        if alike:
            return alike[0]
        return written[0][0] if written else None


@dataclass(frozen=True)
class Case:
    """One trial's command, whose `params` go between the words `before` and `after`."""

    before: list[str]
    params: Mapping[str, Any]
    after: list[str]


@dataclass(frozen=True)
class Question:
    cases: Sequence[Case]
    style: str
    directory: str
    guarded: Sequence[str]
    """The user's folders, which asking must not change."""
    configured: Collection[str] = ()
    """The names that the script also finds in its config file."""
    refuses: bool = True
    """This is False for a job that began before its parser was asked, which leaves values out."""
    distributed: bool = False
    has_shared_folders: bool = False
    """Whether `directory` links to folders of the user's that trials may write to."""


class WritesBeforeParsing(Exception):
    """The script may have been stopped at a shared folder, and can be asked without that link."""


def settle(question: Question) -> Spelling:
    """Find the form of each parameter. Raise InputError for a value that would not arrive."""
    first = question.cases[0]
    target = target_of(first.before)
    if target is None or not any(case.params for case in question.cases):
        return _by_convention(question, target, None)
    cases = [
        {"before": case.before[target.start :], "params": case.params, "after": case.after}
        for case in question.cases
    ]
    fixed = [*first.before[target.start :], *first.after]
    answer = ask(
        target,
        fixed,
        question.directory,
        question.guarded,
        cases,
        question.style,
        question.distributed,
    )
    if answer["parser"] == "omegaconf":
        return Spelling("hydra" if question.style == "auto" else question.style)
    if answer["parser"]:
        return _as_answered(question, target, answer)
    if answer.get("writes") and question.has_shared_folders:
        raise WritesBeforeParsing
    if question.refuses:
        _refuse_if_unread(question, target, answer.get("parses_other_words", False))
    return _by_convention(question, target, answer.get("problem"))


def _refuse_if_unread(question: Question, target: Target, parses_other_words: bool) -> None:
    """Refuse a parameter that the script never reads. An unknown key may be a mere label."""
    if not (target.script and never_reads_arguments(Path(target.script), parses_other_words)):
        return
    for case in question.cases:
        for name in tree.flatten(case.params):
            if parses_other_words:
                why = "gives its parser other words than its arguments"
            elif _sets_it_itself(target, name):
                why = f"sets {name} itself, and does not read its arguments"
            else:
                continue
            raise InputError(
                f"params.{name} would have no effect: {target.name} {why}. "
                "Have it call parse_args(), or read trial.params."
            )


def _sets_it_itself(target: Target, name: str) -> bool:
    variable = re.escape(name.rpartition(".")[2].replace("-", "_"))
    setting = re.compile(rf"""\b{variable}( *=(?!=)|["']:|: \w+ =)""", re.IGNORECASE)
    return any(map(setting.search, target.sources()))


def _as_answered(question: Question, target: Target, answer: Mapping[str, Any]) -> Spelling:
    first = question.cases[0]
    spelling = Spelling(question.style)
    for index, (case, found) in enumerate(zip(question.cases, answer["cases"], strict=True)):
        # Which options a later parser adds may depend on the values, and it saw the first alone.
        is_in_doubt = index > 0 and answer["stages"] > 1 and bool(found["unknown"])
        for name, value in found["unknown"]:
            if name in question.configured or (not answer["strict"] and _reads_its_params(target)):
                spelling.left_out.add(name)
            elif is_in_doubt and name not in tree.flatten(first.params):
                spelling.add(name, value, conventional_form(name, value, question.style))
            elif question.refuses:
                raise InputError(_unknown(name, target, answer["parser"], found))
        if "refusal" in found and question.refuses and not is_in_doubt:
            raise InputError(_refused(target, case, found))
        for name, value, stored in found["forms"]:
            form = Form(**stored | {"order": tuple(stored["order"])})
            is_dropped = value is None and not question.refuses
            spelling.add(name, value, LEFT_OUT if is_dropped else form)
    return spelling


def _by_convention(question: Question, target: Target | None, problem: str | None) -> Spelling:
    """Use the usual forms. Without a parser, a value that is left out may not be the default."""
    spelling = Spelling(question.style)
    if question.style != "auto" or not question.refuses or (target and _reads_its_params(target)):
        return spelling
    program = target.name if target else question.cases[0].before[0].rpartition("/")[2]
    for case in question.cases:
        for name, value in tree.flatten(case.params).items():
            if value is False and target and _looks_for_the_flag(target, name):
                continue
            if (value is None or value is False) and name not in question.configured:
                why = f", as {problem}" if problem else ""
                raise InputError(
                    f"params.{name}: {json.dumps(value)} might not arrive. No parser of "
                    f"{program} could be asked{why}. Say how it takes values: `arguments: options` "
                    f"gives --{name} {value}, and `arguments: equals` --{name}={value}."
                )
    return spelling


def _reads_its_params(target: Target) -> bool:
    return any(map(_READS_ITS_PARAMS.search, target.sources()))


def _looks_for_the_flag(target: Target, name: str) -> bool:
    """Return whether the script tests for the flag itself, as in `"--amp" in sys.argv`."""
    test = re.compile(rf"""--{re.escape(name)}["'] (not )?in """)
    return any(map(test.search, target.sources()))


def _unknown(name: str, target: Target, parser: str, found: Mapping[str, Any]) -> str:
    if found["commands"]:
        return f"params.{name}: {target.name} has no --{name}. {_choose_a_command(target, found)}"
    hint = suggest_key(name, found["known"])
    if parser == "hydra":
        return f"params.{name}: the config of {target.name} has no {name}. {hint}"
    return f"params.{name}: {target.name} has no --{name}. {hint}"


def _refused(target: Target, case: Case, found: Mapping[str, Any]) -> str:
    name, reason, _ = found["refusal"]
    flat = {**tree.flatten(case.params), **case.params}
    if name is None and found["commands"]:
        return f"run: {target.name} says: {reason}. {_choose_a_command(target, found)}"
    if name is None:  # The parser's own message may name the option.
        words = set(re.findall(r"\w[\w.]*\w|\w", re.sub(r"(?<=\w)-", "_", reason)))
        named = [key for key in flat if key.replace("-", "_") in words]
        name = max(named, key=len, default=None)
    if name is None:
        return f"params: {target.name} does not take its arguments: {reason}."
    shown = json.dumps(flat.get(name))
    return f"params.{name}: {target.name} cannot be given {shown}: {reason}."


def _choose_a_command(target: Target, found: Mapping[str, Any]) -> str:
    commands = found["commands"]
    likely = next((name for name in commands if name in ("fit", "train")), commands[0])
    return (
        f"It has the subcommands {some(commands)}. Name one: "
        f'run: [{target.name}, {likely}, "{{trial.args}}"].'
    )
