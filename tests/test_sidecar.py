"""The processes beside a job, whatever runs in them."""

import subprocess
import sys
import time

import pytest

from orchestrator import sidecar

SCRIPT = """
import multiprocessing, os
from orchestrator import sidecar

def job():
    process = sidecar.take("test")
    assert process.submit(os.getppid).result() == os.getpid()
    process.submit(print, "not for the terminal").result()
    assert process.submit(sidecar.printed).result() == "not for the terminal\\n"
    process.release()

print("The script runs once, though it has no guard.", flush=True)
job()
for daemon in (False, True):
    child = multiprocessing.get_context("fork").Process(target=job, daemon=daemon)
    child.start()
    child.join()
    assert child.exitcode == 0
job()
"""


def test_a_script_and_its_own_processes_can_each_have_one_and_still_end(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "signal.py").write_text("raise SystemExit('not the library')")
    command = [sys.executable, tmp_path / "script.py"]
    done = subprocess.run(
        command, cwd=tmp_path / "here", capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "The script runs once, though it has no guard.\n"


def test_a_kill_waits_neither_for_a_call_nor_for_one_that_is_being_sent():
    process = sidecar.take("test")
    process.submit(int).result()
    calls = [process.submit(time.sleep, 600), process.submit(len, bytes(10_000_000))]
    time.sleep(0.2)
    process.kill()
    for call in [*calls, process.submit(int)]:
        with pytest.raises(RuntimeError, match=r"(?i)shutdown"):
            call.result(0)
