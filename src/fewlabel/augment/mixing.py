"""Mixup (Zhang et al. 2018, arXiv 1710.09412) and CutMix (Yun et al. 2019, arXiv 1905.04899)."""

import math

import numpy as np
import torch
from torch import Tensor


def mixing_mask(size: int, *, mixup: float, cutmix: float, generator: torch.Generator) -> Tensor:
    """How much [size, size] of each pixel comes from another image. One mask serves a batch.

    The share is drawn from Beta(alpha, alpha), and an alpha of 0 turns a kind off. If both are on,
    each gets half of the batches. A box may be cut off by the edge, so the mask's mean is the share
    that the other image's label deserves.
    """
    random = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
    if not cutmix or (mixup and random.random() < 0.5):
        return torch.full((size, size), random.beta(mixup, mixup))
    side = round(size * math.sqrt(random.beta(cutmix, cutmix)))
    top, left = random.integers(size, size=2) - side // 2
    mask = torch.zeros(size, size)
    mask[max(top, 0) : top + side, max(left, 0) : left + side] = 1
    return mask
