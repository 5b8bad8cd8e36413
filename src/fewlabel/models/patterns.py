"""Looking for small things: how strongly an image's best patches show each of a set of patterns.

A mean over all the patches hides a crack or a lesion. B images, N patches of D numbers, K patterns.
"""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.runtime.config import Settings

_BEST_PATCHES = 2


class PatternsSpec(Settings):
    width: PositiveInt  # of a patch
    count: PositiveInt
    from_labels: bool = False  # if so, they know those images, and must not judge them again


class Patterns(nn.Module):
    def __init__(self, spec: PatternsSpec) -> None:
        super().__init__()
        self.spec = spec
        self.centre = nn.Buffer(torch.zeros(spec.width))
        self.directions = nn.Buffer(torch.zeros(spec.width, spec.count))

    @classmethod
    def of(cls, centre: Tensor, directions: Tensor, *, from_labels: bool = False) -> "Patterns":
        count = directions.shape[1]
        patterns = cls(PatternsSpec(width=len(centre), count=count, from_labels=from_labels))
        patterns.load_state_dict({"centre": centre, "directions": directions})
        return patterns

    def forward(self, patches: Tensor) -> Tensor:
        """Each pattern's strength [B, N, K] in `patches` [B, N, D]."""
        return ((patches - self.centre) @ self.directions).float()


def in_best_patches(strengths: Tensor) -> Tensor:
    """[B, K]"""
    return strengths.topk(min(_BEST_PATCHES, strengths.shape[1]), dim=1).values.mean(dim=1)
