"""The job's handle on the sidecar process that runs `estimators.py` and imports scikit-learn.

A fit in a process of its own can be ended at once, and shares no GIL, thread pool or random state
with a trial or a searcher.
"""

import contextlib
from concurrent.futures import BrokenExecutor
from typing import Any

from orchestrator import sidecar
from orchestrator.errors import RunError

_PURPOSE = "scikit-learn"


def warm_up() -> None:
    """Have scikit-learn imported, which takes longer than most fits."""
    with contextlib.suppress(OSError):  # The fit meets it again, and makes a note of it.
        process = sidecar.take(_PURPOSE)
        process.submit(_call, "clear")
        process.release()


class Estimators:
    """Calls into the sidecar. Make it on the job's thread; any other may then use it."""

    def __init__(self) -> None:
        self._process: sidecar.Sidecar | None = None
        self._problem = ""
        try:
            self._process = sidecar.take(_PURPOSE)
        except OSError as error:
            self._problem = f"scikit-learn's process could not be started: {error}"

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of `estimators.Models` in the sidecar, and wait for its result."""
        if not self._process:
            raise RunError(self._problem)
        try:
            return self._process.submit(_call, method, *arguments).result()
        except BrokenExecutor:
            raise RunError("scikit-learn's process ended, perhaps for lack of memory") from None

    def release(self) -> None:
        if self._process:
            self._process.submit(_call, "clear")
            self._process.release()

    def kill(self) -> None:
        """End the sidecar, so that a call that is under way raises."""
        if self._process:
            self._process.kill()


def _call(method: str, *arguments: Any) -> Any:
    estimators = sidecar.imported("orchestrator.baselines.estimators")
    try:
        return getattr(estimators.MODELS, method)(*arguments)
    except Exception as error:  # To read one of scikit-learn's own, the driver would import it.
        raise RunError(f"{type(error).__name__}: {error}") from None
