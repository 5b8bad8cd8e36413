"""Fitting the alarm that tells a new kind of image."""

from dataclasses import replace

import torch
from torch import Tensor

from fewlabel.losses.numerics import eigenpairs, unit
from fewlabel.models.classifier import FALSE_ALARMS, Alarm, Classifier

_FEWEST_IMAGES, _ENOUGH_IMAGES, _FOLDS = 10, 3000, 5
_RIDGE = 0.05  # of the mean variance
_SAYS = (1.0, 1.0, 1.0)  # of the signals, once each has a spread of one


def with_alarm(classifier: Classifier, features: Tensor) -> Classifier:
    """Add an alarm that rings for `FALSE_ALARMS` of new images like `features` [N, D]."""
    features = features[:_ENOUGH_IMAGES]
    if len(features) < _FEWEST_IMAGES:
        return classifier
    fold, logits = torch.arange(len(features)) % _FOLDS, classifier.logits(features)
    signals = torch.cat(
        [
            _unweighted(features[fold != n]).signals(features[fold == n], logits[fold == n])
            for n in range(_FOLDS)
        ]
    )
    weights = torch.tensor(_SAYS) / signals.std(dim=0).clamp(
        min=1e-3 * signals.abs().amax(0) + 1e-9
    )
    edge = (signals @ weights).quantile(1 - FALSE_ALARMS, interpolation="higher")
    return replace(classifier, alarm=replace(_unweighted(features), weights=weights, edge=edge))


def _unweighted(features: Tensor) -> Alarm:
    centre = features.mean(dim=0)
    values, vectors = eigenpairs(torch.atleast_2d(features.T.cov()).double())
    whitening = vectors / (values.clamp(min=0) + _RIDGE * values.mean() + 1e-12).sqrt()
    return Alarm(centre, whitening.float(), unit(features - centre))
