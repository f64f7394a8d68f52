"""The contract suite's cases for Vision Dragon."""

import torch

from orchestrator import DataInfo
from tests.models.case import Case


def images(shape=(1, 8, 8), classes=3):
    labelled = {"problem": "classification", "classes": tuple(range(classes))} if classes else {}
    mean, std = (0.5, 0.4, 0.3)[: shape[0]], (0.25, 0.2, 0.3)[: shape[0]]
    return DataInfo(kind="images", input_shape=shape, pixel_mean=mean, pixel_std=std, **labelled)


def smooth_rows(info, rows, seed=0):
    """Generated ramps of light, which differ from row to row and can be told from any part."""
    random = torch.Generator().manual_seed(seed)
    corners = torch.rand(rows, info.input_shape[0], 2, 2, generator=random)
    pixels = torch.nn.functional.interpolate(corners, info.input_shape[1:], mode="bilinear")
    mean, std = (torch.tensor(v).view(-1, 1, 1) for v in (info.pixel_mean, info.pixel_std))
    batch = {"inputs": (pixels - mean) / std}
    if info.classes:
        batch["labels"] = torch.arange(rows) % info.num_classes
    return batch


TINY = {"hidden_size": 16, "latent_size": 8, "patch_size": 4, "steps": 2}


def _case(id, model, info, **settings):
    model = {"name": "dragon", **TINY, "artifacts": False, **model}
    return Case(f"dragon-{id}", model, info, lambda rows: smooth_rows(info, rows), **settings)


CASES = [
    _case("supervised", {"steps": 3, "min_steps": 2, "backprop_steps": 2}, images((3, 8, 8))),
    _case(
        "lejepa-probe",
        {
            "objectives": ["lejepa", "probe"],
            "lejepa": {"projection_size": 4, "directions": 8},
            "augment": {"crop": 0.9, "flip": False, "jitter": 0.05},
        },
        images((3, 8, 8)),
        overfit_metric="sigreg_loss",
        overfit_rows=32,  # SIGReg falls from 0.4 for each row towards 1
        overfit_ratio=0.35,
    ),
    _case(
        "recon",
        {"objectives": "recon", "latent_size": 32, "recon": {"mask_ratio": 0.25}},
        images(classes=0),
        overfit_metric="recon_loss",
        overfit_steps=150,
        overfit_ratio=0.25,
    ),
    _case(
        "saccade",
        {"objectives": "saccade", "saccade": {"rollouts": 2}},
        images(classes=0),
        overfit_ratio=0.2,
        overfit_metric="recon_loss",
    ),
]
