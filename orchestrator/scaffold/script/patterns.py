"""Names and regular expressions for the scores and the step count that a script prints."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.config.direction import infer_mode, known_terms
from orchestrator.scaffold.script.printing import VALUE, Line

_SPLITS = {
    "val": r"val|valid\w*|eval\w*|dev|holdout|heldout|held|cv|oof",
    "test": r"test|testing",
    "train": r"train|training|trn",
}
_COUNTS = ("epoch", "ep", "step", "iter", "iteration", "it", "update", "round", "episode")
_BEFORE_COUNTS = ("the", "on", "at", "for", "in", "with", "after", "over")
_FILLERS = {
    *_BEFORE_COUNTS,
    *("epochs", "steps", "batches", "iterations"),
    *("of", "is", "was", "set", "data", "dataset"),
    *("images", "examples", "samples", "network", "model", "avg", "average", "mean", "current"),
    *("done", "finished", "results", "and", "value", *_COUNTS),
}
_SUMMARIES = ("best", "final", "lowest", "highest", "initial", "baseline")
_ABBREVIATIONS = {"acc": "accuracy", "ppl": "perplexity", "err": "error"}
_WORD = re.compile(r"[A-Za-z][A-Za-z\d]*(?:[@-]\d+)?")
_SEPARATOR = re.compile(r"[,;|\t]| -+ |\. ")
_SAMPLE = 7000
"""Values are numbered from here in a line that patterns are tried on."""


@dataclass(frozen=True)
class Printed:
    """A value in a line."""

    name: str
    line: Line
    place: int


def split_in(text: str) -> str | None:
    """Return `train`, `val` or `test`, if the text names just one of them."""
    splits = {_split_of(word) for word in _words(text)} - {None}
    return splits.pop() if len(splits) == 1 else None


def is_summary(name: str) -> bool:
    """Whether a name is that of a summary, such as the best loss so far."""
    return any(word in _SUMMARIES for word in _words(name))


def scores_in(lines: list[Line]) -> list[Printed]:
    found = []
    for line in lines:
        split = None
        for place, before in enumerate(line.text.split(VALUE)[:-1]):
            # In "Test set: loss 0.1, accuracy 0.9" the first words are about both.
            split = split_in(_SEPARATOR.split(before)[-1]) or split_in(before) or split
            if not (name := _score_name(_label(line, place))):
                continue
            own = split_in(_label(line, place)) or _split_of_value(line, place, split)
            found.append(Printed(f"{own}/{name}" if own else name, line, place))
    return found


def count_for(score: Printed, lines: list[Line]) -> Printed | None:
    """Find the step or epoch printed with a score: in the same line, or in a heading above it."""
    counts = _counts_in(score.line)
    if len(counts) > 1:  # A step within an epoch starts again, and an epoch may come twice.
        counts = [count for count in counts if "global" in count.line.values[count.place]]
    elif not counts:
        above = lines[: lines.index(score.line)]
        beside = [line for line in above if line.function == score.line.function]
        headings = [count for line in beside for count in _counts_in(line)]
        # "Resuming from epoch 3" is no heading.
        headings = [count for count in headings if _is_heading(count)]
        counts = headings if len(headings) == 1 else []
    return counts[0] if counts else None


def pattern_for(value: Printed, known: list[Printed], lines: list[Line]) -> str | None:
    """Find the shortest pattern that captures the value, and no value of another name."""
    alike = [own for own in [value, *known] if own.name == value.name]

    def captures_another(pattern: str, line: Line) -> bool:
        allowed = {own.place for own in alike if own.line == line}
        return not _places(pattern, line) <= allowed

    for pattern in _candidates(value, lines):
        finds_the_value = value.place in _places(pattern, value.line)
        if finds_the_value and not any(captures_another(pattern, line) for line in lines):
            return pattern
    return None


def counts_in(lines: list[Line]) -> list[Printed]:
    return [count for line in lines for count in _counts_in(line)]


def _is_heading(count: Printed) -> bool:
    words = _words(count.line.text.partition(VALUE)[0])
    return set(words) <= {count.name, "start", "starting", "train", "training"}


def _counts_in(line: Line) -> list[Printed]:
    counts = []
    for place, before in enumerate(line.text.split(VALUE)[:-1]):
        label = _SEPARATOR.split(before)[-1]
        words = _words(label)
        is_setting = re.search(r"(args|cfg|config|opt)\b", line.values[place])
        is_rate = {"per", "sec", "ms", "time"} & set(words)
        if words and words[-1] in _COUNTS and not (is_summary(label) or is_setting or is_rate):
            counts.append(Printed(words[-1], line, place))
    return counts


def _words(text: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text)
    return [word.lower() for word in _WORD.findall(spaced)]


def _split_of(word: str) -> str | None:
    return next((split for split, words in _SPLITS.items() if re.fullmatch(words, word)), None)


def _split_of_value(line: Line, place: int, line_split: str | None) -> str | None:
    """Infer a value's split from its line, its code or its function, if its label names none."""
    function_split = split_in(line.function)
    if function_split == "train" and not re.search("epoch|step|batch", line.function):
        function_split = None  # A function called `train` often validates too.
    return line_split or split_in(line.values[place]) or function_split


def _label(line: Line, place: int) -> str:
    """Return the words before a value, which may hold a count: "Loss at epoch 3: 0.1"."""
    texts = line.text.split(VALUE)
    label = texts[place]
    if _announces_a_count(label):
        return ""
    if place and _announces_a_count(texts[place - 1]) and not any(known_terms(label)):
        label = texts[place - 1] + label
    return _SEPARATOR.split(label.rstrip())[-1]


def _announces_a_count(text: str) -> bool:
    words = _words(text)
    return bool(words) and words[-1] in (*_COUNTS, *_BEFORE_COUNTS) and ":" not in text[-2:]


def _score_name(label: str) -> str | None:
    """Convert a label such as "Val Recon Loss:" to `recon_loss`, or to None if it is no score."""
    heading, _, clause = label.rstrip(" :=([").rpartition(": ")
    words = _words(clause)
    splits = [place for place, word in enumerate(words) if _split_of(word)]
    if len(splits) > 1 and not split_in(clause):  # "train/val loss" has two values.
        return None
    summaries = [word for word in _words(heading) + words if word in _SUMMARIES]
    words = [w for w in words if w not in _FILLERS and w not in _SUMMARIES and not _split_of(w)]
    words = [re.sub("[@-]", "", _spelt_out(word)) for word in words[-3:]]
    ending = ["_".join(words[start:]) for start in range(len(words))]
    if not any(_ends_in_a_term(name) for name in ending):
        return None
    name = "_".join(summaries[:1] + words)
    return name if infer_mode(name) or words == ["score"] else None


def _spelt_out(word: str) -> str:
    stem = word.partition("@")[0]
    return word.replace(stem, _ABBREVIATIONS.get(stem, stem), 1)


def _ends_in_a_term(name: str) -> bool:
    name = name.removesuffix("_score")
    return name == "score" or list(known_terms(name)) != list(known_terms(name.rpartition("_")[0]))


def _candidates(value: Printed, lines: list[Line]) -> Iterator[str]:
    """Yield patterns for a value, with more and more of the line before it."""
    texts = value.line.text.split(VALUE)
    before = VALUE.join(texts[: value.place + 1]).rstrip(" ")
    group = r"\s*(\d+)" if value.name in _COUNTS else rf"\s*({_number(texts[value.place + 1 :])})"
    label = _SEPARATOR.split(texts[value.place].rstrip())[-1].lstrip(" :=/%([{)]*>-")
    if label:
        yield _escaped(label) + group
    starts = [word.start() for word in _WORD.finditer(before[: len(before) - len(label)])]
    for start in reversed(starts):
        yield _escaped(before[start:]) + group
    if not value.line.has_prefix:
        yield "^" + _escaped(before) + group
    # Other lines have the same words, after a word of their own.
    texts = [line.text for line in lines if line != value.line]
    others = {word for text in texts for word in re.findall(rf"(\w+\W*){re.escape(label)}", text)}
    yield "".join(f"(?<!{_escaped(word)})" for word in sorted(others)) + _escaped(label) + group


def _number(after: list[str]) -> str:
    """Return a pattern for a number, given the texts that follow it in the line."""
    if after[0] == "/" and len(after) > 1:  # A fraction, which is read as one number.
        return _number(after[1:])
    if after[0].strip() == "/" and len(after) > 1:
        return r"\S+ / [\d.]+"
    attached = re.split(r"\s", VALUE.join(after))[0]
    if attached.strip(",;.%|)]}'\""):
        return r"[-+.\deE]+|nan|inf" if attached[0] in f".{VALUE}" else _up_to(attached[0])
    return r"\S+"


def _up_to(character: str) -> str:
    return rf"[^\s{re.escape(character)}]+"


def _escaped(text: str) -> str:
    escaped = re.sub(r"([.^$*+?{}\[\]\\|()])", r"\\\1", text)
    return escaped.replace("\t", r"\s+").replace(VALUE, ".+?")


def _places(pattern: str, line: Line) -> set[int]:
    """Return the indices of the line's values that the pattern captures."""
    first, *rest = line.text.split(VALUE)
    sample = first + "".join(f"{_SAMPLE + place}{text}" for place, text in enumerate(rest))
    numbers = [re.match(r"\d+", found) for found in re.findall(pattern, sample)]
    return {int(number[0]) - _SAMPLE for number in numbers if number}
