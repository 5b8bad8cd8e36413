"""MSN's objective. B images, V anchor views of each, K prototypes, D width."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fewlabel.losses.numerics import cosine_logits


@dataclass(frozen=True)
class MSNLoss:
    cross_entropy: Tensor
    me_max: Tensor  # log K - H(mean anchor prediction): zero when prototypes are used evenly
    anchor_entropy: Tensor  # for monitoring; no gradient


@torch.no_grad()
def target_probabilities(
    targets: Tensor,  # [B, D]
    prototypes: Tensor,  # [K, D]
    *,
    temperature: float,
    sinkhorn_iterations: int,
) -> Tensor:
    """Sharpened assignments [B, K], balanced over the batch by Sinkhorn rounds."""
    # Logarithms throughout: at this temperature a whole column can underflow to zero.
    log_p = cosine_logits(targets, prototypes, temperature=temperature).log_softmax(dim=1)
    for _ in range(sinkhorn_iterations):
        # Equal totals for the prototypes, then a total of one for each image.
        log_p = log_p.log_softmax(dim=0).log_softmax(dim=1)
    return log_p.exp()


def msn_loss(
    anchors: Tensor,  # [V * B, D], view-major
    targets: Tensor,  # [B, K] from target_probabilities
    prototypes: Tensor,  # [K, D]
    *,
    temperature: float,
) -> MSNLoss:
    log_p = cosine_logits(anchors, prototypes, temperature=temperature).log_softmax(dim=1)
    cross_entropy = -(targets * log_p.view(-1, *targets.shape)).sum(-1).mean()
    log_mean = log_p.logsumexp(dim=0) - math.log(len(anchors))  # [K]
    me_max = (log_mean.exp() * log_mean).sum() + math.log(len(prototypes))
    with torch.no_grad():
        anchor_entropy = -(log_p.exp() * log_p).sum(-1).mean()
    return MSNLoss(cross_entropy, me_max, anchor_entropy)
