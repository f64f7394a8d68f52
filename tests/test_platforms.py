"""Macs, Windows, AMD's GPUs and machines with several users, as Ray and Python show them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import InputError
from orchestrator.cli.main import run
from orchestrator.cluster import connect, private
from orchestrator.cluster.capacity import measure_cluster
from orchestrator.cluster.resources import plan_shape
from orchestrator.cluster.worker_variables import show_booked_gpus
from orchestrator.config.scaling import ScalingConfig
from orchestrator.environment import set_defaults

VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
SCRIPT = """
import json, os
from orchestrator import trial
with open("seen.json", "w") as file:
    json.dump(dict(os.environ), file)
trial.report({"val/loss": 1.0})
"""


@pytest.fixture(autouse=True)
def _no_gpu_variables(monkeypatch):
    for name in VISIBLE:
        monkeypatch.setenv(name, "")  # so that it is restored, whatever the code sets
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("system", "kind", "gpus"),
    [
        ("Darwin", "M1", 0),
        ("Linux", "M3-Max", 0),
        ("Darwin", None, 0),
        ("Linux", "M60", 1),
        ("Linux", "AMD-Instinct-MI210", 1),
        ("Linux", None, 1),
    ],
)
def test_apples_gpu_is_not_booked(monkeypatch, system, kind, gpus):
    resources = {"CPU": 8, "GPU": 1} | ({f"accelerator_type:{kind}": 1} if kind else {})
    monkeypatch.setattr(
        "ray.nodes", lambda: [{"NodeID": "a", "Alive": True, "Resources": resources}]
    )
    monkeypatch.setattr("platform.system", lambda: system)
    assert plan_shape(ScalingConfig(), "auto", 8, measure_cluster(private=True)).gpus == gpus


@pytest.mark.parametrize("system", ["linux", "darwin"])
def test_rays_folder_is_looked_for_where_ray_has_it(monkeypatch, system):
    from ray._common.utils import get_default_ray_temp_dir

    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    monkeypatch.setenv("TMPDIR", "/var/folders/zz/T")
    monkeypatch.setattr(sys, "platform", system)
    assert private.ray_temp_dir() == Path(get_default_ray_temp_dir())


@pytest.mark.parametrize(
    "code",
    [
        "sys.argv[1:] = ['--help']; from orchestrator.cli.main import main; main()",
        "sys.argv[1:] = ['train', 'mlp']; runpy.run_module('orchestrator', run_name='__main__')",
        "import orchestrator\ntry: orchestrator.sweep\n"
        "except orchestrator.RunError as error: sys.exit(str(error))",
    ],
    ids=["help", "command", "python"],
)
def test_windows_gets_one_sentence_that_points_to_wsl(code):
    command = [sys.executable, "-c", f"import runpy, sys\nsys.modules['fcntl'] = None\n{code}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    assert "WSL" in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(("rocr", "hip"), [("4,5", ["0", "1"]), ("GPU-ab12", ["0"]), ("", [])])
def test_ray_takes_the_amd_gpus_that_slurm_names(monkeypatch, rocr, hip):
    from ray._private.accelerators import AMDGPUAcceleratorManager as Manager

    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", rocr)
    with pytest.raises(RuntimeError, match="HIP_VISIBLE_DEVICES"):
        Manager.get_current_process_visible_accelerator_ids()
    set_defaults()
    assert Manager.get_current_process_visible_accelerator_ids() == hip


def test_a_rank_on_amd_sees_the_gpus_among_which_ray_train_picks_its_own(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    show_booked_gpus(has_gpu=True)
    assert os.environ["HIP_VISIBLE_DEVICES"] == "2,3"


@pytest.fixture
def head(tmp_path, monkeypatch):
    """The address of something that answers, in the file that `ray start` leaves."""
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        (tmp_path / "ray").mkdir()
        (tmp_path / "ray" / "ray_current_cluster").write_text(address)
        yield address


def test_another_users_cluster_is_joined_only_when_it_is_named(head, monkeypatch):
    said, stranger = [], os.getuid() + 1
    assert connect.choose_address(None, said.append) == head
    monkeypatch.setattr(os, "getuid", lambda: stranger)
    assert (
        connect.choose_address("auto", said.append)
        == connect.choose_address(head, said.append)
        == head
    )
    assert not said
    assert connect.choose_address(None, said.append) is None
    assert "another user's" in said[0] and "--address" in said[0]


def test_ray_259s_refusal_of_a_missing_token_is_understood(monkeypatch):
    def refuse(*arguments, **keywords):
        raise RuntimeError("Failed to connect to GCS. … RPC error: InvalidAuthToken: …")

    monkeypatch.setattr("ray.init", refuse)
    with pytest.raises(InputError, match="wants its token"):
        connect.join("127.0.0.1:6379")


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "job.yaml").write_text("run: train.py\ntracking: false\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("gpus", "seen"), [("0", ["", "", ""]), ("auto", ["0,1", None, None])])
def test_a_script_in_this_process_sees_no_gpu_if_it_is_to_have_none(
    project, monkeypatch, gpus, seen
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert run(["train", "job.yaml", "--in-process", f"scaling.gpus_per_worker={gpus}"]) == 0
    variables = json.loads(next(project.glob("runs/*/best/seen.json")).read_text())
    assert [variables.get(name) for name in VISIBLE] == seen
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_our_loop_in_this_process_keeps_off_the_gpu_if_it_is_to_have_none(project, monkeypatch):
    from orchestrator.training import loop

    asked, choose = [], loop.choose_device
    monkeypatch.setattr(loop, "choose_device", lambda *a: asked.append(a[0]) or choose(*a))
    (project / "job.yaml").write_text(
        "model: mlp\ndata: {train: 'builtin:digits'}\ntrain: {epochs: 1}\n"
        "scaling: {gpus_per_worker: 0}\ntracking: false\n"
    )
    assert run(["train", "job.yaml", "--in-process"]) == 0
    assert asked[-1] == "cpu"


APPLE_SILICON = """
import sys

class AfterImport:
    def find_spec(self, name, path, target=None):
        manager = sys.modules.get("ray._private.accelerators.apple_gpu")
        if manager := getattr(manager, "AppleGPUAcceleratorManager", None):
            manager._is_apple_silicon = manager._is_metal_gpu_available = lambda: True
            manager._get_apple_chip_type = lambda: "M2-Pro"

sys.meta_path.insert(0, AfterImport())
"""


@pytest.mark.ray
def test_on_a_mac_a_script_runs_with_no_gpu_and_none_of_our_settings(project):
    (project / "mac").mkdir()
    (project / "mac" / "sitecustomize.py").write_text(APPLE_SILICON)
    given = {k: v for k, v in os.environ.items() if not k.startswith("RAY_idle")}
    given |= {"PYTHONPATH": str(project / "mac"), "CUDA_VISIBLE_DEVICES": "0"}
    command = [sys.executable, "-m", "orchestrator", "train", "job.yaml", "--address", "local"]
    done = subprocess.run(command, env=given, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert "GPU each" not in done.stdout + done.stderr
    variables = json.loads(next(project.glob("runs/*/best/seen.json")).read_text())
    assert [variables[name] for name in VISIBLE] == ["", "", ""]
    ours = ("RAY_TRAIN_HEALTH", "RAY_TRAIN_ENABLE", "RAY_preload", "RAY_idle", "TUNE_", "MLFLOW_H")
    assert not [name for name in variables.keys() - given.keys() if name.startswith(ours)]
