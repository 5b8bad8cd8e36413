"""MSN's objective. B images, V anchor views of each, K prototypes, D width."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fewlabel.losses.numerics import cosine_logits, prototype_use, sinkhorn


@dataclass(frozen=True)
class MSNLoss:
    cross_entropy: Tensor
    me_max: Tensor  # KL(mean anchor prediction, prior); for a uniform prior, log K - entropy
    use: dict[str, Tensor]  # of the prototypes by the anchors, for monitoring


@torch.no_grad()
def target_probabilities(
    targets: Tensor,  # [B, D]
    prototypes: Tensor,  # [K, D]
    *,
    temperature: float,
    sinkhorn_iterations: int,
    prior_exponent: float = 0.0,
) -> Tensor:
    """Sharpened assignments [B, K], balanced over the batch by Sinkhorn rounds."""
    log_p = cosine_logits(targets, prototypes, temperature=temperature).log_softmax(dim=1)
    return sinkhorn(log_p, sinkhorn_iterations, _log_prior(log_p, prior_exponent)).exp()


def msn_loss(
    anchors: Tensor,  # [V * B, D], view-major
    targets: Tensor,  # [B, K] from target_probabilities
    prototypes: Tensor,  # [K, D]
    *,
    temperature: float,
    prior_exponent: float = 0.0,
) -> MSNLoss:
    log_p = cosine_logits(anchors, prototypes, temperature=temperature).log_softmax(dim=1)
    cross_entropy = -(targets * log_p.view(-1, *targets.shape)).sum(-1).mean()
    log_mean = log_p.logsumexp(dim=0) - math.log(len(anchors))  # [K]
    me_max = (log_mean.exp() * (log_mean - _log_prior(log_p, prior_exponent))).sum()
    return MSNLoss(cross_entropy, me_max, prototype_use(log_p))


def _log_prior(like: Tensor, exponent: float) -> Tensor:
    """PMSN's power law: prototype k has a share in proportion to k ** -exponent."""
    ranks = torch.arange(1, like.shape[-1] + 1, dtype=like.dtype, device=like.device)
    return (-exponent * ranks.log()).log_softmax(dim=0)
