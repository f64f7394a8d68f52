"""Vision Dragon refuses what it cannot use, by name."""

import dataclasses
import re

import pytest

from orchestrator import DataInfo, InputError
from tests.models.cases_dragon import images
from tests.models.dragon_tools import dragon


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hidden_size": 0}, "model.hidden_size should be greater than 0, not 0."),
        ({"heads": True}, "model.heads should be a valid integer, not True."),
        ({"steps": "two"}, "model.steps should be a valid integer"),
        ({"dropout": 1}, "model.dropout should be less than 1"),
        ({"min_steps": 0}, "model.min_steps should be greater than 0"),
        ({"min_steps": 3}, "model.min_steps (3) must be at most model.max_steps (2)."),
        ({"max_steps": 3}, "model.max_steps (3) must be at most model.steps (2)."),
        ({"max_steps": 1, "backprop_steps": 2}, "model.backprop_steps (2) must be at most"),
        (
            {"patch_size": 3},
            "model.patch_size: 3 does not divide images of 8×8. Choose from: 1, 2,",
        ),
        ({"objectives": "recon", "patch_size": 8}, "model.patch_size: 8 leaves one patch"),
        ({"objectives": "lejpa"}, "model.objectives: there is no 'lejpa'. Did you mean 'lejepa'?"),
        ({"objectives": []}, "model.objectives: name one that trains the network"),
        ({"objectives": "probe"}, "model.objectives: name one that trains the network"),
        ({"objectives": ["saccade", "recon"]}, "model.objectives: saccade sees only glimpses"),
        ({"lejepa": {"views": 4}}, "model.lejepa would have no effect"),
        ({"recon": {"mask_ratio": 0.5}}, "model.recon would have no effect"),
        ({"saccade": {}}, "model.saccade would have no effect"),
        ({"objectives": "lejepa", "lejepa": {"views": 1}}, "model.lejepa.views should be greater"),
        ({"objectives": "lejepa", "lejepa": 4}, "model.lejepa should be a mapping with some of"),
        (
            {"objectives": "lejepa", "augment": False},
            "model.augment: lejepa needs views that differ",
        ),
        (
            {"augment": {"flipp": True}},
            "model.augment.flipp is not a setting. Did you mean 'flip'?",
        ),
        ({"augment": {1: 2}}, "model.augment.1 is not a setting."),
        ({"artifacts": {"fps": float("nan")}}, "model.artifacts.fps should be"),
        ({"artifacts": {"ffmpeg": 3}}, "model.artifacts.ffmpeg should be a valid string"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        dragon(**arguments)


@pytest.mark.parametrize(
    ("info", "objectives", "message"),
    [
        (DataInfo(kind="table", input_shape=(64,)), None, "model.name: dragon needs images"),
        (DataInfo(kind="arrays", input_shape=(8, 8, 3)), None, "Set data.kind: images"),
        (dataclasses.replace(images(), label_shape=(8, 8)), None, "one class for each image"),
        (images(classes=0), "supervised", "model.objectives: supervised needs labels"),
        (images(classes=0), ["recon", "probe"], "model.objectives: probe needs class labels"),
        (dataclasses.replace(images(classes=0), problem="regression"), "recon", "numeric targets"),
    ],
)
def test_data_that_does_not_fit_is_refused(info, objectives, message):
    with pytest.raises(InputError, match=re.escape(message)):
        dragon(info, objectives=objectives)
