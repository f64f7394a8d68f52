"""The source of a script and of the project's modules that it uses."""

import ast
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from orchestrator.usercode.imports import needed_files

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Source:
    """The syntax trees of a script and its imports. `project` is the folder it is run in."""

    def __init__(self, script: Path, project: Path) -> None:
        self.script, self.project = script, project
        self.trees: dict[Path, ast.Module] = {}
        self.nodes: list[ast.AST] = []
        self._parents: dict[ast.AST, ast.AST] = {}
        self._read([script, *needed_files(script)])

    @property
    def main(self) -> ast.Module:
        return self.trees[self.script]

    @property
    def folders(self) -> list[Path]:
        """The folders from which the script's relative paths may start."""
        return list(dict.fromkeys([self.project, self.script.parent]))

    def add_modules(self, names: Iterable[str]) -> None:
        """Also read the project's modules for class names such as `models.net.Net`."""
        for name in names:
            module = name.rpartition(".")[0].replace(".", "/")
            for folder in self.folders:
                for file in (folder / f"{module}.py", folder / module / "__init__.py"):
                    if file.is_file():
                        self._read([file, *needed_files(file)])

    def calls(self, *names: str) -> Iterator[ast.Call]:
        """Yield the calls to functions whose last name is one of these, or all calls."""
        for node in self.nodes:
            if isinstance(node, ast.Call) and (not names or called_name(node) in names):
                yield node

    def imports(self, module: str) -> bool:
        """Whether that name is part of any import."""
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [alias.name for alias in node.names] + [getattr(node, "module", "") or ""]
                if any(module in name.split(".") for name in names):
                    return True
        return False

    def words(self) -> set[str]:
        """Return the strings, attributes and parameters in the code, which include its keys."""
        attributes = {node.attr for node in self.nodes if isinstance(node, ast.Attribute)}
        parameters = {node.arg for node in self.nodes if isinstance(node, ast.arg)}
        return attributes | parameters | {text for node in self.nodes if (text := text_of(node))}

    def enclosing(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes around a node, from the inside out."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def function_of(self, node: ast.AST) -> Function | None:
        return next((outer for outer in self.enclosing(node) if isinstance(outer, Function)), None)

    def nodes_beside(self, node: ast.AST) -> list[ast.AST]:
        """Return the nodes of the same function, or else of the same file, top to bottom."""
        return _in_order(self.function_of(node) or list(self.enclosing(node))[-1])

    def _read(self, files: Iterable[Path]) -> None:
        for file in files:
            if file in self.trees:
                continue
            with contextlib.suppress(SyntaxError, ValueError):  # Running it says what is wrong.
                self.trees[file] = ast.parse(file.read_bytes())
                nodes = _in_order(self.trees[file])
                self.nodes += nodes
                for node in nodes:
                    self._parents |= dict.fromkeys(ast.iter_child_nodes(node), node)


def _in_order(scope: ast.AST) -> list[ast.AST]:
    return sorted(ast.walk(scope), key=lambda node: getattr(node, "lineno", 0))


def called_name(call: ast.Call) -> str:
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    return call.func.id if isinstance(call.func, ast.Name) else ""


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((given.value for given in call.keywords if given.arg == name), None)


def literal(node: ast.expr | None) -> Any:
    """Return the value of a literal, or None for any other expression."""
    try:
        return node and ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def text_of(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
