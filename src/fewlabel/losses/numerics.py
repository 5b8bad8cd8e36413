"""Similarities and balancing that stay accurate under mixed precision."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor


def full_precision(like: Tensor) -> AbstractContextManager[object]:
    """Turn autocast off on this tensor's device. Costs are counted on one that has none."""
    return nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def unit(vectors: Tensor) -> Tensor:
    """Rows scaled to length one, in at least float32."""
    return F.normalize(widened(vectors), dim=-1)


def cosine_logits(rows: Tensor, columns: Tensor, *, temperature: float) -> Tensor:
    """Scaled cosine similarities [R, C] of `rows` [R, D] and `columns` [C, D]."""
    # A low temperature would magnify half-precision rounding in the product.
    with full_precision(rows):
        return unit(rows) @ unit(columns).T / temperature


def sinkhorn(scores: Tensor, iterations: int, log_prior: Tensor | float = 0.0) -> Tensor:
    """Balance `scores` [B, K]: prototypes' totals follow the prior, then each image's is one.

    Logarithms in and out: at a low temperature a whole column can underflow to zero.
    """
    for _ in range(iterations):
        scores = (scores.log_softmax(dim=0) + log_prior).log_softmax(dim=1)
    return scores


@torch.no_grad()
def prototype_use(log_p: Tensor) -> dict[str, Tensor]:
    """From views' log-probabilities [M, K], how many prototypes they share, and how they differ."""
    p = log_p.exp()
    of_each, of_mean = -(p * log_p).sum(dim=1).mean(), torch.special.entr(p.mean(dim=0)).sum()
    return {"prototypes_used": of_mean.exp(), "prototype_information": of_mean - of_each}


def ridge(inputs: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """The weights [D, C] from `inputs` [N, D] to `targets` [N, C], by the smaller system."""
    N, D = inputs.shape
    if N < D:
        return inputs.T @ torch.linalg.solve(inputs @ inputs.T + penalty * torch.eye(N), targets)
    return torch.linalg.solve(inputs.T @ inputs + penalty * torch.eye(D), inputs.T @ targets)


def eigenpairs(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues [D], smallest first, and their vectors as columns [D, D]."""
    try:
        values, vectors = torch.linalg.eigh(covariance)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        # With many constant features, LAPACK's values underflow and it does not converge. Adding
        # a multiple of the identity lifts them all alike, and leaves the vectors.
        lift = covariance.diagonal().mean() + 1e-12
        values, vectors = torch.linalg.eigh(covariance + torch.diag(lift.expand(len(covariance))))
        values = values - lift
    return values, vectors


def with_fixed_signs(directions: Tensor) -> Tensor:
    """Eigenvectors [D, K], whose signs are otherwise arbitrary and differ between machines."""
    return directions * directions.gather(0, directions.abs().argmax(dim=0, keepdim=True)).sign()
