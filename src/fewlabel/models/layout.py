"""Where things are in an image: its patches, averaged in each cell of a coarse grid.

A mean over all the patches cannot tell an arrow to the left from one to the right.
B images, patches of D numbers, of which a cell keeps K.
"""

import torch
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.losses.numerics import eigenpairs, full_precision, with_fixed_signs
from fewlabel.models.preprocessing import resizing
from fewlabel.runtime.config import Settings

_CELLS = 4  # along each side
_MOST_KEPT, _KEPT_SHARE = 128, 1 / 8  # of a patch's numbers
_FLATTENING = 0.25  # the power of its variance that each direction is divided by


class LayoutSpec(Settings):
    width: PositiveInt  # of a patch
    kept: PositiveInt


def layout_width(patch_width: int) -> int:
    """How many numbers the layout of an image has."""
    return _CELLS**2 * max(1, min(_MOST_KEPT, int(_KEPT_SHARE * patch_width)))


class Layout(nn.Module):
    def __init__(self, spec: LayoutSpec) -> None:
        super().__init__()
        self.spec, self.width = spec, _CELLS**2 * spec.kept
        self.directions = nn.Buffer(torch.zeros(spec.width, spec.kept))

    @classmethod
    def of(cls, patches: Tensor) -> "Layout":
        """It keeps what varies most between these images' `patches` [B, rows, columns, D]."""
        cells, width = _cells(patches), patches.shape[-1]
        layout = cls(LayoutSpec(width=width, kept=layout_width(width) // _CELLS**2))
        varying = (cells - cells.mean(dim=0)).flatten(0, 1)
        layout.directions.copy_(principal_directions(varying, layout.spec.kept))
        return layout

    def forward(self, patches: Tensor) -> Tensor:
        """[B, cells * K], from `patches` [B, rows, columns, D]."""
        with full_precision(patches):
            return (_cells(patches) @ self.directions).flatten(1)


def principal_directions(centred: Tensor, count: int) -> Tensor:
    """The directions [D, count] in which rows [N, D] vary most, scaled to vary more alike."""
    values, directions = eigenpairs(centred.T @ centred / len(centred))
    values, directions = values[-count:], directions[:, -count:]
    return (
        with_fixed_signs(directions) / values.clamp(min=1e-3 * values.mean() + 1e-12) ** _FLATTENING
    )


def _cells(patches: Tensor) -> Tensor:
    """[B, cells, D]"""
    down, across = (resizing(side, _CELLS, Image.Resampling.BOX) for side in patches.shape[1:3])
    return torch.kron(down, across).to(patches) @ patches.flatten(1, 2)
