"""The source uses Ray and MLflow through their public names alone, and patches neither."""

import ast
import contextlib
import inspect
import pkgutil
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LIBRARIES = ("ray", "mlflow")
PATCHERS = {"setattr", "delattr", "patch", "patch.object", "patch.dict", "patch.multiple"}
DICT_WRITERS = {"update", "setdefault", "pop", "__setitem__"}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def is_private(name):
    return name.startswith("_") and not (name.startswith("__") and name.endswith("__"))


def in_library(dotted):
    return dotted.partition(".")[0] in LIBRARIES


def is_private_path(dotted):
    private = any(map(is_private, dotted.split("."))) or dotted.startswith("ray.core.generated")
    return in_library(dotted) and private


def text_of(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def imported(node):
    """Each dotted name that a statement imports, with the name that it binds."""
    if isinstance(node, ast.Import):
        return [(a.name, a.asname or a.name.partition(".")[0]) for a in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [(f"{node.module}.{a.name}", a.asname or a.name) for a in node.names]
    return []


def bindings(node):
    """Pairs of a variable and an expression that gives its value or its type."""
    match node:
        case ast.Assign(targets, value):
            return [(target, value) for target in targets]
        case ast.AnnAssign(target, annotation, value):
            return [(target, value), (target, ast.Call(annotation, [], []))]
        case ast.arg(name, annotation) if annotation:
            return [(ast.Name(name), ast.Call(annotation, [], []))]
        case ast.NamedExpr(target, value) | ast.withitem(value, target) if target:
            return [(target, value)]
        case ast.For(target, value) | ast.comprehension(target, value):
            return [(target, value)]
    return []


def own_attributes(method):
    names = set()
    for node in ast.walk(ast.parse(method)):
        match node:
            case ast.Attribute(ast.Name("self" | "cls"), name):
                names.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, name, *_]):
                names.add(text_of(name))
    return names


class Source:
    """One file. Names are followed by their spelling, whatever their scope."""

    def __init__(self, code):
        self.nodes = list(ast.walk(ast.parse(code)))
        names = [pair for node in self.nodes for pair in imported(node)]
        self.origins = {name: "definition" for dotted, name in names if in_library(dotted)}
        self.aliases = {name: dotted for dotted, name in names}
        pairs = [pair for node in self.nodes for pair in bindings(node)]
        known = None
        while known != len(self.origins):
            known = len(self.origins)
            for target, value in pairs:
                variable = isinstance(target, ast.Name | ast.Attribute) and not self.origin(target)
                if variable and (origin := self.origin(value)):
                    self.origins[ast.unparse(target)] = origin

    def origin(self, node):
        """`definition` for a library's module, class or function, `object` for what one made."""
        match node:
            case ast.Name(name):
                return self.origins.get(name)
            case ast.Attribute(value):
                return self.origins.get(ast.unparse(node)) or self.origin(value)
            case ast.Subscript(value) | ast.Await(value):
                return self.origin(value)
            case ast.BinOp(left, ast.BitOr(), right):
                return self.origin(left) or self.origin(right)
            case ast.Call(ast.Name("vars" | "getattr"), [value, *_]):
                return self.origin(value)
            case ast.Call(ast.Name("type"), [value]):
                return self.origin(value) and "definition"
            case ast.Call(function, [name, *_]) if self.called(function).endswith("import_module"):
                return "definition" if in_library(text_of(name)) else None
            case ast.Call(function):
                return self.origin(function) and "object"
        return None

    def called(self, function):
        first, dot, rest = ast.unparse(function).partition(".")
        return self.aliases.get(first, first) + dot + rest

    def faults(self):
        return sorted({(n.lineno, fault) for n in self.nodes for fault in self.faults_of(n)})

    def faults_of(self, node):
        if any(is_private_path(dotted) for dotted, _ in imported(node)):
            yield "private import"
        match node:
            case ast.Attribute(owner, name) if self.origin(owner) and (
                is_private(name) or is_private_path(self.called(node))
            ):
                yield "private attribute"
            case ast.Attribute(owner, _, use) | ast.Subscript(owner, _, use):
                if not isinstance(use, ast.Load) and self.origin(owner) == "definition":
                    yield "patch"
            case ast.Call():
                yield from self.faults_of_call(node)
            case ast.ClassDef(bases=bases) if any(map(self.origin, bases)):
                yield from self.faults_of_subclass(node)

    def faults_of_call(self, call):
        name = self.called(call.func)
        first, second = [*call.args, None, None][:2]
        if self.origin(call.func) and any(is_private(k.arg or "") for k in call.keywords):
            yield "private keyword"
        if name.endswith(("import_module", "__import__")) and is_private_path(text_of(first)):
            yield "private import"
        if name in ("getattr", "hasattr") and self.origin(first) and is_private(text_of(second)):
            yield "private attribute"
        patches = any(f".{name}".endswith(f".{patcher}") for patcher in PATCHERS)
        if patches and (self.origin(first) == "definition" or in_library(text_of(first))):
            yield "patch"
        match call.func:
            case ast.Attribute(
                ast.Call(ast.Name("vars"), [owner]) | ast.Attribute(owner, "__dict__"), method
            ) if method in DICT_WRITERS and self.origin(owner) == "definition":
                yield "patch"

    def faults_of_subclass(self, node):
        """Only an underscore name that a base has, or that its methods use, is the library's."""
        theirs = set().union(*(self.names_in(base) for base in node.bases if self.origin(base)))
        for member in node.body:
            names = [member.name] if isinstance(member, FUNCTIONS) else []
            names += [ast.unparse(target) for target, _ in bindings(member)]
            if theirs.intersection(names):
                yield "private override"
        for inner in ast.walk(node):
            inherited = isinstance(inner, ast.Attribute) and inner.attr in theirs
            if inherited and ast.unparse(inner.value) in ("self", "cls", "super()"):
                yield "private attribute"

    def names_in(self, base):
        found = pkgutil.resolve_name(self.called(base))
        names = set(dir(found))
        for parent in found.__mro__:
            for _, method in inspect.getmembers(parent, inspect.isroutine):
                with contextlib.suppress(OSError, TypeError):  # It has no source in Python.
                    names |= own_attributes(textwrap.dedent(inspect.getsource(method)))
        return set(filter(is_private, names))


@pytest.mark.parametrize("folder", ["orchestrator", "models", "benchmarks"])
def test_no_private_name_is_used_and_nothing_is_patched(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    faults = [
        f"{file.relative_to(ROOT)}:{line}: {fault}"
        for file in files
        for line, fault in Source(file.read_text()).faults()
    ]
    assert not faults, "\n".join(faults)


MODEL = "from mlflow.pyfunc import PythonModel\nclass Ours(PythonModel):\n"
BAD = {
    "private import": [
        "import ray._private.worker",
        "from ray.train.v2._internal import execution",
        "from mlflow.models.utils import _enforce_schema as enforce",
        "from ray.core.generated import gcs_pb2",
        "from ray.core import generated",
        "from importlib import import_module\nimport_module('ray._raylet')",
    ],
    "private attribute": [
        "import ray\nray._private.worker.global_worker",
        "import ray as r\nr.get_runtime_context()._worker",
        "import ray\nray.core.generated",
        "import ray\ngetattr(ray, '_config')",
        "from ray import tune\ntuner = tune.Tuner()\nsame = tuner\nsame._local_tuner",
        "from mlflow import MlflowClient\nself.client = MlflowClient()\nself.client._registry_uri",
        "from ray import tune\ndef look(tuner: tune.Tuner | None):\n    tuner._local_tuner",
        "import ray\nwith ray.init() as context:\n    context._context_to_restore",
        MODEL + "    def hints(self):\n        return self._get_type_hints()",
    ],
    "private keyword": [
        "import ray\nray.init(_temp_dir='here')",
        "import ray\nray.remote(print).options(_metadata={})",
    ],
    "private override": [
        MODEL + "    def _get_type_hints(self): ...",
        MODEL + "    _skip_type_hint_validation = True",
    ],
    "patch": [
        "import ray\nray.init = print",
        "import ray\ndel ray.init",
        "from mlflow.types import Schema\nSchema.pandas_types = list",
        "from mlflow.types import Schema\nalias = Schema\nsetattr(alias, 'pandas_types', list)",
        "from ray import tune\nvars(tune)['run'] = print",
        "from ray import tune\nvars(tune).update(run=print)",
        "from ray import tune\ntune.__dict__['run'] = print",
        "from ray import tune\ntype(tune.Tuner()).fit = print",
        "from unittest import mock\nmock.patch('ray.init')",
        "import ray\nfrom unittest.mock import patch as swap\nswap.object(ray, 'init')",
    ],
}


@pytest.mark.parametrize(("fault", "code"), [(f, code) for f in BAD for code in BAD[f]])
def test_each_kind_of_fault_is_found(fault, code):
    assert [found for _, found in Source(code).faults()] == [fault]


@pytest.mark.parametrize(
    "code",
    [
        "import ray\nray.__version__",
        "import torch\ntorch._foreach_norm",
        "import ray\ncontext = ray.data.DataContext.get_current()\ncontext.verbose = False",
        "from mlflow import MlflowClient\nself._client = MlflowClient()\nself._client.get_run",
        MODEL + "    def _own_helper(self):\n        return self._own_state",
    ],
)
def test_public_use_passes(code):
    assert Source(code).faults() == []
