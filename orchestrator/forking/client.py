"""Finding the fork server that suits an environment, and asking it for a process.

As a file it is Ray's `py_executable`: `client.py TOKEN SCRIPT ARGUMENT...` stands for
`python SCRIPT ARGUMENT...`. A fork runs the script, and ends when this process does. One of these
stays beside each of Ray's processes, so it imports little.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence

RAY_IMPORTS = (
    "ray.train.torch",
    "ray.tune",
    "ray.data",
    "ray.job_submission",
    "ray.util.state",
    "pydantic.v1",  # Each of Ray's workers would import these two for its serializers.
    "starlette.datastructures",
    "threadpoolctl",
    "torch._dynamo",  # The first optimizer would import it.
    "orchestrator.cluster.preload",
)
NO_OWNER = -1
_INTEGER_BYTES = 4
"""The size of a process id or an exit code on the socket, as `server.py` sends them."""
_TRIES = 3
_BACKLOG = 1024
_SIGNAL_EXIT_BASE = 128
"""As in a shell, a process that signal N has ended exits with 128 + N."""

_READ_ON_IMPORT = (
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "LANG", "LC_", "HOME", "RAY_", "ARROW_", "NPY_"),
    *("OMP_", "MKL_", "OPENBLAS_", "KMP_", "ATEN_", "ONEDNN_", "DNNL_"),
    *("CUDA_", "HIP_", "ROCR_", "HSA_", "PYTORCH_", "TORCH", "TRITON_"),
)
_READ_LATER = (
    *("PYTHONUNBUFFERED", "PYTHONBREAKPOINT", "OMP_NUM_THREADS", "TORCHELASTIC_", "TORCH_HOME"),
    *("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "TORCHINDUCTOR_CACHE_DIR"),
    *("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_CLIENT_MODE", "RAY_LD_PRELOAD_ON_WORKERS"),
    *("RAY_TRAIN_", "RAY_WARN_BLOCKING_GET", "RAY_CHDIR_"),
    *("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_idle_worker_", "RAY_enable_worker_prestart"),
    *(
        "RAY_prestart_",
        "RAY_worker_niceness",
        "RAY_enable_metrics",
        "RAY_task_events",
        "RAY_event_",
    ),
)
"""Exceptions to those. Ray sets some for each process, and a fork applies the threads itself.

Those from RAY_ENABLE_WINDOWS on are the same for all Ray processes of a node. A script lacks them.
"""


def is_read_on_import(variable: str) -> bool:
    return variable.startswith(_READ_ON_IMPORT) and not variable.startswith(_READ_LATER)


def address_for(token: str, environment: Mapping[str, str]) -> str:
    """Return the socket of the one server for this token, interpreter, node and environment.

    A variable that is read at start-up does not reach a fork, so it calls for another server.
    """
    variables = sorted(
        (name, value) for name, value in environment.items() if value and is_read_on_import(name)
    )
    digest = hashlib.sha256(repr([token, sys.executable, _node_identity(), variables]).encode())
    # Not below TMPDIR, as the path must be short. No other user can foresee the token.
    return f"/tmp/orchestrator-forks-{token}/{digest.hexdigest()[:24]}"


def _node_identity() -> list[object]:
    """Return what tells this node from another that shares its machine and its /tmp.

    A fork stays within its server's limits.
    """
    if sys.platform != "linux":
        return []
    found: list[object] = [sorted(os.sched_getaffinity(0)), namespaces()]
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as file:  # noqa: PTH123
        found.append(file.read())
    return found


def namespaces() -> list[str]:
    """Processes that differ in these see other files, ports or processes, as in containers."""
    try:
        return [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt", "pid")]  # noqa: PTH115
    except OSError:
        return []


def _make_folder(address: str) -> str:
    folder = os.path.dirname(address)  # noqa: PTH120
    os.makedirs(folder, 0o700, exist_ok=True)  # noqa: PTH103
    _require_private(folder)
    return folder


def _require_private(folder: str) -> None:
    """Refuse a folder that others can enter: a request runs code, and holds an environment."""
    status = os.lstat(folder)
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is open to other users.")


def connect(address: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        _require_private(os.path.dirname(address))  # noqa: PTH120
        connection.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return connection


def listen(address: str) -> socket.socket:
    """The starter opens the server's socket, so that clients can queue up while it imports."""
    _make_folder(address)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(address)  # noqa: PTH108
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen(_BACKLOG)
    return listener


def server_command(listener: socket.socket, owner: int, imports: Sequence[str]) -> list[str]:
    """Return a server's command. It ends with the pipe `owner`, or for `NO_OWNER` when idle."""
    server = os.path.join(os.path.dirname(__file__), "server.py")  # noqa: PTH118, PTH120
    return [sys.executable, "-P", "-u", server, str(listener.fileno()), str(owner), *imports]


class Fork:
    """A process that the server has started. It is killed when the connection closes."""

    def __init__(
        self, connection: socket.socket, request: Mapping[str, object], streams: Sequence[int]
    ) -> None:
        """`streams` are its input, output and errors. The server answers once it has imported."""
        self.connection = connection
        request = {**request, "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0]}
        socket.send_fds(connection, [b"."], streams)
        connection.sendall(json.dumps(request).encode() + b"\n")

    def receive(self) -> int:
        """Read the process's id, and the next time its exit code.

        Raise EOFError if the server is gone.
        """
        content = self.connection.recv(_INTEGER_BYTES, socket.MSG_WAITALL)
        if len(content) < _INTEGER_BYTES:
            raise EOFError
        return int.from_bytes(content, signed=True)

    def send_signal(self, number: int) -> None:
        self.connection.sendall(bytes([number]))


def connect_or_start(address: str, start: Callable[[socket.socket], None]) -> socket.socket:
    """Connect to a server.

    Of several that find none at once, one calls `start` with the socket to listen on.
    """
    lock = os.open(_make_folder(address), os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if connection := connect(address):
            return connection
        with listen(address) as listener:
            connection = connect(address)
            start(listener)
    finally:
        os.close(lock)
    assert connection is not None
    return connection


def _start_server(listener: socket.socket) -> None:
    """Start a detached server, since Ray ends a worker's children with it."""
    command = server_command(listener, NO_OWNER, RAY_IMPORTS)
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            nothing = os.open(os.devnull, os.O_RDWR)
            for stream in (0, 1, 2):
                os.dup2(nothing, stream)
            listener.set_inheritable(True)
            os.execv(command[0], command)
    finally:
        os._exit(0)


def current_umask() -> int:
    """Return the umask, which can be read only by setting it."""
    umask = os.umask(0o022)
    os.umask(umask)
    return umask


def _run_in_fork(token: str, words: list[str]) -> int | None:
    """Run the script in a fork. Return its exit code, or None if no server would start it."""
    request = {
        "kind": "python",
        "words": words,
        "directory": os.getcwd(),  # noqa: PTH109
        "environment": dict(os.environ),
        "umask": current_umask(),
        "imports": RAY_IMPORTS,
    }
    for _ in range(_TRIES):  # A server may end for idleness just as it is asked.
        try:
            connection = connect_or_start(address_for(token, os.environ), _start_server)
            fork = Fork(connection, request, (0, 1, 2))
            pid = fork.receive()
        except (OSError, EOFError):
            continue
        try:
            return fork.receive()
        except (OSError, EOFError):
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            return 1
    return None


def main(token: str, *words: str) -> None:
    """Without a token, or with options for the interpreter, the script starts as usual."""
    forkable = token and sys.platform == "linux" and not words[0].startswith("-")
    code = _run_in_fork(token, list(words)) if forkable else None
    if code is None:
        os.execv(sys.executable, [sys.executable, *words])
    os._exit(code if code >= 0 else _SIGNAL_EXIT_BASE - code)


if __name__ == "__main__":
    main(*sys.argv[1:])
