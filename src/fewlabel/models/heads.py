"""The small networks between an encoder and a loss."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


def mlp_head(
    widths: Sequence[int], *, activation: type[nn.Module], final_norm: bool = False
) -> nn.Sequential:
    """Linear layers through `widths`, with batch norm and `activation` after the hidden ones."""
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.BatchNorm1d(after), activation()]
    return nn.Sequential(*layers[: -1 if final_norm else -2])
