"""The order of events in examples/slurm/job.sbatch. `slurm_check.py` runs it under a real Slurm."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.waiting import wait_for

SCRIPT = Path(__file__).parents[2] / "examples" / "slurm" / "job.sbatch"
IDLE = "while sleep 0.02; do :; done"
COMMANDS = {
    "python": "echo token",
    "ray": f"""
        trap 'echo ray ends >>events; exit' TERM
        echo "${{HIP_VISIBLE_DEVICES-unset}} $RAY_AUTH_MODE" >seen
        mkdir $RAY_TMPDIR/ray && echo head:1 >$RAY_TMPDIR/ray/ray_current_cluster
        {IDLE}""",
    "orchestrator": f"""
        trap "$ON_TERM" TERM
        rm -r $RAY_TMPDIR
        printf '%s\\n' "$@" >arguments
        [ -z "$ENDS_WITH" ] || exit $ENDS_WITH
        {IDLE}""",
    "scontrol": 'echo "$@" >>events',
}
CHECKPOINT = "sleep 0.1; echo checkpoint >>events; exit 143"
ARGUMENTS = ["sweep", "my sweep.yaml", "--out", "runs/a", "name=$(false) *"]


def allocation(folder):
    """The variables of a job on one node, whose commands are stand-ins in `folder`."""
    for name, body in COMMANDS.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    slurm = {"JOB_ID": "7", "JOB_NODELIST": "a", "JOB_NUM_NODES": "1", "CPUS_PER_TASK": "1"}
    environment = {f"SLURM_{name}": value for name, value in slurm.items()}
    return environment | {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("gpus", "hip"),
    [
        ({"ROCR_VISIBLE_DEVICES": "2,3,6", "CUDA_VISIBLE_DEVICES": "2,3,6"}, "0,1,2"),
        ({"ROCR_VISIBLE_DEVICES": "5"}, "0"),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, "2,3"),
        ({}, ""),
    ],
)
def test_ray_gets_the_jobs_amd_gpus_and_no_others(tmp_path, gpus, hip):
    environment = allocation(tmp_path) | gpus | {"ENDS_WITH": "0", "ON_TERM": ""}
    subprocess.run(["bash", SCRIPT, *ARGUMENTS], cwd=tmp_path, env=environment, timeout=30)
    assert (tmp_path / "seen").read_text() == f"{hip} token\n"


@pytest.mark.parametrize(
    ("variables", "code", "events"),
    [
        ({"ON_TERM": CHECKPOINT}, 143, ["checkpoint", "requeue 7"]),
        ({"ON_TERM": "", "CHECKPOINT_SECONDS": "-1"}, 137, ["requeue 7"]),
        ({"ON_TERM": CHECKPOINT, "SLURM_RESTART_COUNT": "20"}, 1, ["checkpoint"]),
        ({"ON_TERM": "exit 0"}, 0, []),
        ({"ENDS_WITH": "2"}, 2, []),
    ],
    ids=["time limit", "no checkpoint in time", "requeued too often", "just finished", "refused"],
)
def test_ray_outlives_the_checkpoint_and_only_an_unfinished_job_is_requeued(
    tmp_path, variables, code, events
):
    environment = allocation(tmp_path) | variables
    with subprocess.Popen(["bash", SCRIPT, *ARGUMENTS], cwd=tmp_path, env=environment) as job:
        try:
            if "ON_TERM" in variables:
                wait_for((tmp_path / "arguments").exists, 30)
                job.send_signal(signal.SIGUSR1)
            assert job.wait(30) == code
        finally:
            job.terminate()
    assert (tmp_path / "events").read_text().splitlines() == [*events, "ray ends"]
    given = (tmp_path / "arguments").read_text().splitlines()
    assert given == [*ARGUMENTS, "--resume", "--address", "head:1"]
