"""Telling from its source that a script cannot see its arguments. In any doubt, it can."""

import re
import sys
from pathlib import Path

from orchestrator.usercode.imports import imports_of, needed_files

_WAY_TO_THE_ARGUMENTS = re.compile(
    r"argv|cmdline|(?<![\w.])(exec|eval|__import__)\(|\btrial\.params\b|import .*\bparams\b"
)
_MAY_READ_ARGUMENTS = {"optparse", "fileinput", "unittest", "importlib", "runpy", "subprocess"}
_READ_NO_ARGUMENTS = (sys.stdlib_module_names - _MAY_READ_ARGUMENTS) | {
    "lightgbm",
    "matplotlib",
    "numpy",
    "pandas",
    "PIL",
    "scipy",
    "sklearn",
    "torch",
    "torchvision",
    "tqdm",
    "xgboost",
    "yaml",
}


def never_reads_arguments(script: Path, argparse_is_given_other_words: bool) -> bool:
    """Return whether a script surely ignores its arguments, as one with `parse_args([])` does."""
    files = needed_files(script)
    own_modules = {name for file in files for name in (file.stem, file.parent.name)}
    for file in files:
        source = file.read_text(errors="replace")
        if _WAY_TO_THE_ARGUMENTS.search(source):
            return False
        libraries = {parts[0] for level, parts in imports_of(file) if not level} - own_modules
        if "argparse" in libraries and not argparse_is_given_other_words:
            return False
        if "orchestrator" in libraries and "params" not in source:
            libraries.remove("orchestrator")
        if not libraries <= _READ_NO_ARGUMENTS:
            return False
    return True
