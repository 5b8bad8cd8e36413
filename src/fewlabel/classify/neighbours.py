"""Nearest neighbours, and classification by their weighted votes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fewlabel.losses.numerics import unit

_CHUNK_SIMILARITIES = 1 << 22
_GROUP = 16


def nearest(
    known: Tensor,  # [N, D]
    queries: Tensor | None = None,  # [M, D]; by default, each known row among the others
    *,
    k: int,
    chunk_similarities: int = _CHUNK_SIMILARITIES,
) -> tuple[Tensor, Tensor]:
    """The dot products and the rows [M, k] of the nearest, in order. Fewer if there are fewer."""
    asked = known if queries is None else queries
    k = min(k, len(known) - (queries is None))
    best, rows = known.new_empty(len(asked), k), torch.empty(len(asked), k, dtype=torch.int64)
    for own in torch.arange(len(asked)).split(max(1, chunk_similarities // len(known))):
        similarities = asked[own] @ known.T
        if queries is None:
            similarities.scatter_(1, own[:, None], -torch.inf)
        best[own], rows[own] = _largest(similarities, k)
    return best, rows


def _largest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`values.topk(k, dim=1)`, several times faster on a CPU.

    The k largest lie in the k groups of columns whose maxima are largest, and maxima are quick.
    """
    (M, N), groups = values.shape, values.shape[1] // _GROUP
    if k == 1:
        return values.max(dim=1, keepdim=True)
    if groups <= 4 * k:
        return values.topk(k, dim=1)
    whole, device = groups * _GROUP, values.device
    best = values[:, :whole].unflatten(1, (_GROUP, groups)).amax(dim=1).topk(k, dim=1).indices
    columns = (best[:, :, None] + torch.arange(0, whole, groups, device=device)).flatten(1)
    columns = torch.cat([columns, torch.arange(whole, N, device=device).expand(M, -1)], dim=1)
    largest, places = values.gather(1, columns).topk(k, dim=1)
    return largest, columns.gather(1, places)


def knn_votes(
    known: Tensor,  # [N, D]
    labels: Sequence[str],
    queries: Tensor,  # [M, D]
    *,
    k: int = 20,
    temperature: float = 0.07,
    chunk_similarities: int = _CHUNK_SIMILARITIES,
    leave_own_out: bool = False,  # the queries are `known` itself
) -> Tensor:
    """Votes [M, classes] of each query's `k` cosine neighbours, by exp(similarity / temperature).

    The classes are in sorted order.
    """
    classes = sorted(set(labels))
    index = {name: number for number, name in enumerate(classes)}
    numbers = torch.tensor([index[label] for label in labels])
    asked = None if leave_own_out else unit(queries)
    best, rows = nearest(unit(known), asked, k=k, chunk_similarities=chunk_similarities)
    votes = best.new_zeros(len(queries), len(classes))
    return votes.scatter_add_(1, numbers[rows], (best / temperature).exp())
