"""Classification by weighted nearest neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fewlabel.losses.numerics import unit


def knn_predict(
    known: Tensor,  # [N, D]
    labels: Sequence[str],
    queries: Tensor,  # [M, D]
    *,
    k: int = 20,
    temperature: float = 0.07,
    chunk_similarities: int = 1 << 24,
) -> list[str]:
    """Let each query's `k` cosine neighbours vote, with weight exp(similarity / temperature)."""
    classes = sorted(set(labels))
    index = {name: number for number, name in enumerate(classes)}
    numbers = torch.tensor([index[label] for label in labels])
    known = unit(known)
    winners = []
    for chunk in unit(queries).split(max(1, chunk_similarities // len(known))):
        similarity, rows = (chunk @ known.T).topk(min(k, len(known)), dim=1)
        votes = chunk.new_zeros(len(chunk), len(classes))
        votes.scatter_add_(1, numbers[rows], (similarity / temperature).exp())
        winners += votes.argmax(dim=1).tolist()
    return [classes[number] for number in winners]
