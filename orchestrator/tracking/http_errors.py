"""Telling apart the ways in which a request to an MLflow server fails.

MLflow wraps its HTTP client's errors in its own, so these look at the whole chain of causes.
"""

import re
from collections.abc import Iterator
from http import HTTPStatus

import requests
from mlflow.exceptions import MlflowException

_NO_ANSWER = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
    requests.exceptions.RetryError,
)
_TIMEOUT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.GATEWAY_TIMEOUT)


def is_outage(error: BaseException) -> bool:
    """Return whether the HTTP client has given up on getting an answer."""
    return any(isinstance(cause, _NO_ANSWER) for cause in _chain(error))


def is_timeout(error: BaseException) -> bool:
    return any(
        isinstance(cause, TimeoutError | requests.Timeout) or _status(cause) in _TIMEOUT_STATUSES
        for cause in _chain(error)
    )


def is_throttled(error: BaseException) -> bool:
    """Return whether the server has asked for fewer requests."""
    return any(_status(cause) == HTTPStatus.TOO_MANY_REQUESTS for cause in _chain(error))


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__


def _status(error: BaseException) -> int | None:
    """Return the HTTP status that an error stands for, if any."""
    if isinstance(error, MlflowException):
        return int(error.get_http_status_code())
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return int(error.response.status_code)
    if isinstance(error, requests.exceptions.RetryError):
        return _retried_status(error)
    return None


def _retried_status(error: requests.exceptions.RetryError) -> int | None:
    """Read the status from the message. Once out of retries, urllib3 gives it only as text."""
    found = re.search(r"too many (\d+) error responses", str(error))
    return int(found[1]) if found else None
