"""The process that starts a worker's scripts and commands, and leaves none of them behind.

It is run as a file, with its end of a connection as the argument. It is no child of the worker, so
that it outlives one that is killed for long enough to kill what that had started.
"""

import contextlib
import ctypes
import gc
import os
import random
import runpy
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def serve(connection: Connection) -> dict[str, Any] | None:
    """Returns only in a new child, with its request, or once the worker has gone."""
    if sys.platform == "linux":  # A process that detaches itself then comes here, and not to init.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with contextlib.suppress(EOFError, OSError):
        while True:
            if isinstance(request := connection.recv(), int):
                continue  # a signal for a child that has ended
            output = recv_handle(connection)
            if request["script"]:
                _import_torch()
            if not (child := os.fork()):
                connection.close()
                os.setsid()
                for descriptor in (1, 2):
                    os.dup2(output, descriptor)
                os.close(output)
                return dict(request)
            os.close(output)
            try:
                connection.send(child)
                code = _wait(child, connection)
            finally:
                _kill_all(child)
            connection.send(code)
    return None


def _import_torch() -> None:
    if "torch" in sys.modules:
        return
    gc.disable()
    # Asking CUDA itself whether there is a GPU would leave it unusable after a fork.
    before = dict(os.environ)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import torch._dynamo  # noqa: F401  (the first optimizer would import it)

    os.environ.clear()
    os.environ.update(before)
    gc.freeze()
    gc.enable()


def _wait(child: int, connection: Connection) -> int:
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            return os.waitstatus_to_exitcode(status)
        if not ended and connection.poll(0.01):
            number = connection.recv()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, number)


def _kill_all(group: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for process in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                os.waitpid(-1, 0)


def become(request: dict[str, Any]) -> None:
    """A script ends as it does under `python`, with its threads joined and its files closed."""
    words = request["words"]
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["environment"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not request["script"]:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        try:
            os.execvp(words[0], words)
        except OSError as error:
            sys.exit(f"Cannot run {words[0]}: {error.strerror}.")
    random.seed(request["seed"])
    sys.modules["numpy"].random.seed(request["seed"])
    sys.modules["torch"].manual_seed(request["seed"])
    sys.argv = words
    sys.path[:] = [str(Path(words[0]).resolve().parent), *sys.path, *request["import_path"]]
    try:
        runpy.run_path(words[0], run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != words[0]:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)


if __name__ == "__main__":
    if os.fork():
        os._exit(0)
    if wanted := serve(Connection(int(sys.argv[1]))):
        become(wanted)
    else:
        os._exit(0)
