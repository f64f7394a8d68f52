"""What one trial does to its process, and what the next finds. It needs no Ray."""

import os
import sys
import warnings

import numpy as np
import pytest
import torch

from orchestrator.usercode.isolation import Isolation, NeedsFreshProcess
from orchestrator.usercode.resolving import resolve


def observed():
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 3)
    return {
        "outputs": torch.nn.functional.relu(layer(torch.ones(3))).tolist(),
        "dtype": layer.weight.dtype,
        "grad": torch.is_grad_enabled(),
        "directory": os.getcwd(),  # noqa: PTH109
        "variables": dict(os.environ),
        "matmul": (torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32),
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32),
        "determinism": torch.are_deterministic_algorithms_enabled(),
        "threads": torch.get_num_threads(),
        "flash": torch.backends.cuda.flash_sdp_enabled(),
        "denormal": (torch.tensor(1e-39) * 1).item(),
        "numpy": (np.geterr(), np.random.rand),
        "warnings": list(warnings.filters),
    }


@pytest.mark.parametrize(
    "change",
    [
        "os.chdir('/')",
        "os.environ['MOOD'] = 'grim'; del os.environ['PATH']",
        "torch.set_default_dtype(torch.float64)",
        "torch.set_default_device('meta')",
        "torch.set_grad_enabled(False)",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.benchmark = True; torch.backends.cudnn.allow_tf32 = False",
        "torch.use_deterministic_algorithms(True)",
        "torch.set_num_threads(3)",
        "torch.set_flush_denormal(True)",
        "torch.backends.cuda.enable_flash_sdp(False)",
        "np.seterr(all='raise'); np.random.rand = lambda: 4",
        "warnings.simplefilter('error')",
        "torch.nn.functional.relu = torch.nn.functional.silu",
        "torch.nn.Linear.reset_parameters = lambda self: torch.nn.init.ones_(self.weight)",
        "torch.nn.Linear.__call__ = lambda self, x: x",
    ],
)
def test_a_change_to_the_process_is_undone(change):
    isolation, before = Isolation(), observed()
    with pytest.raises(ZeroDivisionError), isolation.trial():
        exec(f"{change}; 1 / 0")
    assert observed() == before
    assert isolation.is_reusable()


def test_a_hook_on_every_module_spoils_the_worker():
    isolation = Isolation()
    with isolation.trial():
        hook = torch.nn.modules.module.register_module_forward_hook(lambda m, x, y: y * 2)
    spoiled = not isolation.is_reusable()
    hook.remove()
    assert spoiled and isolation.is_reusable()


def test_each_trial_imports_the_users_files_anew(tmp_path):
    (tmp_path / "counting.py").write_text("import itertools\ncalls = itertools.count()")
    (tmp_path / "net.py").write_text(
        "import torch, counting\ntorch.set_default_dtype(torch.float64)\n"
        "def build(): return next(counting.calls), torch.get_default_dtype()"
    )
    isolation = Isolation()
    for _ in range(3):
        with isolation.trial():
            build = isolation.import_code(lambda: resolve(f"{tmp_path}/net.py:build", "model"))
            assert build() == (0, torch.float64)
        assert torch.get_default_dtype() == torch.float32


def test_what_a_library_sets_on_import_holds_for_every_trial(tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "pushy_library.py").write_text("import os\nos.environ['PUSHY'] = 'library'")
    (tmp_path / "net.py").write_text(
        "import os, pushy_library\nos.environ['OWN'] = 'user'\n"
        "def build(): return os.getenv('PUSHY'), os.getenv('OWN')"
    )
    monkeypatch.syspath_prepend(packages)
    isolation = Isolation()
    for _ in range(2):
        with isolation.trial():
            build = isolation.import_code(lambda: resolve(f"{tmp_path}/net.py:build", "model"))
            assert build() == ("library", "user")
    del sys.modules["pushy_library"], os.environ["PUSHY"]
    assert "OWN" not in os.environ


def test_code_that_registers_itself_once_asks_for_a_fresh_process(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ntorch.library.define('isolation::once', '(Tensor x) -> Tensor')\nNet = int"
    )
    isolation = Isolation()
    with isolation.trial():
        assert isolation.import_code(lambda: resolve(f"{tmp_path}/net.py:Net", "model")) is int
    with pytest.raises(NeedsFreshProcess), isolation.trial():
        isolation.import_code(lambda: resolve(f"{tmp_path}/net.py:Net", "model"))


def test_a_files_top_level_draws_alike_in_every_trial_and_leaves_the_generators_alone(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\nX = torch.randn(3)\ndef get(): return X.tolist()"
    )
    isolation, drawn = Isolation(), []
    for seed in range(2):
        state = torch.manual_seed(seed).get_state()
        with isolation.trial():
            drawn.append(isolation.import_code(lambda: resolve(f"{tmp_path}/net.py:get", "m"))())
        assert torch.equal(torch.get_rng_state(), state) and isolation.is_reusable()
    assert drawn[0] == drawn[1]


def test_a_wrapper_left_in_a_library_spoils_the_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.linalg, "norm", torch.linalg.norm)
    (tmp_path / "net.py").write_text(
        "import torch\nold = torch.linalg.norm\ntorch.linalg.norm = lambda x: 2 * old(x)\nNet = int"
    )
    isolation = Isolation()
    with isolation.trial():
        isolation.import_code(lambda: resolve(f"{tmp_path}/net.py:Net", "model"))
    assert not isolation.is_reusable()
