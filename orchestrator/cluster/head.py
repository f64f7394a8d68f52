"""The process that starts a private Ray, and ends it when its input closes: `head.py OPTIONS`.

It is run as a file, as the leader of a session, and so imports nothing of this package.
"""

import contextlib
import json
import logging
import os
import signal
import sys

import psutil


def kill_session(leader: int) -> None:
    """Nothing in a private Ray is worth keeping, and its own shutdown takes over a second.

    Its processes are known by their session, since those of a raylet that has died are orphans.
    """
    for pid in sorted(psutil.pids(), key=lambda pid: pid == leader):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def main(options: str) -> None:
    import ray

    try:
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            **json.loads(options),
        )
        print("address", ray.get_runtime_context().gcs_address, flush=True)
        sys.stdin.readline()
    except BrokenPipeError:
        pass  # The job was killed meanwhile.
    kill_session(os.getpid())


if __name__ == "__main__":
    main(sys.argv[1])
