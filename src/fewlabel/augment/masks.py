"""Patch masks, a different one for each image."""

import math

import torch
from torch import Tensor

_RECTANGLES = 16  # about four cover the count; the rest are spares for overlaps
_THINNEST = 0.3


def kept_count(patches: int, mask_ratio: float) -> int:
    # The epsilon keeps 100 * (1 - 0.9) = 9.999... from flooring to 9.
    return math.floor(patches * (1 - mask_ratio) + 1e-9)


def random_keep(batch: int, patches: int, mask_ratio: float, generator: torch.Generator) -> Tensor:
    """Row-major indices [B, n] of the patches that stay."""
    order = torch.rand(batch, patches, generator=generator).argsort(dim=1)
    return order[:, : kept_count(patches, mask_ratio)]


def block_keep(batch: int, grid: int, side: int, generator: torch.Generator) -> Tensor:
    """Row-major indices [B, side * side] of one square block of a `grid` by `grid` image."""
    corners = torch.randint(grid - side + 1, (2, batch, 1), generator=generator)
    rows, columns = corners + torch.arange(side)
    return (rows[:, :, None] * grid + columns[:, None]).flatten(1)


def blockwise_mask(counts: Tensor, grid: int, generator: torch.Generator) -> Tensor:
    """Which patches [B, grid * grid] are hidden: random rectangles, until `counts` [B] are."""
    draws = torch.rand(4, len(counts), _RECTANGLES, 1, generator=generator)
    area = (counts[:, None, None] * draws[0]).clamp(min=1)
    aspect = _THINNEST ** (2 * draws[1] - 1)
    lengths = torch.stack([area * aspect, area / aspect]).sqrt().round().clamp(1, grid)
    starts = (draws[2:] * (grid - lengths + 1)).floor()
    along = torch.arange(grid)
    rows, columns = (along >= starts) & (along < starts + lengths)  # each [B, rectangles, grid]
    covered = (rows[..., None] & columns[..., None, :]).flatten(2)
    turn = torch.where(covered.any(dim=1), covered.byte().argmax(dim=1), _RECTANGLES)
    return turn.argsort(dim=1, stable=True).argsort(dim=1) < counts[:, None]
