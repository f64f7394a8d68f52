"""Which scores a script has, and which of them should rank the trials."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from orchestrator.config.direction import infer_mode, known_terms
from orchestrator.scaffold.script import patterns
from orchestrator.scaffold.script.patterns import is_summary, split_in
from orchestrator.scaffold.script.printing import printed_lines
from orchestrator.scaffold.script.source import Source, called_name, text_of

_TRAINER_LOSS = r"'eval_loss': '?([^\s',}]+)"
"""This matches the line that Transformers' Trainer prints for each evaluation."""


@dataclass
class Scores:
    names: list[str]
    """The names of the scores, the best for ranking trials first."""
    patterns: dict[str, str] = field(default_factory=dict)

    @property
    def metric(self) -> str | None:
        """The score to rank trials by, unless there are only training and test scores."""
        is_usable = self.names and split_in(self.names[0]) not in ("train", "test")
        return self.names[0] if is_usable else None


def scores_of(source: Source) -> Scores:
    names = [name for name in _reported_names(source) if infer_mode(name) or split_in(name)]
    reported = Scores(sorted(dict.fromkeys(names), key=_preference_order))
    if reported.metric:
        return reported
    if source.imports("transformers") and any(
        called_name(call).endswith("Trainer") for call in source.calls()
    ):
        return Scores(["eval_loss"], {"eval_loss": _TRAINER_LOSS})
    printed = _printed_scores(source)
    names = sorted(dict.fromkeys(reported.names + printed.names), key=_preference_order)
    return Scores(names, printed.patterns)


def _reported_names(source: Source) -> Iterator[str]:
    for call in source.calls("report", "log_dict", "log", "transformers_callback"):
        first = call.args[0] if call.args else None
        if called_name(call) == "transformers_callback":
            yield "eval_loss"
        elif called_name(call) != "log":
            if isinstance(first, ast.Dict):
                yield from filter(None, map(text_of, first.keys))
        elif ast.unparse(call.func) == "self.log" and first and _uses_lightning(source):
            yield from _logged_names(first)


def _uses_lightning(source: Source) -> bool:
    return source.imports("lightning") or source.imports("pytorch_lightning")


def _logged_names(name: ast.expr) -> Iterator[str]:
    """Yield the name in a `self.log` call. For `f"{stage}_loss"` that is `val_loss`."""
    match name:
        case ast.Constant(value=str(text)):
            yield text
        case ast.JoinedStr(values=[ast.FormattedValue(), ast.Constant(value=str(text))]):
            yield f"val{text}"


def _printed_scores(source: Source) -> Scores:
    lines = printed_lines(source)
    printed = patterns.scores_in(lines)
    found: dict[str, str] = {}
    step = None
    for score in sorted(printed, key=lambda score: _preference_order(score.name)):
        adds_little = is_summary(score.name) or not split_in(score.name)
        if score.name in found or (adds_little and any(map(split_in, found))):
            continue
        if pattern := patterns.pattern_for(score, printed, lines):
            count = None if found else patterns.count_for(score, lines)
            if count and not _restarts_each_epoch(count, source):
                step = patterns.pattern_for(count, patterns.counts_in(lines), lines)
            found[score.name] = pattern
    return Scores(list(found), {"step": step, **found} if step else found)


def _restarts_each_epoch(count: patterns.Printed, source: Source) -> bool:
    """Whether a count restarts in each epoch, which the job would take for a new fit."""
    if count.name in ("epoch", "ep"):
        return False
    loops = [node for node in source.nodes if isinstance(node, ast.For)]
    printed = set(re.findall(r"\w+", count.line.values[count.place]))
    for loop in loops:
        goes_through_data = re.search("enumerate|len\\(", ast.unparse(loop.iter))
        is_inner = any(isinstance(outer, ast.For | ast.While) for outer in source.enclosing(loop))
        variables = set(re.findall(r"\w+", ast.unparse(loop.target)))
        if printed & variables and (is_inner or goes_through_data):
            return True
    return False


def _preference_order(name: str) -> tuple[int, ...]:
    """Sort the scores that are best for ranking trials first, such as a validation loss."""
    split = ["val", None, "test", "train"].index(split_in(name))
    mode = infer_mode(name)
    is_loss = "loss" in known_terms(name)
    return split, is_summary(name), not mode, not is_loss, mode != "min", name.count("_")
