import copy
import re
import shlex
import tomllib
from pathlib import Path

import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parents[2]
CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_it_passes_rays_own_schema():
    validate_config(prepare_config(copy.deepcopy(CLUSTER)))  # as `ray up` does
    assert CLUSTER["head_node_type"] in CLUSTER["available_node_types"]


def test_images_roles_and_ports():
    [tested] = re.findall(r"^ray==(.+)", (ROOT / "constraints.txt").read_text(), re.M)
    for image in ("head_image", "worker_image"):
        assert CLUSTER["docker"][image].startswith(f"rayproject/ray:{tested}-py311-")
    assert CLUSTER["provider"]["cache_stopped_nodes"] is False
    head, worker = (kind["node_config"] for kind in CLUSTER["available_node_types"].values())
    assert "IamInstanceProfile" in head and "IamInstanceProfile" in worker
    assert "InstanceMarketOptions" not in head
    assert worker["InstanceMarketOptions"] == {"MarketType": "spot"}
    start = " ".join(CLUSTER["head_start_ray_commands"])
    assert "--dashboard-host=127.0.0.1" in start and "0.0.0.0" not in start
    # Ray's default image has a driver for CUDA 11.
    assert head["ImageId"] == worker["ImageId"] == "YOUR-IMAGE-ID"
    assert "device='cuda'" in CLUSTER["worker_setup_commands"][0]


def test_every_recipe_for_a_cluster_turns_tokens_on():
    """Ray 2.59 leaves them off on a head that finds no token, and on each node that joins."""
    for commands in ("head_start_ray_commands", "worker_start_ray_commands"):
        assert "RAY_AUTH_MODE=token ray start" in CLUSTER[commands][-1]
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    blocks = [b for page in pages for b in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)]
    blocks.append((ROOT / "examples" / "slurm" / "job.sbatch").read_text())
    recipes = [block for block in blocks if "ray start" in block]
    assert len(recipes) >= 3
    for recipe in recipes:
        assert re.search(r"^export .*RAY_AUTH_MODE=token", recipe.partition("ray start")[0], re.M)


def test_it_installs_the_tested_version_of_every_dependency():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    tested = (ROOT / "constraints.txt").read_text().lower().split()
    installed = [re.sub(r"\[.*\]", "", word) for word in shlex.split(CLUSTER["setup_commands"][0])]
    for name in (re.match(r"[\w.-]+", requirement)[0] for requirement in declared):
        [pin] = [line for line in tested if line.startswith(f"{name}==")]
        assert pin in installed
