"""The losses, the support set and the batched views, for a training loop of your own.

B images, V views of each, K prototypes, D width. The defaults are the papers'.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewlabel.augment.views import Augmentation, ViewSpec, draw_views
from fewlabel.data.images.source import UNLABELLED
from fewlabel.errors import InputError
from fewlabel.losses import msn, nnclr
from fewlabel.losses.numerics import full_precision
from fewlabel.methods import support

__all__ = ["Augmentation", "SupportSet", "make_views", "msn_loss", "nnclr_loss"]


def make_views(
    images: Tensor,  # [B, C, H, W]: floats in 0..1, or bytes
    size: int,
    *,
    count: int = 1,
    augmentation: Augmentation | None = None,
    generator: torch.Generator | None = None,  # on the CPU
) -> Tensor:
    """Random views [count * B, C, size, size] in 0..1, view-major, on the images' device."""
    if images.ndim != 4:
        raise InputError(f"Give images as [B, C, H, W], not {list(images.shape)}.")
    B, C, H, W = images.shape
    pixels = (
        images.float() if images.is_floating_point() else images / torch.iinfo(images.dtype).max
    )
    if H != W:  # crops undo the squeeze, by the shapes
        pixels = F.interpolate(pixels, max(H, W), mode="bilinear")
    spec = ViewSpec(size, augmentation or Augmentation(), count)
    (draw,) = draw_views([spec], B, generator or torch.default_generator)
    with full_precision(pixels):
        shapes = torch.tensor([[H, W]]).expand(B, 2)
        return draw.render(pixels, shapes, torch.arange(B), are_colours=C == 3).contiguous()


def msn_loss(
    anchors: Tensor,  # [V * B, D], view-major
    targets: Tensor,  # [B, D]; no gradient reaches them
    prototypes: Tensor,  # [K, D]
    *,
    temperature: float = 0.1,
    target_temperature: float = 0.025,
    sinkhorn_iterations: int = 3,
    me_max_weight: float = 1.0,
) -> Tensor:
    assignments = msn.target_probabilities(
        targets, prototypes, temperature=target_temperature, sinkhorn_iterations=sinkhorn_iterations
    )
    terms = msn.msn_loss(anchors, assignments, prototypes, temperature=temperature)
    return terms.cross_entropy + me_max_weight * terms.me_max


def nnclr_loss(
    neighbours: Tensor,  # [B, D] of one view, from `SupportSet.nearest`
    predictions: Tensor,  # [B, D] from the other view
    *,
    temperature: float = 0.1,
    column_term: bool = True,
) -> Tensor:
    return nnclr.neighbour_loss(
        neighbours, predictions, temperature=temperature, column_term=column_term
    )


class SupportSet(nn.Module):
    """NNCLR's queue of the latest `size` projections. Look up a batch before you push it."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.queue = support.SupportSet(size, width)

    def nearest(self, projections: Tensor) -> Tensor:
        """The nearest entries [B, D] by cosine, at unit length and without gradient."""
        return self.queue.neighbours(projections.detach(), torch.default_generator).vectors

    def push(self, projections: Tensor) -> None:
        newest = projections[-len(self.queue) :]
        self.queue.push(newest, torch.full((len(newest),), UNLABELLED, device=newest.device))
