"""Keeping passwords and tokens out of everything that is stored or shown."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

MASK = "***"
VARIABLE = re.compile(r"\$\{env:(\w+)\}")
"""Stands for a variable of the environment, and is no secret itself."""

_SCHEME = r"\b[A-Za-z][\w+.-]*://"
_URI = re.compile(rf"""{_SCHEME}(?:(?!{_SCHEME})[^\s"<>])+""")
_OPTION = re.compile(r"[?&;]([\w.-]+)=([^&;]+)")
_CONNECTION_STRING = re.compile(
    r"""(?i)(?:(?<![\w.?&-])password|;pwd|\b(?:account|sharedaccess)key)=('[^']+'|[^\s;'"]+)"""
)
_PASSWORD = r"(pass(word|wd|phrase)|(^|[._-])(pwd|(db|user|smtp|ftp)_?pass))$"
_SERVICES = (
    "api|access|secret|private|auth|licen[cs]e|encryption|signing|subscription|wandb|comet|neptune"
    "|clearml|mlflow|databricks|hf|huggingface|hub|kaggle|roboflow|openai|anthropic|cohere|gemini"
    "|groq|mistral|aws|azure|gcp|github|gitlab|slack|telegram|discord"
)
_SECRET_KEY = re.compile(
    rf"{_PASSWORD}|(^|[._-])(secret|authorization|credentials?|webhook([_-]?url)?"
    rf"|({_SERVICES})[._-]?(keys?|token)|(bearer|session|refresh|security|sas)[_-]?token)$",
    re.IGNORECASE,
)
"""Any text under such a key is a secret. Under another `…_key` or `…_token`, its looks decide."""
_ORDINARY_KEY = re.compile(
    r"(^|[._-])(sort|label|target|input|output|image|text|feature|metric|monitor|group|index|id"
    r"|primary|foreign|join|partition|cache|state_dict|object|s3|public|rng|prng|model|arch|config"
    r"|dataset|split|layer|loss|checkpoint|weights|column|time)[_-]?key$",
    re.IGNORECASE,
)
_ORDINARY_TOKEN = re.compile(
    r"(^|[._-])(pad|padding|eos|bos|unk|sep|cls|mask|start|end|stop|special|placeholder|instance"
    r"|class|initializer|image|pool)[_-]?token$",
    re.IGNORECASE,
)
_SECRET_WORD = re.compile(
    r"(^|[._-])(api[_-]?key|pass(word|wd|code)|secrets?|auth|pat|cookie|login"
    rf"|(key|token)[_-]({_SERVICES}|\d+)|({_SERVICES})[_-]api)([_-][^.]*)?$",
    re.IGNORECASE,
)
"""As in `api_key_2` and `token_hf`. It may as well be `secret_file`, so the text's looks decide."""
_WORD = re.compile(
    r"\d{0,8}|\d{0,3}(?:[A-Z]?[a-z]{1,15}(?![a-z])|[A-Z]{1,10}(?![A-Z])){1,4}\d{0,4}"
)
_BEARER = re.compile(r"\bBearer ([\w.~+/=-]{16,}|\*{3})")
_ARGUMENT = re.compile(r"""(?<!\S)(?:(--?[\w.-]+) +|\+*([\w.-]+)=)(?=('[^']*'|"[^"]*"|\S+))""")
"""In a command: `--name value`, `--name=value` or `NAME=value`."""
_OPTION_WORD = re.compile(r"--?[A-Za-z][\w.-]*")
_NO_VALUE = re.compile(r"--.*|\$\{?\w+\}?|\{[\w.-]+\}")
"""After an option: the next option, a shell's variable, or the placeholder of a parameter."""
_SECRET_OPTION = re.compile(r"(^|[_-])(token|key|sig|signature|credential|odbc_connect)$", re.I)
_SECRET_VARIABLE = re.compile(r"PASS(W|PH|_|$)|SECRET|CREDENTIAL|(PWD?|TOKEN|KEY)(_|$)", re.I)
_SHORTEST_KNOWN = 6
"""A shorter secret is not looked for in free text, where it would match ordinary words."""
_SHORTEST_GENERATED = 12

_known: set[str] = set()


def redact(text: str) -> str:
    """Mask the secrets in the URIs and connection strings of a text."""
    return _mask_spans(text, _spans_in_prose(text))


def without_secrets(text: str) -> str:
    """Mask the settings' known secrets too, for a log or an error that may repeat them."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return redact(text)


def has_known_secret(text: str) -> bool:
    """Whether a text repeats a secret of the settings."""
    return any(secret in text for secret in _known if secret.strip("*"))


def masked(settings: Any, key: str = "") -> Any:
    """Mask settings for storage. A whole text is a secret if its key or its option says so."""
    if isinstance(settings, Mapping):
        return {
            name: masked(value, key if name == "choice" else f"{key}.{name}")
            for name, value in settings.items()
        }
    if isinstance(settings, list | tuple):
        options = _options_before(settings)
        return [masked(item, option or key) for option, item in zip(options, settings, strict=True)]
    if type(settings) is int and re.search(_PASSWORD, key, re.IGNORECASE):
        return MASK
    return (
        _mask_spans(settings, _secret_spans(key, settings))
        if isinstance(settings, str)
        else settings
    )


def with_options_joined(settings: Any) -> Any:
    """Join each secret word of a command to its option, so that it is known as one alone."""
    if isinstance(settings, Mapping):
        return {name: with_options_joined(value) for name, value in settings.items()}
    if not isinstance(settings, list):
        return settings
    return [
        f"{option}='{item}'" if option else with_options_joined(item)
        for option, item in zip(_options_before(settings), settings, strict=True)
    ]


def is_masked(key: str, text: str) -> bool:
    return any(text[start:end] == MASK for start, end in _secret_spans(key, text))


def names_a_secret(key: str = "", variable: str = "") -> bool:
    return bool(_SECRET_KEY.search(key) or _SECRET_VARIABLE.search(variable))


def learn(text: str, key: str = "", variable: str = "") -> str:
    """Note the secrets in a setting or a variable, for `without_secrets`."""
    secrets = [text[start:end] for start, end in _secret_spans(key, text)]
    if names_a_secret(variable=variable):
        secrets.append(text)
    for secret in secrets:
        spellings = (secret, unquote(secret), repr(secret)[1:-1], json.dumps(secret)[1:-1])
        _known.update(spelling for spelling in spellings if len(spelling) >= _SHORTEST_KNOWN)
    return text


def _options_before(words: Sequence[Any]) -> list[str | None]:
    """Return, for each word of a command, the option whose secret value it is, or None."""
    options: list[str | None] = [None] * len(words)
    for place, (before, word) in enumerate(itertools.pairwise(words), 1):
        if not (isinstance(before, str) and _OPTION_WORD.fullmatch(before)):
            continue
        if isinstance(word, str) and not _NO_VALUE.fullmatch(word) and _is_secret(before, word):
            options[place] = before
    return options


def _is_secret(key: str, text: str) -> bool:
    """Whether the whole text is a secret, judging by its key and its looks."""
    if text.lower() in ("", "true", "false", "none", "null") or VARIABLE.search(text):
        return False
    key = re.sub(r"(?<=[a-z])(?=Key$|Token$|Secret$)", "_", key)
    if names_a_secret(key):
        return True
    if re.search(r"(^|[._-])token$", key, re.IGNORECASE):
        # A tokenizer's is short or has brackets, unlike a hub's.
        is_long = bool(re.fullmatch(r"[\w.~+/=:-]{12,}", text))
        return text == MASK or (is_long and not _ORDINARY_TOKEN.search(key))
    if re.search(r"(^|[._-])key$", key, re.IGNORECASE) and not _ORDINARY_KEY.search(key):
        return text == MASK or _looks_generated(text)
    if _SECRET_WORD.search(key):
        return text == MASK or ("." not in text and "/" not in text and _has_random_piece(text))
    return False


def _looks_generated(text: str) -> bool:
    return _has_random_piece(text) or (_could_be_a_key(text) and "secret" in text.lower())


def _has_random_piece(text: str) -> bool:
    """Whether a text has a part that is no word or number, unlike the name of a column or file."""
    return _could_be_a_key(text) and not all(map(_WORD.fullmatch, re.split(r"[_.~/:-]", text)))


def _could_be_a_key(text: str) -> bool:
    return len(text) >= _SHORTEST_GENERATED and bool(re.fullmatch(r"[\w.~+/=:-]+", text, re.ASCII))


def _secret_spans(key: str, text: str) -> list[tuple[int, int]]:
    if _is_secret(key, text):
        return [(0, len(text))]
    # As a whole setting, a URI may have spaces and quotes in its password.
    if re.match(_SCHEME, text):
        return list(_spans_in_uri(text))
    spans = [match.span(1) for match in _BEARER.finditer(text)]
    return [*spans, *_spans_in_prose(text), *_spans_in_command(text)]


def _spans_in_command(text: str) -> Iterator[tuple[int, int]]:
    for match in _ARGUMENT.finditer(text):
        start, end = match.span(3)
        if end - start > 1 and text[start] in "'\"" and text[end - 1] == text[start]:
            start, end = start + 1, end - 1
        value = text[start:end]
        if not _NO_VALUE.fullmatch(value) and _is_secret(match[1] or match[2], value):
            yield start, end


def _spans_in_prose(text: str) -> list[tuple[int, int]]:
    spans = []
    if "=" in text:  # These tests spare most texts the slower patterns.
        for match in _CONNECTION_STRING.finditer(text):
            if not _NO_VALUE.fullmatch(match[1]):
                spans.append(match.span(1))
    if "://" in text:
        for match in _URI.finditer(text):
            uri = match[0].rstrip("'),.") or match[0]
            for start, end in _spans_in_uri(uri):
                spans.append((match.start() + start, match.start() + end))
    return spans


def _spans_in_uri(uri: str) -> Iterator[tuple[int, int]]:
    start = uri.index("://") + 3
    credentials = _credentials(uri, start)
    user, colon, password = credentials.partition(":")
    if "http" in uri[:start].lower() and user and password in ("", "x-oauth-basic"):
        yield start, start + len(user)  # On the web, a user without a password is a token.
    elif password:
        yield start + len(user + colon), start + len(credentials)
    for option in _OPTION.finditer(uri, start + len(credentials)):
        if _SECRET_KEY.search(option[1]) or _SECRET_OPTION.search(option[1]):
            yield option.span(2)


def _credentials(uri: str, start: int) -> str:
    """Return what precedes the host. SQLAlchemy lets a password hold / ? and #, unlike RFC 3986."""
    loose = re.split(r"\?[\w.-]+=", uri[start:])[0].rpartition("@")[0]
    try:
        parts = urlsplit(uri)
        strict = parts.netloc.rpartition("@")[0]
        if parts.port and not strict and parts.scheme in ("http", "https", "hdfs"):
            return ""
    except ValueError:  # What follows the colon is no port.
        strict, loose = "", loose or uri[start:].rpartition("@")[0]
    return max(strict, loose, key=len) if re.match(r"[^/\[:]*:", loose) else strict


def _mask_spans(text: str, spans: list[tuple[int, int]]) -> str:
    """Replace the spans with masks, one for those that overlap."""
    pieces, done = [], 0
    for start, end in sorted(spans):
        if VARIABLE.fullmatch(text[start:end].strip("'")):
            continue
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])
