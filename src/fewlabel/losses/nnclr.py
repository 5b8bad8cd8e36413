"""NNCLR's objective. B images, Q support entries, D width."""

import torch
from torch import Tensor

from fewlabel.losses.numerics import cosine_logits, unit


@torch.no_grad()
def nearest(queries: Tensor, support: Tensor) -> Tensor:
    """For each of `queries` [B, D], the closest row of the unit-length `support` [Q, D]."""
    with torch.autocast(queries.device.type, enabled=False):
        return (unit(queries) @ support.T).argmax(dim=1)


def neighbour_loss(
    neighbours: Tensor,  # [B, D] support entries nearest to one view
    predictions: Tensor,  # [B, D] from the other view
    *,
    temperature: float,
    column_term: bool,
) -> Tensor:
    """Mean cost of picking each neighbour's own prediction and, by columns, the reverse."""
    logits = cosine_logits(neighbours.detach(), predictions, temperature=temperature)  # [B, B]
    by_rows = -logits.log_softmax(dim=1).diagonal().mean()
    if not column_term:
        return by_rows
    return (by_rows - logits.log_softmax(dim=0).diagonal().mean()) / 2
