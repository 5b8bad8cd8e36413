"""From scores to answers: a probability for each class, and the least at which it is given."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

# The spreads of the priors: on the slope and offset that all classes share, and on each one's own.
_SHARED_SPREAD, _SLOPE_SPREAD, _OFFSET_SPREAD = 3.0, 0.15, 0.3
_LEAST_SLOPE = 0.05  # so that calibration never reverses a class's order
_LEAST_THRESHOLD = 0.25  # the best F1 of a class that cannot be found is had by always giving it


def platt_scaling(logits: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """A slope and an offset [C] that calibrate held-out `logits` [L, C].

    The classes share them, and each departs from that only as far as its own labels bear out.
    """
    from sklearn.linear_model import LogisticRegression  # which takes seconds

    rows, classes = logits.isfinite().nonzero().unbind(1)
    scores, targets, C = logits[rows, classes].numpy(), truth[rows, classes], logits.shape[1]
    if targets.all() or not targets.any():
        return torch.ones(C), torch.zeros(C)
    own = sparse.csr_array(sparse.identity(C))[classes.numpy()]
    inputs = [
        sparse.csr_array(_SHARED_SPREAD * np.stack([scores, np.ones_like(scores)], axis=1)),
        _SLOPE_SPREAD * own.multiply(scores[:, None]),
        _OFFSET_SPREAD * own,
    ]
    solver = LogisticRegression(fit_intercept=False, solver="newton-cg")
    found = solver.fit(sparse.hstack(inputs, format="csr"), targets.numpy()).coef_[0]
    shared, slopes, offsets = torch.from_numpy(found).float().split([2, C, C])
    slope = _SHARED_SPREAD * shared[0] + _SLOPE_SPREAD * slopes
    return slope.clamp(min=_LEAST_SLOPE), _SHARED_SPREAD * shared[1] + _OFFSET_SPREAD * offsets


def best_thresholds(probabilities: Tensor) -> Tensor:
    """For each class [C], the one with the best expected F1 on images with these [N, C].

    With calibrated probabilities that is half of the best F1. It reads no label, so a class with
    two of them gets as steady a threshold as one with twenty.
    """
    ordered = probabilities.sort(dim=0, descending=True).values
    given = torch.arange(1, len(ordered) + 1)[:, None]
    halves = ordered.cumsum(dim=0) / (given + ordered.sum(dim=0))
    return halves.amax(dim=0).clamp(min=_LEAST_THRESHOLD)
