"""`config_file`: a trial's copy of the script's own config, with its `params` merged in."""

import contextlib
import difflib
import io
import json
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from orchestrator.config import tree, yaml_io
from orchestrator.errors import InputError, suggest
from orchestrator.redact import masked, without_secrets

Steps = list[Any]
"""The keys and list indexes that lead to a value."""

_COMMENT = re.compile(r"(?<!\S)#.*")
_SETTING = re.compile(r"""((?<![\w.-])([\w.-]+)["']? *[:=] *["']?)([^\s"']+)""")


class _Float(float):
    """A float that keeps its text, on which YAML 1.1 decides whether it is a number."""

    text: str

    def __new__(cls, text: str, value: float) -> "_Float":
        number = super().__new__(cls, value)
        number.text = text
        return number


class _Constructor(RoundTripConstructor):
    def number(self, node: Any) -> _Float:
        return _Float(node.value, self.construct_yaml_float(node))


class _Representer(RoundTripRepresenter):
    def number(self, value: _Float) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:float", value.text)

    def null(self, value: None) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:null", "null")


_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.number)
_Representer.add_representer(_Float, _Representer.number)
_Representer.add_representer(type(None), _Representer.null)


def read_config(file: Path) -> dict[str, Any]:
    """Return a config file's content as plain values."""
    content: dict[str, Any] = _plain(_parse(_text_of(file), file))
    return content


def merged_text(file: Path, params: Mapping[str, Any]) -> str:
    """Return the file's text with `params` merged in. Its comments and its order stay."""
    document = _parse(_text_of(file), file)
    content = _plain(document)
    for name, value in _leaves(content, params):
        steps = _steps_to(content, name) or _new_steps(content, name, file)
        if value is None and _is_toml(file):
            raise InputError(f"params.{name}: TOML has no null, so {file.name} cannot hold it.")
        try:
            _assign(document, steps, _as_yaml(value) if _is_yaml(file) else value)
        except tomlkit.exceptions.TOMLKitError as error:
            raise InputError(f"params.{name}: {file.name} cannot hold it: {error}.") from None
    return _dump(document, file)


def without_its_secrets(text: str, file: Path) -> str:
    """Mask the secrets in the text of a config that has the format of `file`."""
    document = _parse(text, file)
    content = _plain(document)
    secrets = list(_differences(content, masked(content)))
    for steps, mask in secrets:
        _assign(document, steps, _as_yaml(mask) if _is_yaml(file) else mask)
    if secrets:
        text = _dump(document, file)
    return without_secrets(_COMMENT.sub(_masked_comment, text))


def _masked_comment(comment: re.Match[str]) -> str:
    """Mask the secrets in a comment, where a key that is not in use is often kept."""
    return _SETTING.sub(lambda found: found[1] + masked(found[3], found[2]), comment[0])


def names_its_neighbours(file: Path) -> bool:
    """Return whether a value is a path from the file's folder, as that of a base config is."""
    for text in _texts(read_config(file)):
        with contextlib.suppress(OSError, ValueError):
            if text.strip("./") and not Path(text).is_absolute() and (file.parent / text).exists():
                return True
    return False


def lacking_keys(content: Mapping[str, Any], params: Mapping[str, Any]) -> list[str]:
    return [name for name, _ in _leaves(content, params) if not _steps_to(content, name)]


def refuse_lacking_key(
    file: Path, content: Mapping[str, Any], name: str, swept: Collection[str]
) -> None:
    """Refuse a key that the config lacks, if it is swept or looks like a typo."""
    known = list(tree.flatten(content))
    is_swept = any(name == key or name.startswith(f"{key}.") for key in swept)
    section, _, last = name.rpartition(".")
    siblings = [key.rpartition(".")[2] for key in known if key.rpartition(".")[0] == section]
    alike = difflib.get_close_matches(last, siblings, cutoff=0.8)
    is_typo = any(re.sub(r"\d", "", key) != re.sub(r"\d", "", last) for key in alike)
    if is_swept or is_typo:
        raise InputError(f"params.{name}: {file.name} has no {name}. {suggest_key(name, known)}")


def suggest_key(name: str, known: Collection[str]) -> str:
    """Suggest a key, also across sections: `lr` is too unlike `optimizer.lr` for `suggest`."""
    last = name.rpartition(".")[2]
    elsewhere = [key for key in known if key.rpartition(".")[2] == last]
    if elsewhere:
        return f"Did you mean {difflib.get_close_matches(name, elsewhere, 1, 0)[0]!r}?"
    return suggest(name, known)


def _is_toml(file: Path) -> bool:
    return file.suffix.lower() == ".toml"


def _is_yaml(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")


def _text_of(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        nearby = [path.name for path in file.parent.glob(f"*{file.suffix}")]
        hint = suggest(file.name, nearby) if nearby else ""
        raise InputError(f"config_file: there is no file {file}. {hint}".strip()) from None
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"config_file: cannot read {file}: {error}.") from None


def _round_trip() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.Constructor, yaml.Representer = _Constructor, _Representer
    yaml.width = 4096
    return yaml


def _parse(text: str, file: Path) -> Any:
    try:
        if _is_toml(file):
            tomllib.loads(text)
            return tomlkit.parse(text)
        document = _round_trip().load(text) if _is_yaml(file) else json.loads(text)
    except (ValueError, YAMLError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"config_file: {file} is not valid: {reason[:300]}") from None
    if document is None:
        return CommentedMap()
    if not isinstance(document, dict):
        raise InputError(f"config_file: {file} should hold keys with values.")
    return document


def _dump(document: Any, file: Path) -> str:
    if _is_toml(file):
        return tomlkit.dumps(document)
    if not _is_yaml(file):
        return json.dumps(document, indent=2) + "\n"
    yaml, text = _round_trip(), io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()


def _plain(value: Any) -> Any:
    if hasattr(value, "unwrap"):
        return value.unwrap()
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    for kind in (bool, str, float, int):
        if isinstance(value, kind):
            return kind(value)
    return value


def _as_yaml(value: Any) -> Any:
    """Convert a value so that YAML 1.1, where `1e-05` is text and `no` false, reads it alike."""
    if isinstance(value, dict):
        return {_as_yaml(key): _as_yaml(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_yaml(item) for item in value]
    if isinstance(value, str) and yaml_io.dump(value, inline=True) != value:
        return DoubleQuotedScalarString(value)
    return _Float(yaml_io.dump(value, inline=True), value) if isinstance(value, float) else value


def _leaves(
    content: Mapping[str, Any], params: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield the names and values to set. A mapping merges into a section, and replaces others."""
    for key, value in params.items():
        name = f"{prefix}{key}"
        steps = _steps_to(content, name)
        old = _value_at(content, steps) if steps else {}
        is_section = isinstance(old, dict | list) and (bool(old) or not steps)
        if isinstance(value, dict) and value and is_section:
            yield from _leaves(content, value, f"{name}.")
        else:
            yield name, value


def _keys_of(section: dict[Any, Any] | list[Any]) -> Iterable[Any]:
    return section if isinstance(section, dict) else range(len(section))


def _steps_to(content: Any, name: str) -> Steps | None:
    """Return the steps to a dotted name, or None. A key of the config may itself have dots."""
    if not isinstance(content, dict | list):
        return None
    for key in _keys_of(content):
        if name == str(key):
            return [key]
    for key in _keys_of(content):
        if name.startswith(f"{key}."):
            inner = _steps_to(content[key], name.removeprefix(f"{key}."))
            if inner:
                return [key, *inner]
    return None


def _new_steps(content: Mapping[str, Any], name: str, file: Path) -> Steps:
    parts = name.split(".")
    for count in range(len(parts) - 1, 0, -1):
        section = ".".join(parts[:count])
        if steps := _steps_to(content, section):
            if not isinstance(_value_at(content, steps), dict | None):
                raise InputError(f"params.{name}: {section} is no section of {file.name}.")
            return [*steps, *parts[count:]]
    return parts


def _value_at(content: Any, steps: Steps) -> Any:
    for step in steps:
        content = content[step]
    return content


def _assign(document: Any, steps: Steps, value: Any) -> None:
    *sections, last = steps
    is_shared = False
    for step in sections:
        if isinstance(document, dict) and document.get(step) is None:
            document[step] = {}
        elif isinstance(document[step], CommentedMap | CommentedSeq):
            is_inherited = isinstance(document, CommentedMap) and bool(document.merge)
            is_shared = is_shared or is_inherited or bool(document[step].anchor.value)
            if is_shared:
                document[step] = _unshared(document[step])
        document = document[step]
    document[last] = value


def _unshared(section: Any) -> Any:
    """Copy a section that has a YAML anchor, so that its aliases keep their values."""
    if isinstance(section, list):
        return CommentedSeq(section)
    copy = CommentedMap(section.items())
    copy.yaml_set_ctag(section.tag)
    return copy


def _differences(one: Any, other: Any) -> Iterator[tuple[Steps, Any]]:
    if isinstance(one, dict | list):
        for key in _keys_of(one):
            for steps, value in _differences(one[key], other[key]):
                yield [key, *steps], value
    elif isinstance(other, str) and one != other:
        yield [], other


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for key in _keys_of(value):
            yield from _texts(value[key])
    elif isinstance(value, str):
        yield value
