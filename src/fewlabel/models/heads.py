"""The small networks between an encoder and a loss."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn


def mlp_head(
    widths: Sequence[int],
    *,
    activation: type[nn.Module],
    hidden_norm: bool = True,
    final_norm: bool = False,
) -> nn.Sequential:
    """Linear layers through `widths`, with batch norm and `activation` after the hidden ones."""
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        norm = nn.BatchNorm1d(after) if hidden_norm else nn.Identity()
        layers += [nn.Linear(before, after), norm, activation()]
    return nn.Sequential(*layers[: -1 if final_norm else -2])


def random_prototypes(count: int, width: int) -> nn.Parameter:
    bound = width**-0.5
    return nn.Parameter(torch.empty(count, width).uniform_(-bound, bound))
