"""Code that trains by itself talks to its job through this module. Outside a job, `report` does
nothing, `params` is empty and `folder` is the working directory.
"""

import json
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError

__all__ = ["folder", "params", "report", "seed"]

params: dict[str, Any]
"""The experiment's `params`, with the values that this trial is to try."""
folder: Path
"""A local folder that is kept with the run, and is there again after a retry or a resume."""
seed: int
"""The experiment's seed, or a fresh one for each repeat of `sweep.seeds` or `sweep.confirm`."""

_ADDRESS = "ORCHESTRATOR_TRIAL"
"""The variable with the socket at which the trial's worker listens."""
_WORKERS = "ORCHESTRATOR_WORKERS"
_known: dict[str, dict[str, Any]] = {}
"""`params`, `folder` and `seed`, for the trial at an address."""


class _Stop(SystemExit):
    """Passes `except Exception`, and ends a script without a traceback."""


def report(metrics: Mapping[str, Any] | float, step: int | None = None) -> None:
    """Report metrics. With the sweep's metric it is a validation, and may end the trial.

    A trial is ended by raising `SystemExit`. When a `resumable` trial is to pause, the loop
    around this call raises before its next round.
    """
    _report(metrics, step, automatic=False)


def _report(
    metrics: Any, step: Any, automatic: bool, weights: Sequence[int] = (), ends_fit: bool = False
) -> None:
    if _ADDRESS not in os.environ or _is_secondary_rank():
        return
    values = _numbers(metrics)
    number = _number(step)
    is_valid_step = step is None or (number is not None and number >= 0 and number % 1 == 0)
    if values is None or not is_valid_step:
        raise InputError(
            "trial.report takes a mapping of numbers, and perhaps a whole step from 0 on, not "
            f"{metrics!r:.80} and step={step!r}."
        )
    step = None if number is None else int(number)
    question = {"metrics": values, "step": step, "weights": weights}
    answer = _ask(question | {"automatic": automatic, "ends_fit": ends_fit})
    if answer["stop"]:
        raise _Stop(0)
    if answer["pause"] and not automatic:
        from orchestrator import loop_end

        loop_end.before_next_round(_leave)


def _leave() -> None:
    if _ask({"leaving": True})["stop"]:
        raise _Stop(0)


def _announce(phase: str, step: int | None = None, weights: Sequence[int] = ()) -> None:
    """A library's trainer enters a phase: `sanity check`, `training` or `idle`."""
    if _ADDRESS in os.environ and not _is_secondary_rank():
        _ask({"phase": phase, "step": step, "weights": weights})


def _is_secondary_rank() -> bool:
    """Whether the code started this rank itself, and it is not the first, which reports."""
    dist = sys.modules.get("torch.distributed")
    rank = dist.get_rank() if dist and dist.is_initialized() else os.environ.get("RANK", "0")
    return os.environ[_WORKERS] == "1" and str(rank) != "0"


def _numbers(metrics: Any) -> dict[str, float | None] | None:
    """Convert metrics to floats by name. A bare number gets the empty name."""
    if isinstance(metrics, Mapping):
        return {str(name): _number(value) for name, value in metrics.items()}
    value = _number(metrics)
    return None if value is None else {"": value}


def _number(value: Any) -> float | None:
    try:
        value = value.detach() if hasattr(value, "detach") else value
        return None if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None


def _ask(question: Mapping[str, Any]) -> dict[str, Any]:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.environ[_ADDRESS])
            connection.sendall(json.dumps(question).encode() + b"\n")
            return dict(json.loads(connection.makefile("rb").readline()))
        except (OSError, ValueError):  # The trial is over.
            raise _Stop(0) from None


def __getattr__(name: str) -> Any:
    if name not in ("params", "folder", "seed"):
        raise AttributeError(f"module 'orchestrator.trial' has no attribute {name!r}")
    if not (address := os.environ.get(_ADDRESS)):
        return {"params": {}, "folder": Path.cwd(), "seed": 0}[name]
    if address not in _known:
        _known[address] = _ask({})
    return Path(_known[address][name]) if name == "folder" else _known[address][name]
