"""Finding the form of each parameter with a live parser, and parsing the words back through it."""

import contextlib
import io
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from orchestrator.programs.probe.forms import arranged, conventional_form
from orchestrator.programs.probe.parser import (
    UNSEEN,
    Choice,
    Parser,
    Refused,
    Unknown,
    has_arrived,
    is_plain,
    leaves,
)

Answer = dict[str, Any]


def described(parser: Parser, fixed: list[str]) -> Answer:
    try:
        with _parsing():
            parser.select(fixed, {})
    except Refused as refusal:
        return {"parser": parser.name, "problem": str(refusal)}
    options = [asdict(option) for option in parser.declared()]
    return {"parser": parser.name, "options": options, "commands": parser.commands()}


def tried(parser: Parser, case: Mapping[str, Any], style: str) -> Answer:
    """Try one trial's `params` on the parser, between the words `before` and `after`.

    `forms` has the name, the value and the form of each that the parser knows, and `unknown` the
    name and the value of the others. A `refusal` has the name, if there is one, and the reason.
    """
    answer: Answer = {"forms": [], "unknown": [], "known": [], "commands": []}
    name = None
    try:
        with _parsing():
            parser.select([*case["before"], *case["after"]], case["params"])
        answer["commands"] = parser.commands()
        chosen: dict[str, tuple[Choice, Any]] = {}
        for name, value in leaves(parser, case["params"]):
            try:
                with _parsing():
                    chosen[name] = _choose(parser, name, value, style), value
            except Unknown:
                answer["unknown"].append([name, value])
            except Refused as refusal:
                answer.setdefault("refusal", [name, str(refusal)])
            else:
                answer["forms"].append([name, value, asdict(chosen[name][0].form)])
        name = None
        if answer["unknown"]:
            answer["known"] = [option.name for option in parser.declared()]
        placed = [(choice.form, value) for choice, value in chosen.values()]
        answer["words"] = arranged(case["before"], placed, case["after"])
        with _parsing():
            parsed = parser.parse(list(answer["words"]))
        for name, (choice, _) in chosen.items():  # noqa: B007  (a refusal names it)
            found = parser.read(parsed, choice.dest)
            is_other_text = choice.verbatim and is_plain(found) and found != choice.expected
            if is_other_text or not has_arrived(found, choice.expected):
                raise Refused(f"it would arrive as {found!r}")
    except Refused as refusal:
        answer.setdefault("refusal", [name, str(refusal)])
    return answer


def _choose(parser: Parser, name: str, value: Any, style: str) -> Choice:
    if style == "hydra" and parser.name not in ("hydra", "globals"):
        if parser.takes_whole(name):  # One of the script's own options, beside the overrides.
            return parser.choose(name, value, "options")
        last = replace(conventional_form(name, value, style), order=(sys.maxsize, 0))
        return Choice(last, name, UNSEEN)
    return parser.choose(name, value, style)


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    """Turns each way in which a parser fails into `Refused`."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stderr(printed):
            yield
    except (Refused, Unknown):
        raise
    except SystemExit:
        text = printed.getvalue()
        reason = text.partition("error: ")[2] or text or "it exits"
        raise Refused(_in_one_line(reason)) from None
    except Exception as error:
        reason = error.format_message() if hasattr(error, "format_message") else str(error)
        raise Refused(_in_one_line(reason or type(error).__name__)) from None


def _in_one_line(text: str) -> str:
    text = text.partition("Config search path:")[0]
    return " ".join(text.split())[:400].rstrip(".")
