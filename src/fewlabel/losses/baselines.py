"""The objectives of the papers' baselines. B images, V views, K prototypes, Q queue, D width."""

import torch
from torch import Tensor

from fewlabel.losses.numerics import cosine_logits, sinkhorn, unit, widened
from fewlabel.runtime.hardware import send


def moco_loss(queries: Tensor, keys: Tensor, queue: Tensor, *, temperature: float) -> Tensor:
    """Mean cost of picking each of `queries` [B, D] its own key, against `queue` [Q, D]."""
    own = (unit(queries) * unit(keys.detach())).sum(dim=1, keepdim=True) / temperature
    logits = torch.cat([own, cosine_logits(queries, queue, temperature=temperature)], dim=1)
    return -logits.log_softmax(dim=1)[:, 0].mean()


def byol_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """Mean squared distance between the directions of two sets of rows [B, D]."""
    return (unit(predictions) - unit(targets.detach())).square().sum(dim=1).mean()


def swapped_loss(targets: Tensor, logits: Tensor) -> Tensor:
    """Mean cost of each view's `logits` [V, B, K] predicting the other views' `targets`.

    `targets` [T, B, K] are probabilities for the first T views.
    """
    log_p, targets = logits.log_softmax(dim=-1), targets.detach()
    # The sum over all pairs of views, less each view paired with itself.
    every = (targets.sum(dim=0) * log_p.sum(dim=0)).sum()
    own = (targets * log_p[: len(targets)]).sum()
    return (own - every) / (len(targets) * (len(logits) - 1) * logits.shape[1])


def swav_loss(scores: Tensor, *, temperature: float, epsilon: float, iterations: int) -> Tensor:
    """`scores` [V, B, K] are cosines to the prototypes; the first two views give the codes."""
    codes = [sinkhorn(view / epsilon, iterations).exp() for view in scores[:2].detach()]
    return swapped_loss(torch.stack(codes), scores / temperature)


def centred_targets(scores: Tensor, centre: Tensor, *, temperature: float) -> Tensor:
    """DINO's teacher probabilities [..., K]."""
    return ((scores - centre) / temperature).softmax(dim=-1)


def patch_loss(targets: Tensor, logits: Tensor, hidden: Tensor) -> Tensor:
    """iBOT's mean cost [B] on each image's hidden patches [M, K]; zero where it has none.

    `hidden` [B, N], on the CPU, marks them in row-major order.
    """
    costs = -(targets.detach() * logits.log_softmax(dim=1)).sum(dim=1)
    return sum_by_image(costs, hidden) / send(hidden.sum(dim=1).clamp(min=1), costs.device)


def sum_by_image(values: Tensor, hidden: Tensor) -> Tensor:
    """From a row for each hidden patch [M, ...] to one for each image [B, ...]."""
    images = send(hidden.nonzero()[:, 0], values.device)
    return values.new_zeros(len(hidden), *values.shape[1:]).index_add(0, images, values)


def reconstruction_loss(predicted: Tensor, patches: Tensor, *, normalise: bool) -> Tensor:
    """MAE's mean squared error [B] on each image's removed `patches` [B, M, pixels]."""
    if normalise:
        variance, mean = torch.var_mean(patches, dim=-1, keepdim=True)
        patches = (patches - mean) / (variance + 1e-6).sqrt()
    return (widened(predicted) - patches).square().mean(dim=(1, 2))
