"""Augmented views, and LeJEPA on one worker and on several."""

import math

import pytest
import torch
from sklearn.datasets import load_digits
from torch import distributed as dist
from torch.testing import assert_close

from orchestrator.models.dragon.augment import augment
from orchestrator.models.dragon.lejepa import sigreg
from orchestrator.models.dragon.settings import AugmentSettings
from orchestrator.task import Position
from tests.models.cases_dragon import images, smooth_rows
from tests.models.dragon_tools import dragon, fit, gradients, part


def views_of(image, **settings):
    settings = AugmentSettings(**{"crop": 1.0, "flip": False, "jitter": 0.0, **settings})
    draws = torch.rand(1, 200, 7, generator=torch.Generator().manual_seed(0))
    return augment(image.unsqueeze(0), settings, draws)[0]


def test_crops_lie_inside_the_image_and_keep_the_least_area():
    y, x = torch.meshgrid(
        (torch.arange(20) + 0.5) / 20, (torch.arange(30) + 0.5) / 30, indexing="ij"
    )
    views = views_of(torch.stack([x, y]), crop=0.3)  # each pixel holds where it came from
    width = (views[:, 0, 0, 16] - views[:, 0, 0, 15]) * 30
    height = (views[:, 1, 11, 0] - views[:, 1, 10, 0]) * 20
    middle_x, middle_y = views[:, :, 9:11, 14:16].mean((2, 3)).T
    assert 0.299 < (width * height).min() < 0.33 and (width * height).max() > 0.97
    assert ((width / height).log().abs() < math.log(4 / 3) + 1e-3).all()
    for middle, extent in ((middle_x, width), (middle_y, height)):
        assert ((middle - 0.5).abs() + extent / 2 < 0.501).all()
        assert middle.std() > 0.05


def test_about_half_of_the_views_are_mirrored():
    image = torch.rand(3, 4, 6)
    views = views_of(image, flip=True)
    same, mirrored = ((views == other).flatten(1).all(1).sum() for other in (image, image.flip(2)))
    assert same + mirrored == 200 and 80 < mirrored < 120


def test_jitter_scales_brightness_and_contrast_within_its_bounds():
    views = views_of(torch.tensor([[[0.3, 0.5]]]), jitter=0.2)[:, 0, 0]
    brightness = views.mean(1) / 0.4
    contrast = (views[:, 1] - views[:, 0]) / 0.2 / brightness
    for factors in (brightness, contrast):
        assert [factors.min(), factors.max()] == pytest.approx([0.8, 1.2], abs=0.02)


def test_sigreg_of_zeros_and_of_a_normal_have_their_closed_forms():
    torch.manual_seed(0)
    directions = torch.randn(64, 64)
    assert sigreg(torch.zeros(100, 2, 64), directions).item() == pytest.approx(40.2, abs=0.05)
    assert sigreg(torch.randn(100, 32, 64), directions).item() == pytest.approx(1.05, abs=0.06)


def test_sigreg_is_the_sum_over_its_knots_even_under_autocast():
    torch.manual_seed(0)
    z, directions = 1 + 2 * torch.randn(7, 1, 3), torch.randn(3, 1)
    projected = (z[:, 0] @ directions / directions.norm()).flatten().tolist()
    expected = 0.0
    for k in range(17):
        t = 3 * k / 16
        phi = math.exp(-t * t / 2)
        found = sum(complex(math.cos(t * s), math.sin(t * s)) for s in projected) / 7
        expected += 7 * (3 / 16 if k in (0, 16) else 3 / 8) * phi * abs(found - phi) ** 2
    with torch.autocast("cpu", torch.bfloat16):
        assert sigreg(z, directions).item() == pytest.approx(expected, rel=1e-5)


ROWS = 7
CUTS = (5, ROWS)  # where the second worker's rows begin: it gets two, then none


def lejepa_update(start, stop):
    """This worker's term of the gradient, weighted by its rows as the trainer weights it."""
    model = dragon(objectives=["lejepa", "recon"], lejepa={"sigreg_weight": 0.5}, min_steps=1)
    model.position = Position(seed=3, batch_size=10, offset=start)
    step = model.step(part(smooth_rows(images(), ROWS), start, stop))
    return gradients(model, step.loss * (stop - start) / ROWS), step.metrics["sigreg_loss"]


def own_updates():
    rank = dist.get_rank()
    if rank == 0:  # alone, so a collective in validation would hang or spoil the next one
        dragon(objectives="lejepa").eval().step(smooth_rows(images(), 3))
    return [lejepa_update(*((0, cut), (cut, ROWS))[rank]) for cut in CUTS]


def test_two_workers_get_the_gradient_of_one_even_when_one_has_no_rows(pool):
    expected, statistic = lejepa_update(0, ROWS)
    for updates in zip(*pool(2, own_updates), strict=True):
        (first, second), statistics = zip(*updates, strict=True)
        assert_close(statistics, (statistic, statistic))
        summed = {name: first[name] + second[name] for name in expected}
        assert_close(summed, expected, atol=1e-4, rtol=1e-4)


def test_lejepa_brings_views_together_without_collapsing():
    digits = {"inputs": torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 4 - 2}
    model = dragon(
        images(classes=0),
        lejepa={"projection_size": 4, "directions": 8, "sigreg_weight": 0.1},
        augment={"crop": 0.7, "flip": False},
    )
    metrics = fit(model, part(digits, 0, 1500), 400, 32).step(part(digits, 1500, 1600)).metrics
    # Unrelated normal views give an inv_loss of 0.5, and 100 equal embeddings a SIGReg of 40.
    assert metrics["inv_loss"] < 0.25
    assert metrics["sigreg_loss"] < 15
