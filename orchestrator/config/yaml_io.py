"""Reading YAML 1.2 within limits, and writing YAML that 1.1 readers take the same way."""

import io
import logging
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.representer import SafeRepresenter

from orchestrator.charset import detect_encoding
from orchestrator.errors import InputError

logger = logging.getLogger(__name__)

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""This counts the values with every alias expanded."""

_PLAIN_TEXT = re.compile(r"[A-Za-z_/][\w./:-]*")
_YAML_KEYWORDS = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"}


class _Constructor(SafeConstructor):
    """Dates stay text: a column or a run may be called 2024-01-31."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, value: str) -> Any:
        plain = _PLAIN_TEXT.fullmatch(value) and value.lower() not in _YAML_KEYWORDS
        return self.represent_scalar("tag:yaml.org,2002:str", value, style=None if plain else '"')

    def number(self, value: float) -> Any:
        mantissa, e, exponent = repr(value).partition("e")
        if not e or "." in mantissa:
            return self.represent_float(value)
        return self.represent_scalar("tag:yaml.org,2002:float", f"{mantissa}.0e{exponent}")


_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(float, _Representer.number)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.Representer = _Constructor, _Representer
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 4096
    return yaml


def dump(value: Any, *, inline: bool = False) -> str:
    """Write a YAML document, or with `inline` a value on one line."""
    yaml, text = _yaml(), io.StringIO()
    yaml.representer.default_flow_style = inline
    yaml.dump(value, text)
    return text.getvalue().removesuffix("\n...\n").strip() if inline else text.getvalue()


def parse(text: str, origin: str) -> Any:
    """Parse YAML. `origin` names the file or the override in errors."""
    try:
        _check_size(text, origin)
        return _yaml().load(text)
    except DuplicateKeyError as error:
        key = str(error.problem).partition(" with value")[0].removeprefix("found duplicate key ")
        line = error.problem_mark.line + 1
        raise InputError(f"{origin}, line {line}: duplicate key {key}. Keep one.") from None
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{origin}, line {line}: not valid YAML: {error.problem}.{hint}") from None
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}") from None


def read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 1024} KiB, too large for an experiment.")
    if not (encoding := detect_encoding(content)):
        raise InputError(f"{path} is not text, and so not valid YAML.")
    if not encoding.startswith(("ascii", "utf")):
        logger.warning(f"{path} is not UTF-8 and was read as {encoding}.")
    text = content.decode(encoding, errors="replace")
    # Text pasted from a web page is indented with no-break spaces, which YAML takes for letters.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:,-])\xa0", lambda match: " " * len(match[0]), text)
    return parse(text, str(path))


def _check_size(text: str, origin: str) -> None:
    """Refuse a document that is too deep or too large, before any of it is built."""
    total = 0
    unclosed: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in _yaml().parse(text):
        if isinstance(event, events.CollectionStartEvent):
            unclosed.append((event.anchor, total))
            total += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = total - before
        elif isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise InputError(f"{origin}: the alias *{event.anchor} contains itself.")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            total += 1
        if len(unclosed) > MAX_DEPTH:
            raise InputError(f"{origin} is nested more than {MAX_DEPTH} levels deep.")
        if total > MAX_VALUES:
            raise InputError(f"{origin} holds over {MAX_VALUES:,} values, with aliases expanded.")
