"""Ray's Jobs API, with its errors as single lines."""

import contextlib
import logging
import os
import re
import textwrap
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from orchestrator.errors import InputError, RunError
from orchestrator.jobs.submission import interpreter

# The same words for every job. What the user typed travels in the archive, past no shell.
_ENTRY = f'exec "${{{interpreter.VARIABLE}:-python}}" -m orchestrator submitted'
_JOB_SETTINGS = {"RAY_JOB_STOP_WAIT_TIME_S": "300"}  # time for the checkpoints; Ray gives 3 s
_OLDEST_RAY, _TOO_NEW_RAY = (2, 59), (3, 0)
_POLL_SECONDS = 1
_HANDSHAKE_SECONDS = 30
_FAILED, _BAD_INPUT, _INTERRUPTED, _TERMINATED = 1, 2, 130, 143


@dataclass(frozen=True)
class JobStatus:
    state: str
    """The state is pending, running, succeeded, failed or stopped."""
    exit_code: int | None
    """What the command would have ended with here; None while it runs."""
    message: str


class Jobs:
    def __init__(self, address: str) -> None:
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        if not self.address.startswith(("http://", "https://")):
            raise InputError(f"--address is the dashboard's, like http://host:8265, not {address}.")
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(name, None)  # Ray would prefer them to the address that it is given
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
        with self._explained():
            self._client = JobSubmissionClient(self.address, headers=self._handshake())

    def start(self, archive: Path, pip: Sequence[str], environment: Mapping[str, str]) -> str:
        runtime: dict[str, Any] = {
            "working_dir": str(archive),
            "env_vars": _JOB_SETTINGS | dict(environment),
        }
        if pip:
            runtime["pip"] = list(pip)
        name = f"orchestrator-{uuid.uuid4().hex[:10]}"
        with self._explained():
            return self._client.submit_job(
                entrypoint=_ENTRY, submission_id=name, runtime_env=runtime
            )

    def status(self, job: str) -> JobStatus:
        with self._explained(job):
            info = self._client.get_job_info(job)
        state = info.status.value.lower()
        failure = info.driver_exit_code
        if failure not in (_BAD_INPUT, _INTERRUPTED, _TERMINATED):
            failure = _FAILED
        code = {"succeeded": 0, "stopped": _TERMINATED, "failed": failure}.get(state)
        # Where the command itself ran, the log has the cause, and Ray's message repeats the log.
        message = info.message if state == "failed" and info.driver_exit_code is None else None
        return JobStatus(state, code, _pip_failure(message or ""))

    def stop(self, job: str) -> None:
        with self._explained(job):
            self._client.stop_job(job)

    def lines(self, job: str, *, follow: bool) -> Iterator[str]:
        """Yield the lines of the job's log, and with `follow` go on until the job ends."""
        shown = 0
        while True:
            is_last = not follow or self.status(job).exit_code is not None
            with self._explained(job):
                *whole, rest = self._client.get_job_logs(job).split("\n")
            yield from whole[shown:]
            shown = max(shown, len(whole))
            if is_last:
                if rest:
                    yield rest
                return
            time.sleep(_POLL_SECONDS)

    def _handshake(self) -> dict[str, str]:
        """Check Ray's version. Return the header of a needed token, which Ray 2.59 omits."""
        url = f"{self.address}/api/version"
        headers: dict[str, str] = {}
        answer = requests.get(url, timeout=_HANDSHAKE_SECONDS)
        if answer.status_code == HTTPStatus.UNAUTHORIZED:
            headers = {"Authorization": f"Bearer {_token()}"}
            answer = requests.get(url, headers=headers, timeout=_HANDSHAKE_SECONDS)
        if not answer.ok:  # Ray's client may get in by other means, such as Kubernetes' tokens.
            return {}
        theirs = answer.json()["ray_version"]
        if not _OLDEST_RAY <= tuple(map(int, theirs.split(".")[:2])) < _TOO_NEW_RAY:
            raise InputError(
                f"The cluster at {self.address} runs Ray {theirs}, and this package needs "
                f"ray>={_OLDEST_RAY[0]}.{_OLDEST_RAY[1]},<{_TOO_NEW_RAY[0]}."
            )
        return headers

    @contextlib.contextmanager
    def _explained(self, job: str | None = None) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise InputError(
                f"The cluster at {self.address} refuses this token, or got none. Put the "
                "cluster's in RAY_AUTH_TOKEN or ~/.ray/auth_token; `ray get-auth-token` prints "
                "it on the head."
            ) from None
        except OSError:
            raise InputError(
                f"No Ray dashboard answers at {self.address}. It is usually on port 8265 of the "
                "head, and `ray dashboard cluster.yaml` forwards that to this machine."
            ) from None
        except RuntimeError as error:
            if job and _is_not_found(error):
                raise InputError(f"The cluster at {self.address} has no job {job}.") from None
            raise RunError(f"{self.address}: {' '.join(str(error).split())}") from None


def _is_not_found(error: RuntimeError) -> bool:
    """Recognise the HTTP status 404. Ray's client gives a status only as text, before the body."""
    return "status code 404:" in str(error)


def _pip_failure(message: str) -> str:
    """Return pip's own output from the traceback in which Ray wraps it."""
    found = re.search(r"'pip', 'install'.*?Last \d+ lines of stdout:\n(.*)", message, re.S)
    if not found:
        return message
    return f"--pip: pip failed on the cluster.\n{textwrap.dedent(found[1]).strip()}"


def _token() -> str:
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    if not token and file.exists():
        token = file.read_text()
    return token.strip()
