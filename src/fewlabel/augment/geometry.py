"""Crop, resize, flip and blur, as one matrix for each axis of each image.

Crops are drawn by the rule of torchvision's RandomResizedCrop.
B images, S pixels along an axis of the source, P along the same axis of the view.
"""

import math

import torch
from torch import Tensor

_ASPECT = 4 / 3
_ATTEMPTS = 10


def box_chances(count: int, generator: torch.Generator) -> Tensor:
    """The random numbers [B, 2, attempts + 1] behind crops. They need no image's shape."""
    proposals = torch.rand(2, count, _ATTEMPTS, generator=generator).transpose(0, 1)
    return torch.cat([proposals, torch.rand(count, 2, 1, generator=generator)], dim=2)


def crop_boxes(shapes: Tensor, area: tuple[float, float], chances: Tensor) -> Tensor:
    """Inception-style crops in images of `shapes` [B, 2] (height, width).

    Returns [B, 2, 2]: for each axis, the start and length as fractions of the image. Each
    image takes the first of ten proposals that fits, or else the largest allowed central box.
    """
    shapes, draws = shapes.float(), chances[..., :-1].unbind(1)
    pixels = shapes.prod(1, keepdim=True) * (area[0] + (area[1] - area[0]) * draws[0])
    aspect = torch.exp((2 * draws[1] - 1) * math.log(_ASPECT))
    proposals = torch.stack([pixels / aspect, pixels * aspect], dim=-1).sqrt().round()
    fits = ((proposals <= shapes[:, None]) & (proposals >= 1)).all(-1)  # [B, attempts]
    found = fits.any(1, keepdim=True)
    first = proposals[torch.arange(len(shapes)), fits.byte().argmax(1)]
    lengths = torch.where(found, first, shapes.minimum((shapes.flip(1) * _ASPECT).round()))
    slack = shapes - lengths
    anywhere = chances[..., -1] * (slack + 1)
    starts = torch.where(found, anywhere, slack / 2).floor()
    return torch.stack([starts, lengths], dim=-1) / shapes[..., None]


def resize_matrices(spans: Tensor, flipped: Tensor, *, source: int, size: int) -> Tensor:
    """Antialiased bicubic weights [B, P, S] that stretch `spans` [B, 2] over `size` pixels."""
    start, length = (spans * source)[:, :, None, None].unbind(1)
    along = (torch.arange(size, device=spans.device)[:, None] + 0.5) / size
    centres = start + length * torch.where(flipped[:, None, None], 1 - along, along)
    pixels = torch.arange(source, device=spans.device) + 0.5
    # Widening the kernel by the reduction factor is what antialiases.
    reduction = (length / size).clamp(min=1)
    near = (pixels / reduction - centres / reduction).abs_().neg_().add_(1)  # 1 - distance
    outer, inner = near.add(1).relu_(), near.relu()
    # Twice Keys' cubic, as truncated powers: these matrices are most of the work at small sizes.
    weights = outer.square_().mul_(near).addcmul_(inner.square(), inner.mul_(-4).add_(2))
    weights *= ((pixels - start - length / 2).abs() < length / 2 + 0.499).float()  # in the crop
    return weights.div_(weights.sum(-1, keepdim=True))


def blur_matrices(sigmas: Tensor, *, size: int) -> Tensor:
    """Gaussian weights [B, P, P] with mirrored edges; a sigma of zero changes nothing."""
    pixels = torch.arange(size, device=sigmas.device)
    scale = -0.5 / sigmas.clamp(min=1e-3)[:, None] ** 2
    # Each offset's weight once. The far tail is cut: denormal numbers are slow to multiply.
    exponents = scale * torch.arange(2 * size - 1, device=sigmas.device) ** 2
    kernel = torch.where(exponents > -15, exponents.exp(), 0)
    target, source = pixels[:, None], pixels[None]
    inner = (source > 0) & (source < size - 1)  # edge pixels are their own mirror images
    mirrored = kernel[:, target + source] + kernel[:, 2 * size - 2 - target - source]
    weights = kernel[:, (target - source).abs()] + inner * mirrored
    return weights / weights.sum(-1, keepdim=True)
