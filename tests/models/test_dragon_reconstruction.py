"""Reconstruction from masked patches and from glimpses."""

import math

import pytest
import torch
from torch.distributions import Normal
from torch.nn import functional as F
from torch.testing import assert_close

from orchestrator import DataInfo
from orchestrator.models.dragon.draws import draw
from orchestrator.models.dragon.glimpse import Canvas, Glimpse
from orchestrator.models.dragon.pixels import from_patches, to_patches
from orchestrator.models.dragon.saccade import group_advantages
from orchestrator.models.dragon.sample_data import scatter_shapes
from tests.models.cases_dragon import images, smooth_rows
from tests.models.dragon_tools import dragon, fit, value

UNLABELLED = images(classes=0)
BATCH = smooth_rows(UNLABELLED, 5)


def validation_mask(model):
    return model.recon.mask(draw(model.settings, BATCH["inputs"], seed=None))


def test_patches_are_those_of_unfold_and_fold_back():
    pictures = torch.rand(2, 3, 4, 6)
    patches = to_patches(pictures, 2)
    assert torch.equal(patches, F.unfold(pictures, 2, stride=2).mT)
    assert torch.equal(from_patches(patches, 2, 6), pictures)


def test_recon_scores_three_quarters_of_the_patches_with_psnr_on_real_pixels():
    model = dragon(UNLABELLED, objectives="recon", patch_size=2).eval()
    mask = validation_mask(model)
    assert mask.sum((1, 2)).tolist() == [12] * 5 and len(mask.unique(dim=0)) == 5
    for weights in model.recon.decoder.parameters():
        torch.nn.init.zeros_(weights)  # so that it guesses the mean pixel
    errors = to_patches(BATCH["inputs"], 2)[mask[..., 0]].view(5, -1).square().mean(1)
    metrics = model.step(BATCH).metrics
    assert_close(metrics["recon_loss"], errors.mean())
    assert_close(metrics["recon_psnr"], (-10 * (errors * 0.25**2).log10()).mean())


def test_recon_cannot_see_the_hidden_patches():
    model = dragon(UNLABELLED, objectives="recon")
    recon, mask = model.recon, validation_mask(model)
    blotted = recon.cover(BATCH["inputs"], mask, 9.0)
    assert (blotted == 9).float().mean() == 0.75
    assert torch.equal(*(recon.tokens(model.network, x, mask) for x in (BATCH["inputs"], blotted)))


def test_recon_infers_hidden_patches_of_unseen_images():
    model = dragon(UNLABELLED, objectives="recon", patch_size=2)
    # Each image repeats one random patch, so a guess that ignores the others has an error of 1.
    train, unseen = ({"inputs": torch.randn(500, 1, 2, 2).tile(4, 4)} for _ in range(2))
    assert fit(model, train, 200, 16).step(unseen).metrics["recon_loss"] < 0.15


def test_a_glimpse_is_centred_on_its_action_and_finest_in_the_middle():
    y, x = torch.meshgrid(
        (torch.arange(80) + 0.5) / 80, (torch.arange(99) + 0.5) / 99, indexing="ij"
    )
    seen = Glimpse(torch.tensor([[0.3, 0.6, 0.2]]), 5, 80, 99).read(torch.stack([x, y])[None])[0]
    assert seen[:, 2, 2].tolist() == pytest.approx([0.3, 0.6], abs=1e-3)
    gaps = seen[0, 0].diff()
    assert gaps[0] > 1.2 * gaps[1] and gaps.sum() < 0.4


def test_a_wide_glimpse_averages_fine_detail_rather_than_aliasing():
    stripes = (torch.arange(64) % 2).float().expand(1, 1, 64, 64)
    seen = Glimpse(torch.tensor([[0.5, 0.5, 0.5]]), 4, 64, 64).read(stripes)
    assert_close(seen, torch.full_like(seen, 0.5), atol=0.02, rtol=0)


def test_a_close_look_overrides_a_wide_one_only_where_it_falls():
    canvas = Canvas(torch.zeros(1, 32, 32), torch.zeros(1, 32, 32))
    for action, shade in (([0.5, 0.5, 0.5], 0.0), ([0.25, 0.75, 0.1], 1.0)):
        glimpse = Glimpse(torch.tensor([action]), 4, 32, 32)
        canvas = canvas.write(glimpse, torch.full((1, 1, 4, 4), shade))
    assert canvas.image()[0, 0, 24, 8] > 0.95 and canvas.image()[0, 0, 8, 24] < 0.01


def test_the_model_sees_nothing_outside_its_glimpses():
    saccade = dragon(images((1, 40, 40), 0), objectives="saccade").network
    noise = torch.full((1, 2, 3), -99.0)  # every glimpse is the smallest, in the top left corner
    picture = torch.randn(1, 1, 40, 40)
    changed = picture.clone()
    changed[..., 10:, :] = changed[..., 10:] = 5
    first, second = (saccade.rollout(x, 2, noise)[-1] for x in (picture, changed))
    assert_close((first.state, first.canvas.image()), (second.state, second.canvas.image()))
    assert_close(first.action, torch.tensor([[0, 0, 0.03]]))


def test_the_unclamped_action_is_scored_and_its_gradient_does_not_cancel():
    saccade = dragon(UNLABELLED, objectives="saccade").network
    noise = torch.tensor([[[40.0, 1.0, -1.0]]])
    (look,) = saccade.rollout(BATCH["inputs"][:1], 1, noise)
    assert look.clamped.tolist() == [[True, False, False]]
    assert_close(look.log_prob, Normal(0.0, 0.05).log_prob(0.05 * noise).sum((1, 2)))
    look.log_prob.backward()
    assert_close(saccade.policy.log_noise.grad, noise[0, 0].square() - 1, atol=1e-3, rtol=1e-4)
    assert saccade.policy.head[-1].bias.grad.sign().tolist() == [1, 1, -1]


def test_rewards_are_standardised_within_each_images_group():
    rewards = torch.tensor([[1.0, 3.0, 500.0, 100.0, 7.0, 7.0]])
    assert_close(group_advantages(rewards, 2), torch.tensor([[-1.0, 1, 1, -1, 0, 0]]))


def test_policy_diagnostics_start_at_the_values_of_their_normal():
    model = dragon(UNLABELLED, objectives="saccade", saccade={"rollouts": 2})
    metrics = model.step(smooth_rows(UNLABELLED, 500)).metrics
    entropy = 3 * math.log(0.05 * math.sqrt(2 * math.pi * math.e))
    expected = {"entropy": entropy, "log_prob_mean": -entropy, "action_clamp_rate": 0}
    expected |= {"advantage_abs_mean": 1, "advantage_std": 1}
    assert {name: value(metrics[name]) for name in expected} == pytest.approx(expected, abs=0.07)
    model.network.policy.log_noise.data.fill_(10)
    assert model.step(BATCH).metrics["action_clamp_rate"] == 1


def test_a_trained_policy_beats_random_glimpses_on_small_shapes():
    info = DataInfo(kind="images", input_shape=(1, 24, 24), pixel_mean=(0.05,), pixel_std=(0.2,))
    pixels = torch.from_numpy(scatter_shapes(2000, seed=0)[0]).unsqueeze(1)
    train, unseen = ({"inputs": (half - 0.05) / 0.2} for half in pixels.chunk(2))

    def trained(at_random):
        model = dragon(info, objectives="saccade", hidden_size=32, patch_size=6)
        policy = model.network.policy
        if at_random:  # the rest of the network learns to make the most of random glimpses
            policy.forward = lambda summary: Normal(
                torch.lerp(policy.low, policy.high, torch.rand(len(summary), 3)), 0.05
            )
        return fit(model, train, 200, 16)

    learned, random = trained(False), trained(True)
    errors = [model.step(unseen).metrics["recon_loss"] for model in (learned, random)]
    assert errors[0] < 0.7 * errors[1]
    shape_x = (unseen["inputs"] > 0).any(2)[:, 0].float().argmax(1)
    second_x = learned.network.rollout(unseen["inputs"], 2)[1].action[:, 0]
    assert torch.corrcoef(torch.stack([shape_x, second_x.detach()]))[0, 1] > 0.6
