"""Classification by weighted nearest neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fewlabel.losses.numerics import unit


def knn_votes(
    known: Tensor,  # [N, D]
    labels: Sequence[str],
    queries: Tensor,  # [M, D]
    *,
    k: int = 20,
    temperature: float = 0.07,
    chunk_similarities: int = 1 << 24,
    leave_own_out: bool = False,  # the queries are `known` itself
) -> Tensor:
    """Votes [M, classes] of each query's `k` cosine neighbours, by exp(similarity / temperature).

    The classes are in sorted order.
    """
    classes = sorted(set(labels))
    index = {name: number for number, name in enumerate(classes)}
    numbers = torch.tensor([index[label] for label in labels])
    known = unit(known)
    votes = queries.new_zeros(len(queries), len(classes))
    for own in torch.arange(len(queries)).split(max(1, chunk_similarities // len(known))):
        similarities = unit(queries[own]) @ known.T
        if leave_own_out:
            similarities.scatter_(1, own[:, None], -torch.inf)
        best, rows = similarities.topk(min(k, len(known)), dim=1)
        votes[own] = votes[own].scatter_add_(1, numbers[rows], (best / temperature).exp())
    return votes
