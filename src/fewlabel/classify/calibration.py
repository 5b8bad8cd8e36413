"""Confidence that means something."""

import torch
from torch import Tensor


def inverse_temperature(logits: Tensor, truth: Tensor, *, images: int) -> float:
    """The factor on held-out `logits` [M, classes] that best tells when the top class is right.

    As in Platt's method, one right and one wrong answer are added to the `images`, so that a few
    labels that were all right do not give certainty.
    """
    right = (logits.argmax(dim=1) == truth).double()
    right = (images * right + 1) / (images + 2)
    best = logits.topk(2).values.double()
    margins = best[:, 0] - best[:, 1]
    usual = margins[margins.isfinite()].mean().clamp(min=1e-12)  # the logits may have any scale
    factors = torch.logspace(-1.5, 2, 141, dtype=torch.float64) / usual
    confidences = torch.stack([(factor * logits.double()).softmax(1).amax(1) for factor in factors])
    # The squared error, since under the log loss a single mislabelled image would decide it.
    errors = (confidences - right).square().mean(dim=1) + (confidences.mean(1) - right.mean()) ** 2
    return float(factors[errors.argmin()])
