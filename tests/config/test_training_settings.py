import subprocess
import sys

import pytest
from pydantic import ValidationError

from orchestrator.config.direction import infer_mode
from orchestrator.config.optimizer import BUILT_IN_OPTIMIZERS, OptimizerConfig, ScheduleConfig
from orchestrator.config.train import TrainConfig
from orchestrator.training.arguments import parameters_of
from orchestrator.training.optimizers import _BUILT_IN


@pytest.mark.parametrize(
    ("section", "value", "message"),
    [
        (TrainConfig, {"batch_size": 0}, "batch_size"),
        (TrainConfig, {"epochs": None}, "never end"),
        (TrainConfig, {"save_every": 0}, "greater than 0"),
        (TrainConfig, {"save_every": -1}, "number of updates"),
        (TrainConfig, {"eval_every": True}, "number of updates"),
        (TrainConfig, {"eval_every": "2 epochs"}, "such as 2ep"),
        (TrainConfig, {"ema_decay": 1}, "ema_decay"),
        (TrainConfig, {"callbacks": [object()]}, "the class itself"),
        (OptimizerConfig, "adamm", "Did you mean 'adam"),
        (OptimizerConfig, {"name": "sgd", "momentun": 0.9}, "Did you mean 'momentum'"),
        (OptimizerConfig, {"learning_rate": 0.1}, "Did you mean 'lr'"),
        (OptimizerConfig, {"momentum": 0.9}, "no setting of adamw"),
        (ScheduleConfig, "cosin", "Did you mean 'cosine'"),
        (ScheduleConfig, {"warmup_steps": "101%"}, "at most 100%"),
        (ScheduleConfig, {"name": "step", "every": 2, "milestones": [3]}, "not both"),
    ],
)
def test_wrong_settings_are_refused(section, value, message):
    with pytest.raises(ValidationError, match=message):
        section.model_validate(value)


@pytest.mark.parametrize(
    ("section", "value", "idle"),
    [
        (TrainConfig, {"loss_scale": 8, "huber_delta": 2}, {"loss_scale", "huber_delta"}),
        (TrainConfig, {"loss_scale": 8, "precision": "fp16"}, set()),
        (TrainConfig, {"save_every": 3, "keep_checkpoints": 0}, {"save_every"}),
        (TrainConfig, {"memory_check_every": 3}, {"memory_check_every"}),
        (ScheduleConfig, {"name": "linear", "min_lr": 0, "warmup_steps": 3}, {"min_lr"}),
        (ScheduleConfig, {"name": "one_cycle", "warmup_steps": 3}, {"warmup_steps"}),
        (ScheduleConfig, {"name": "a.py:f", "warmup_steps": 3, "power": 2}, {"power"}),
    ],
)
def test_keys_that_would_have_no_effect_are_found(section, value, idle):
    assert section.model_validate(value).idle_keys().keys() == idle


@pytest.mark.parametrize("exclude_unset", [True, False])
@pytest.mark.parametrize(
    ("section", "value"),
    [
        (TrainConfig, {"max_steps": 5, "init_from": "a", "freeze": "b", "eval_every": "2ep"}),
        (TrainConfig, {"callbacks": ["a.py:B", {"name": "a.py:C", "x": 1}], "distill": {}}),
        (OptimizerConfig, {"name": "sgd", "momentum": 0.9}),
        (ScheduleConfig, {"name": "step", "milestones": [3, "2ep"]}),
    ],
)
def test_sections_survive_a_dump(section, value, exclude_unset):
    first = section.model_validate(value)
    second = section.model_validate(first.model_dump(mode="json", exclude_unset=exclude_unset))
    assert (dict(second), second.idle_keys()) == (dict(first), {})


def test_some_defaults_depend_on_other_settings():
    assert (TrainConfig().epochs, TrainConfig(max_steps=3).epochs) == (10, None)
    assert OptimizerConfig().arguments == {"lr": 1e-3, "weight_decay": 0.01}
    assert OptimizerConfig(name="sgd").arguments == {"lr": 1e-3}


def test_the_mode_follows_from_clear_names_only():
    names = ["val/loss", "val/exact_accuracy", "val/auc", "val/accuracy_loss", "val/glossy"]
    assert [infer_mode(name) for name in names] == ["min", "max", "max", None, None]


@pytest.mark.parametrize("name", BUILT_IN_OPTIMIZERS)
def test_torch_knows_the_listed_optimizer_keys(name):
    assert set(BUILT_IN_OPTIMIZERS[name]) <= set(parameters_of(_BUILT_IN[name]))


def test_settings_and_plan_load_no_torch():
    modules = "orchestrator.training.plan, orchestrator.config.optimizer"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
