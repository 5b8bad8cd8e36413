"""Random patch masks, a different one for each image."""

import math

import torch
from torch import Tensor


def kept_count(patches: int, mask_ratio: float) -> int:
    # The epsilon keeps 100 * (1 - 0.9) = 9.999... from flooring to 9.
    return math.floor(patches * (1 - mask_ratio) + 1e-9)


def random_keep(batch: int, patches: int, mask_ratio: float, generator: torch.Generator) -> Tensor:
    """Row-major indices [B, n] of the patches that stay."""
    order = torch.rand(batch, patches, generator=generator).argsort(dim=1)
    return order[:, : kept_count(patches, mask_ratio)]
