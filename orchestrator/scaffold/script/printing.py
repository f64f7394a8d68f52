"""The lines that a script prints, as fixed text with values in between."""

import ast
import contextlib
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.scaffold.script.source import Source, called_name, keyword, literal, text_of

VALUE = "\0"
"""Stands for a value in the text of a line."""

_PRINTS = re.compile(r"\w*print\w*|s?echo")
_LOGS = re.compile(r"info|warning|success|log|write|set_description\w*|set_postfix\w*")
_PERCENT_FIELD = re.compile(r"%%|%(?:\((\w+)\))?[-+ #0]*\d*(?:\.\d+)?[a-zA-Z]")

Part = str | ast.expr


@dataclass(frozen=True)
class Line:
    text: str
    values: tuple[str, ...]
    """The code of each value."""
    function: str
    """The name of the function that prints it, if any."""
    has_prefix: bool
    """A logger or a progress bar puts text of its own before it."""


def printed_lines(source: Source) -> list[Line]:
    lines: list[Line] = []
    for call in source.calls():
        is_print = bool(_PRINTS.fullmatch(called_name(call)))
        if not (is_print or _LOGS.fullmatch(called_name(call))) or _goes_elsewhere(call):
            continue
        function = source.function_of(call)
        parts = _printed(call, source) if is_print else _logged(call, source)
        for variant in _variants(parts, call, source):
            text = "".join(part if isinstance(part, str) else VALUE for part in variant)
            values = [ast.unparse(part) for part in variant if not isinstance(part, str)]
            for line in text.splitlines():
                count = line.count(VALUE)
                own, values = tuple(values[:count]), values[count:]
                lines.append(Line(line, own, function.name if function else "", not is_print))
    return lines


def _goes_elsewhere(call: ast.Call) -> bool:
    """Whether a call writes to a file, or to a tracker as `wandb.log` does."""
    if file := keyword(call, "file"):
        return not re.search("stdout|stderr", ast.unparse(file))
    if called_name(call) == "write":
        return not re.search("stdout|stderr|tqdm|bar|progress", ast.unparse(call.func))
    if called_name(call) == "log" and isinstance(call.func, ast.Attribute):
        return not re.search("logg|console", ast.unparse(call.func))
    return False


def _printed(call: ast.Call, source: Source) -> list[Part]:
    separator = text_of(keyword(call, "sep"))
    arguments = [_parts(_assigned(argument, source)) for argument in call.args]
    return _joined(" " if separator is None else separator, arguments)


def _joined(separator: str, groups: list[list[Part]]) -> list[Part]:
    parts: list[Part] = []
    for group in groups:
        if parts:
            parts.append(separator)
        parts += group
    return parts


def _logged(call: ast.Call, source: Source) -> list[Part]:
    if called_name(call) == "set_postfix":
        pairs = _pairs(call.args[0]) if call.args else _keywords(call)
        return _joined(", ", [[f"{name}=", value] for name, value in pairs])
    if not call.args:
        return []
    message, *arguments = call.args
    text = text_of(message)
    if text and arguments:
        return _formatted(text, call, arguments) if "{" in text else _percent(text, arguments)
    return _parts(_assigned(message, source))


def _assigned(node: ast.expr, source: Source) -> ast.expr:
    """Follow a variable to the message that was built in it before it is printed."""
    if not isinstance(node, ast.Name):
        return node
    message: ast.expr | None = None
    for earlier in source.nodes_beside(node):
        if getattr(earlier, "lineno", 0) >= node.lineno:
            break
        match earlier:
            case ast.Assign(targets=[ast.Name(id=node.id)]):
                message = earlier.value
            case ast.AugAssign(target=ast.Name(id=node.id), op=ast.Add()) if message:
                message = ast.BinOp(message, ast.Add(), earlier.value)
    is_message = message and len(_parts(message)) > 1
    return message if message and is_message else node


def _parts(node: ast.expr) -> list[Part]:
    match node:
        case ast.Constant(value=str(text)):
            return [text]
        case ast.JoinedStr():
            return [part for value in node.values for part in _parts(value)]
        case ast.FormattedValue():
            return [node.value]
        case ast.BinOp(op=ast.Add()):
            parts = _parts(node.left) + _parts(node.right)
            if any(isinstance(part, str) for part in parts):
                return parts
        case ast.BinOp(left=ast.Constant(value=str(text)), op=ast.Mod()):
            values = node.right.elts if isinstance(node.right, ast.Tuple) else [node.right]
            return _percent(text, values)
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(text)), attr="format")):
            return _formatted(text, node, node.args)
        case ast.Call(
            func=ast.Attribute(value=ast.Constant(value=str(text)), attr="join"),
            args=[ast.List(elts=items) | ast.Tuple(elts=items)],
        ):
            return _joined(text, [_parts(item) for item in items])
        case ast.Call(args=[mapping]) if called_name(node) == "dumps":
            return _mapping(mapping, '"')
    return _mapping(node, "'")


def _mapping(node: ast.expr, quote: str) -> list[Part]:
    parts: list[Part] = []
    for name, value in _pairs(node):
        parts += [", " if parts else "{", f"{quote}{name}{quote}: ", value]
    return [*parts, "}"] if parts else [node]


def _pairs(node: ast.expr) -> list[tuple[str, ast.expr]]:
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return [(name, value) for key, value in pairs if (name := text_of(key))]
    return _keywords(node) if isinstance(node, ast.Call) and called_name(node) == "dict" else []


def _keywords(call: ast.Call) -> list[tuple[str, ast.expr]]:
    return [(given.arg, given.value) for given in call.keywords if given.arg]


def _percent(text: str, values: list[ast.expr]) -> list[Part]:
    parts: list[Part] = []
    remaining, end = iter(values), 0
    for field in _PERCENT_FIELD.finditer(text):
        parts.append(text[end : field.start()])
        parts.append("%" if field[0] == "%%" else next(remaining, ast.Name(field[1] or "_")))
        end = field.end()
    return [*parts, text[end:]]


def _formatted(text: str, call: ast.Call, values: list[ast.expr]) -> list[Part]:
    parts: list[Part] = []
    remaining = iter(values)
    with contextlib.suppress(ValueError):  # It is no format after all.
        for fixed, field, _, _ in string.Formatter().parse(text):
            parts.append(fixed)
            if field == "":
                parts.append(next(remaining, ast.Name("_")))
            elif field and field.isdecimal() and int(field) < len(values):
                parts.append(values[int(field)])
            elif field:
                parts.append(keyword(call, field) or ast.Name(field))
    return parts


def _variants(parts: list[Part], call: ast.Call, source: Source) -> Iterator[list[Part]]:
    """Yield each form of a line, as one call prints two in `for phase in ["train", "val"]`."""
    for variable in parts:
        if isinstance(variable, ast.Name) and (texts := _texts_of(variable.id, call, source)):
            for text in texts:
                yield [text if part is variable else part for part in parts]
            return
    yield parts


def _texts_of(name: str, call: ast.Call, source: Source) -> list[str]:
    """Return the strings that a loop's variable takes, or that callers give for a parameter."""
    values: list[object] = []
    for outer in source.enclosing(call):
        if isinstance(outer, ast.For) and isinstance(outer.iter, ast.List | ast.Tuple):
            if ast.unparse(outer.target) == name:
                values += map(literal, outer.iter.elts)
            elif isinstance(outer.target, ast.Tuple) and ast.unparse(outer.target.elts[0]) == name:
                pairs = [pair for pair in outer.iter.elts if isinstance(pair, ast.Tuple)]
                values += [literal(pair.elts[0]) for pair in pairs if pair.elts]
        elif isinstance(outer, ast.FunctionDef):
            parameters = [argument.arg for argument in outer.args.args if argument.arg != "self"]
            defaults = dict(zip(parameters[::-1], outer.args.defaults[::-1], strict=False))
            if name not in parameters:
                continue
            for caller in source.calls(outer.name):
                given = defaults | dict(zip(parameters, caller.args, strict=False))
                values.append(literal(keyword(caller, name) or given.get(name)))
    return list(dict.fromkeys(value for value in values if isinstance(value, str)))
