"""The fork server: `server.py SOCKET OWNER MODULE...`, the first two being descriptors.

It imports libraries, never the user's code, and touches neither Ray's core nor CUDA. For each
request it forks a monitor, which forks the process that was asked for. The monitor outlives a
client that is killed, and then kills that process and all that it has started. The process itself
could not be relied on for that, since it may hang while it holds the GIL.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import importlib.metadata
import importlib.util
import io
import json
import os
import random
import resource
import runpy
import select
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

Request = dict[str, Any]

_IDLE_SECONDS = 5
_INTEGER_BYTES = 4
"""The size of a process id or an exit code on the socket, as `client.py` reads them."""
_PR_SET_CHILD_SUBREAPER = 36


def serve(listener: socket.socket, owner: int) -> Request | None:
    """Serve forks.

    Return a request in the fork that is to run it, and None when the server ends.
    """
    has_owner = owner >= 0
    watched = [listener.fileno(), owner] if has_owner else [listener.fileno()]
    monitors: set[int] = set()
    last_busy = time.monotonic()
    while True:
        ready = select.select(watched, [], [], 1)[0]
        monitors = {pid for pid in monitors if not os.waitpid(pid, os.WNOHANG)[0]}
        if monitors or ready:
            last_busy = time.monotonic()
        is_idle = time.monotonic() - last_busy > _IDLE_SECONDS
        if owner in ready or (is_idle and not has_owner):
            remove_address(listener.getsockname())
            return None
        if listener.fileno() not in ready:
            continue
        with listener.accept()[0] as connection:
            try:
                streams = socket.recv_fds(connection, 1, 3)[1]
                request: Request = json.loads(connection.makefile("rb").readline())
            except (OSError, ValueError):
                continue  # The client has died.
            preload(request["imports"])
            monitor = os.fork()
            if monitor == 0:
                listener.close()
                if has_owner:
                    os.close(owner)
                _fork_and_monitor(connection, streams)
                return request
            monitors.add(monitor)
            for stream in streams:
                os.close(stream)


def remove_address(address: str) -> None:
    Path(address).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Another server of the job is still there.
        Path(address).parent.rmdir()


def preload(modules: Iterable[str]) -> None:
    """Elsewhere than on Linux, system libraries are not safe to use after a fork."""
    missing = [name for name in modules if name not in sys.modules and _may_preload(name)]
    if not missing or sys.platform != "linux":
        return
    gc.disable()
    before = dict(os.environ)
    # Asking CUDA itself whether there is a GPU would leave it unusable after a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for name in missing:
        with contextlib.suppress(Exception):  # A fork that needs it meets the error itself.
            importlib.import_module(name)
    os.environ.clear()
    os.environ.update(before)
    gc.freeze()  # A collection in a fork would copy every page that it looks at.
    gc.enable()


def _may_preload(module: str) -> bool:
    package = module.partition(".")[0]
    if package == "ray":
        return _ray_can_be_forked()
    if package == "orchestrator":  # It imports Ray.
        return _ray_can_be_forked() and _finds_this_package()
    return True


@functools.cache
def _ray_can_be_forked() -> bool:
    """Older ones read the job's id and seed new ids on import, so all forks would share those."""
    return not importlib.metadata.version("ray").startswith(("2.59.", "2.60."))


def _finds_this_package() -> bool:
    """A job may run another copy than the one that is installed."""
    found = importlib.util.find_spec("orchestrator")
    return bool(found and found.origin and Path(found.origin).parent == Path(__file__).parents[1])


def _fork_and_monitor(connection: socket.socket, streams: list[int]) -> None:
    """Fork the requested process, and supervise it. This returns only in that process."""
    os.setsid()
    if sys.platform == "linux":  # A process that detaches itself then comes here, and not to init.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = os.fork()
    if child == 0:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
    for stream in streams:
        os.close(stream)
    if child == 0:
        return
    try:
        try:
            connection.sendall(child.to_bytes(_INTEGER_BYTES, signed=True))
            code = _wait(child, connection)
        finally:
            _kill_all(child)
        connection.sendall(code.to_bytes(_INTEGER_BYTES, signed=True))
    finally:
        os._exit(0)


def _wait(child: int, connection: socket.socket) -> int:
    """Pass on the client's signals until the child ends. Raise EOFError if the client goes."""
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            return os.waitstatus_to_exitcode(status)
        if ended:
            continue
        if woken in select.select([connection, woken], [], [])[0]:
            woken.recv(1024)
        elif number := connection.recv(1):
            with contextlib.suppress(ProcessLookupError, PermissionError):  # the second on macOS
                os.killpg(child, number[0])
        else:
            raise EOFError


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


def run_request(request: Request) -> int:
    """Do what a new process with this request's words would do, and return its exit code."""
    words = request["words"]
    os.chdir(request["directory"])
    os.umask(request["umask"])
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):  # Ray raises this limit for the processes that it starts.
        resource.setrlimit(resource.RLIMIT_NOFILE, (request["open_files"], most_files))
    os.environ.clear()
    os.environ.update(request["environment"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if request["kind"] == "command":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        try:
            os.execvp(words[0], words)
        except OSError as error:
            sys.exit(f"Cannot run {words[0]}: {error.strerror}.")
    time.tzset()
    tempfile.tempdir = None
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    sys.argv = words
    folder = Path(words[0]).resolve().parent
    sys.path[:] = [
        str(folder),
        *request.get("own_path", ()),
        *sys.path,
        *request.get("import_path", ()),
    ]
    if request["kind"] == "trial":
        _prepare_trial(request["seed"], folder)
    return _run_script(words[0])


def limit_threads(count: int, libraries: Any = None) -> contextlib.ExitStack:
    """Limit torch and BLAS, which are loaded already. Closing the result undoes it.

    `libraries` is a `ThreadpoolController`, which takes long to make.
    """
    import threadpoolctl
    import torch

    undo = contextlib.ExitStack()
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(count)
    libraries = libraries or threadpoolctl.ThreadpoolController()
    undo.enter_context(libraries.limit(limits=count, user_api="blas"))
    return undo


def _prepare_trial(seed: int, folder: Path) -> None:
    import numpy
    import torch

    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        limit_threads(int(threads))
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    # In a new interpreter, the script's own profile.py would be found before the library's.
    shadowed = {file.stem for file in folder.glob("*.py")}
    shadowed |= {file.parent.name for file in folder.glob("*/__init__.py")}
    shadowed -= {"__main__", "orchestrator", *sys.builtin_module_names}
    for name in [name for name in sys.modules if name.partition(".")[0] in shadowed]:
        del sys.modules[name]


def _run_script(file: str) -> int:
    try:
        runpy.run_path(file, run_name="__main__")
    except SystemExit as end:
        if end.code is None:
            return 0
        if isinstance(end.code, int):
            return end.code
        print(end.code, file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != file:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def exit_quickly(codes: list[int]) -> None:
    """Exit at once. This is the last exit handler, after the script's threads and handlers.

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


def main(listener: int, owner: int, modules: list[str]) -> None:
    exit_codes: list[int] = []
    atexit.register(exit_quickly, exit_codes)
    preload(modules)
    request = serve(socket.socket(fileno=listener), owner)
    if request is None:
        os._exit(0)
    exit_codes.append(run_request(request))
    sys.exit(exit_codes[0])


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
