"""Calling back when the user's training loop begins its next round.

Code may save its checkpoint before or after it reports. Either way it has done both by then.
"""

import dis
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from orchestrator.environment import LIBRARY_FOLDERS

_NOT_THE_USERS = (f"{Path(__file__).parent}/", *LIBRARY_FOLDERS, "<frozen")


def before_next_round(callback: Callable[[], None]) -> None:
    """Watch the user's functions that are running now, until one of them jumps back.

    A loop that has no further round is left to end. What `callback` raises is raised in the loop.
    If it returns, that loop was not the one, and those around it are still watched.
    """
    positions: dict[FrameType, int] = {}
    jumped_to: dict[FrameType, int] = {}
    frame = sys._getframe().f_back
    while frame:
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            positions[frame] = frame.f_lasti
        frame = frame.f_back

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        if event != "line" or frame.f_lasti >= positions[frame]:
            return on_event
        jumped_to[frame] = min(frame.f_lasti, jumped_to.get(frame, frame.f_lasti))
        if not _fetches_next_item(frame):
            positions[frame] = jumped_to[frame]
            callback()
        return on_event

    cancel()
    _watched.extend((frame, frame.f_trace) for frame in positions)
    _earlier_tracers.append(sys.gettrace())
    for watched in positions:
        watched.f_trace = on_event
    sys.settrace(lambda *call: None)  # It turns tracing on, and leaves new calls untraced.


_watched: list[tuple[FrameType, Any]] = []
"""The watched frames, each with the trace function that it had, such as a debugger's."""
_earlier_tracers: list[Any] = []


def cancel() -> None:
    while _watched:
        frame, tracer = _watched.pop()
        frame.f_trace = tracer
    if _earlier_tracers:
        sys.settrace(_earlier_tracers.pop())


def _fetches_next_item(frame: FrameType) -> bool:
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset >= frame.f_lasti and instruction.opname != "EXTENDED_ARG":
            return instruction.opname == "FOR_ITER"
    return False
