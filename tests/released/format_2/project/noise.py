"""A user's transform, which draws random numbers for every split."""

import torch


def jitter(inputs):
    return inputs + 0.05 * torch.randn_like(inputs)
