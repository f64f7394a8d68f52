"""The process that starts a worker's scripts and commands, and leaves none of them behind.

It is run as a file, with its end of a connection as the argument. It is no child of the worker, so
that it outlives one that is killed for long enough to kill what that had started.
"""

import atexit
import contextlib
import ctypes
import gc
import io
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
            with contextlib.suppress(ProcessLookupError, PermissionError):  # the second on macOS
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


def become(request: dict[str, Any]) -> int:
    """Returns a script's exit code."""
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
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            print(end.code, file=sys.stderr)
        return end.code if isinstance(end.code, int) else int(end.code is not None)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != words[0]:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def leave(codes: list[int]) -> None:
    """The last exit handler, after the script's threads and its own handlers.

    Python would go on to take torch apart, which costs as much as a small trial. That is needed
    only to close a file that the script has left open.
    """
    gc.collect()
    # Whatever the server had made is frozen, and so is not among these.
    files = (each for each in gc.get_objects() if issubclass(type(each), io.IOBase))
    with contextlib.suppress(Exception):
        if codes and all(file.closed for file in files):
            sys.stdout.flush()
            sys.stderr.flush()
            ctypes.CDLL(None).fflush(None)
            os._exit(codes[0])


if __name__ == "__main__":
    if os.fork():
        os._exit(0)
    exit_codes: list[int] = []
    atexit.register(leave, exit_codes)
    if wanted := serve(Connection(int(sys.argv[1]))):
        exit_codes.append(become(wanted))
        sys.exit(exit_codes[0])
    else:
        os._exit(0)
