"""Keeping passwords and tokens out of everything that is stored or shown."""

import re
from collections.abc import Iterator, Mapping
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
_SECRET_KEY = re.compile(
    rf"{_PASSWORD}|(^|[._-])(secret|authorization|(api|access|secret|private|openai)[_-]?key"
    r"|(hf|hub|auth|api|access|bearer|session|refresh|security|sas|github|wandb)[_-]?token)$",
    re.IGNORECASE,
)
_SECRET_OPTION = re.compile(r"(^|[_-])(token|key|sig|signature|credential|odbc_connect)$", re.I)
_SECRET_VARIABLE = re.compile(r"PASS(W|PH|_|$)|SECRET|CREDENTIAL|(PWD?|TOKEN|KEY)(_|$)", re.I)
_SHORTEST_KNOWN = 6
"""A shorter secret is not looked for in free text, where it would match ordinary words."""

_known: set[str] = set()


def redact(text: str) -> str:
    """With the secrets of its URIs and connection strings masked."""
    return _replaced(text, _spans_in_prose(text))


def without_secrets(text: str) -> str:
    """For a log or an error, which may repeat a secret of the settings in any form."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return redact(text)


def masked(settings: Any, key: str = "") -> Any:
    """Settings as they may be stored. A text is also a secret if its key says so."""
    if isinstance(settings, Mapping):
        return {k: masked(v, key if k == "choice" else str(k)) for k, v in settings.items()}
    if isinstance(settings, list | tuple):
        return [masked(item, key) for item in settings]
    if type(settings) is int and re.search(_PASSWORD, key, re.IGNORECASE):
        return MASK
    return _replaced(settings, _spans(key, settings)) if isinstance(settings, str) else settings


def is_masked(key: str, text: str) -> bool:
    return any(text[start:end] == MASK for start, end in _spans(key, text))


def names_a_secret(key: str = "", variable: str = "") -> bool:
    return bool(_SECRET_KEY.search(key) or _SECRET_VARIABLE.search(variable))


def learn(text: str, key: str = "", variable: str = "") -> str:
    """Note the secrets in a setting or a variable, for `without_secrets`."""
    found = [text[start:end] for start, end in _spans(key, text)]
    found += [text] * names_a_secret(variable=variable)
    _known.update(s for s in (*found, *map(unquote, found)) if len(s) >= _SHORTEST_KNOWN)
    return text


def _spans(key: str, text: str) -> list[tuple[int, int]]:
    # A tokenizer's `token` is short or has brackets, unlike a hub's.
    token = re.search(r"(^|[._-])token$", key) and re.fullmatch(r"[\w.~+/=-]{12,}|\*{3}", text)
    if token or names_a_secret(key):
        return [(0, len(text))] if text and not VARIABLE.search(text) else []
    # As a whole setting, a URI may have spaces and quotes in its password.
    return list(_spans_in_uri(text)) if re.match(_SCHEME, text) else _spans_in_prose(text)


def _spans_in_prose(text: str) -> list[tuple[int, int]]:
    spans = [match.span(1) for match in _CONNECTION_STRING.finditer(text)] if "=" in text else []
    for match in _URI.finditer(text) if "://" in text else ():
        uri = match[0].rstrip("'),.") or match[0]
        spans += [(match.start() + a, match.start() + b) for a, b in _spans_in_uri(uri)]
    return spans


def _spans_in_uri(uri: str) -> Iterator[tuple[int, int]]:
    start = uri.index("://") + 3
    user, colon, password = (credentials := _credentials(uri, start)).partition(":")
    if "http" in uri[:start].lower() and user and password in ("", "x-oauth-basic"):
        yield start, start + len(user)  # On the web, a user without a password is a token.
    elif password:
        yield start + len(user + colon), start + len(credentials)
    for option in _OPTION.finditer(uri, start + len(credentials)):
        if _SECRET_KEY.search(option[1]) or _SECRET_OPTION.search(option[1]):
            yield option.span(2)


def _credentials(uri: str, start: int) -> str:
    """What precedes the host. SQLAlchemy, unlike the standard, lets a password hold / ? and #."""
    loose = re.split(r"\?[\w.-]+=", uri[start:])[0].rpartition("@")[0]
    try:
        parts = urlsplit(uri)
        strict = parts.netloc.rpartition("@")[0]
        if parts.port and not strict and parts.scheme in ("http", "https", "hdfs"):
            return ""
    except ValueError:  # What follows the colon is no port.
        strict, loose = "", loose or uri[start:].rpartition("@")[0]
    return max(strict, loose, key=len) if re.match(r"[^/\[:]*:", loose) else strict


def _replaced(text: str, spans: list[tuple[int, int]]) -> str:
    limit = len(text)
    for start, end in sorted(spans, reverse=True):
        if not VARIABLE.fullmatch(text[start:end].strip("'")):
            text, limit = text[:start] + MASK + text[min(end, limit) :], start
    return text
