"""NNCLR's objective, of which SimCLR's is a case. B images, Q support entries, D width."""

import torch
from torch import Tensor

from fewlabel.losses.numerics import cosine_logits, full_precision, unit


@torch.no_grad()
def similarities(queries: Tensor, support: Tensor) -> Tensor:
    """Cosines [B, Q] between `queries` [B, D] and the unit-length `support` [Q, D]."""
    with full_precision(queries):
        return unit(queries) @ support.T


def neighbour_loss(
    positives: Tensor,  # [B, D] support entries nearest to one view, or that view itself
    predictions: Tensor,  # [B, D] from the other view
    *,
    temperature: float,
    column_term: bool,
    same_view_negatives: bool = False,
) -> Tensor:
    """Mean cost of picking each positive's own prediction and, by columns, the reverse."""

    def cost(logits: Tensor, choosers: Tensor) -> Tensor:
        if same_view_negatives:
            others = cosine_logits(choosers, choosers, temperature=temperature)
            own = torch.eye(len(others), dtype=torch.bool, device=others.device)
            logits = torch.cat([logits, others.masked_fill(own, -torch.inf)], dim=1)
        return -logits.log_softmax(dim=1).diagonal().mean()

    logits = cosine_logits(positives, predictions, temperature=temperature)  # [B, B]
    by_rows = cost(logits, positives)
    return (by_rows + cost(logits.T, predictions)) / 2 if column_term else by_rows
