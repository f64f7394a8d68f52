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
    Misread,
    Parser,
    Refusal,
    Refused,
    Unknown,
    has_arrived,
    is_plain,
    leaves,
)

Answer = dict[str, Any]
_LONGEST_REASON = 400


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
    name and the value of the others. `refusal` is the first `Refusal`, if there is any.
    """
    answer: Answer = {"forms": [], "unknown": [], "known": [], "commands": []}
    try:
        with _parsing():
            parser.select([*case["before"], *case["after"]], case["params"])
        answer["commands"] = parser.commands()
        chosen = _choose_all(parser, case["params"], style, answer)
        if answer["unknown"]:
            answer["known"] = [option.name for option in parser.declared()]
        placed = [(choice.form, value) for choice, value in chosen.values()]
        answer["words"] = arranged(case["before"], placed, case["after"])
        with _parsing():
            parsed = parser.parse(list(answer["words"]))
    except Refused as error:
        answer.setdefault("refusal", Refusal.of(None, error))
        return answer
    for name, (choice, _) in chosen.items():
        found = parser.read(parsed, choice.dest)
        is_other_text = choice.verbatim and is_plain(found) and found != choice.expected
        if is_other_text or not has_arrived(found, choice.expected):
            answer.setdefault("refusal", Refusal.of(name, Misread(found)))
            break
    return answer


def _choose_all(
    parser: Parser, params: Mapping[str, Any], style: str, answer: Answer
) -> dict[str, tuple[Choice, Any]]:
    """Return the choice and the value of each accepted parameter, and note all in the answer."""
    chosen = {}
    for name, value in leaves(parser, params):
        try:
            with _parsing():
                choice = _choose(parser, name, value, style)
        except Unknown:
            answer["unknown"].append([name, value])
        except Refused as error:
            answer.setdefault("refusal", Refusal.of(name, error))
        else:
            chosen[name] = choice, value
            answer["forms"].append([name, value, asdict(choice.form)])
    return chosen


def _choose(parser: Parser, name: str, value: Any, style: str) -> Choice:
    if style == "hydra" and parser.name not in ("hydra", "globals"):
        if parser.takes_whole(name):  # One of the script's own options, beside the overrides.
            return parser.choose(name, value, "options")
        last = replace(conventional_form(name, value, style), order=(sys.maxsize, 0))
        return Choice(last, name, UNSEEN)
    return parser.choose(name, value, style)


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    """Turn each way in which a parser fails into `Refused`."""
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
    return " ".join(text.split())[:_LONGEST_REASON].rstrip(".")
