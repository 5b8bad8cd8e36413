"""Similarities that stay accurate under mixed precision."""

import torch
import torch.nn.functional as F
from torch import Tensor


def unit(vectors: Tensor) -> Tensor:
    """Rows scaled to length one, in at least float32."""
    return F.normalize(vectors.to(torch.promote_types(vectors.dtype, torch.float32)), dim=-1)


def cosine_logits(rows: Tensor, columns: Tensor, *, temperature: float) -> Tensor:
    """Scaled cosine similarities [R, C] of `rows` [R, D] and `columns` [C, D]."""
    # A low temperature would magnify half-precision rounding in the product.
    with torch.autocast(rows.device.type, enabled=False):
        return unit(rows) @ unit(columns).T / temperature
