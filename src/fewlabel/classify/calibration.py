"""Confidence that means something, and telling when an image is like none that was learnt from."""

from dataclasses import replace

import torch
from torch import Tensor

from fewlabel.losses.numerics import eigenpairs
from fewlabel.models.classifier import Alarm, Classifier

_FEWEST_IMAGES, _ENOUGH_IMAGES, _FOLDS = 10, 4000, 5
_RIDGE = 0.05  # of the mean variance
_FALSE_ALARMS = 0.02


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


def with_alarm(classifier: Classifier, features: Tensor) -> Classifier:
    """Add a Mahalanobis distance that is over one for 2% of new images like `features` [N, D]."""
    features = features[:_ENOUGH_IMAGES].double()
    if len(features) < _FEWEST_IMAGES:
        return classifier
    held_out = []
    for fold in range(_FOLDS):
        held = torch.arange(len(features)) % _FOLDS == fold
        centre, whitening = _whitening(features[~held])
        held_out.append(((features[held] - centre) @ whitening).norm(dim=1))
    edge = torch.cat(held_out).quantile(1 - _FALSE_ALARMS, interpolation="higher").clamp(min=1e-6)
    centre, whitening = _whitening(features)
    return replace(classifier, alarm=Alarm(centre.float(), (whitening / edge).float()))


def _whitening(features: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = eigenpairs(torch.atleast_2d(features.T.cov()))
    return features.mean(dim=0), vectors / (
        values.clamp(min=0) + _RIDGE * values.mean() + 1e-12
    ).sqrt()


def calibration_error(confidences: Tensor, right: Tensor, *, bins: int = 15) -> float:
    """The expected gap between confidence and accuracy, over bins of equal width."""
    own = (confidences * bins).long().clamp(max=bins - 1)
    gaps = torch.zeros(bins).index_add_(0, own, confidences - right.float())
    return float(gaps.abs().sum() / len(right))
