"""Writes the reference of the Python API from the source of the public names."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import orchestrator
from orchestrator.inference.predictor import Predictor
from orchestrator.training.callbacks import Run

_HEAD = """\
# Python API

These are the names in `orchestrator.__all__`, and the `Predictor` and `Run` objects that they
hand you. They will keep working in later releases, as will the commands and the settings. The
rest of the package is internal. [Your own model](own-models.md#from-python) has an example.
`make docs` writes this page from the docstrings.
"""

# Of these classes the page shows only some members. The others are internal, or are settings and
# fields of result.json, which other pages describe.
_SHOWN = {
    "DataInfo": {
        "input_shape",
        "output_size",
        "problem",
        "classes",
        "positive",
        "named_inputs",
        "category_sizes",
        "bin_edges",
    },
    "Experiment": {"from_file", "from_dict"},
    "Predictor": {"predict", "predict_to", "evaluate"},
    "Result": {"best", "trials", "baselines", "to_dict", "to_pandas", "history", "plot"},
}


def api_page() -> str:
    """Return the content of docs/api.md."""
    public = {name: getattr(orchestrator, name) for name in orchestrator.__all__}
    public |= {"Predictor": Predictor, "Run": Run}
    functions, classes, errors = [], [], []
    for name, value in sorted(public.items()):
        if inspect.isfunction(value):
            functions.append(_function(name, value))
        elif inspect.isclass(value) and issubclass(value, Exception):
            errors.append(f"- `{name}`: {_summary(value.__doc__)}")
        else:
            classes.append(_class_or_module(name, value))
    parts = [
        _HEAD.strip(),
        "## Functions",
        *functions,
        "## Classes and modules",
        *classes,
        "## Errors",
        "\n".join(errors),
    ]
    return "\n\n".join(parts) + "\n"


def _function(name: str, function: Any) -> str:
    call = _signature(name, _source_of(function))
    return f"### `{call}`\n\n{inspect.getdoc(function)}"


def _class_or_module(name: str, value: Any) -> str:
    lines = [f"### `{name}`", "", _summary(value.__doc__), ""]
    for member, docstring in _documented_members(name, _source_of(value).body):
        if name not in _SHOWN or member.partition("(")[0] in _SHOWN[name]:
            lines.append(f"- `{member}`: {_summary(docstring)}")
    return "\n".join(lines).strip()


def _documented_members(class_name: str, body: list[ast.stmt]) -> Iterator[tuple[str, str]]:
    """Yield the public methods and attributes that have a docstring, each with that docstring."""
    for node, following in pairwise([*body, None]):
        if isinstance(node, ast.FunctionDef):
            name = _signature(class_name if node.name == "__init__" else node.name, node)
            docstring = ast.get_docstring(node)
        elif isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
            name, docstring = ast.unparse(node.target), ast.literal_eval(following.value)
        else:
            continue
        if docstring and not name.startswith("_"):
            yield name, docstring


def _source_of(value: Any) -> Any:
    module = ast.parse(inspect.getsource(value))
    return module if inspect.ismodule(value) else module.body[0]


def _signature(name: str, function: ast.FunctionDef) -> str:
    """Return how the function is called, without annotations and private parameters."""
    if "property" in map(ast.unparse, function.decorator_list):
        return name
    for parameter in [*function.args.args, *function.args.kwonlyargs]:
        parameter.annotation = None
    parameters = ast.unparse(function.args).split(", ")
    shown = [each for each in parameters if each not in ("self", "cls") and each[:1] != "_"]
    return f"{name}({', '.join(shown)})"


def _summary(docstring: str | None) -> str:
    """Return the first paragraph, on one line."""
    return " ".join((docstring or "").split("\n\n")[0].split())


if __name__ == "__main__":
    print(api_page(), end="")
