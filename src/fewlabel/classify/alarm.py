"""Fitting the alarm that tells a new kind of image."""

from dataclasses import replace

import torch
from torch import Tensor

from fewlabel.losses.numerics import unit
from fewlabel.models.classifier import FALSE_ALARMS, Alarm, Classifier

_FEWEST_IMAGES, _ENOUGH_IMAGES, _FOLDS = 10, 3000, 5
_RIDGE = 0.1  # of the mean variance
# Of the signals, in spreads. The first is the steadiest across collections, and the second the
# weakest. They were chosen on held-out training images of the six development collections.
_HEAD_STARTS = (1.0, -2.0, 0.0)
_ROUNDING = 1e-3


def with_alarm(
    classifier: Classifier, features: Tensor, *, directions: int | None = None
) -> Classifier:
    """Add an alarm that rings for `FALSE_ALARMS` of new images like `features` [N, D].

    It is smaller if it measures distances along only so many of the main `directions`.
    """
    features = features[:_ENOUGH_IMAGES]
    if len(features) < _FEWEST_IMAGES:
        return classifier
    # The classifier is surer of the images that it learnt from than of new ones. So the alarm has
    # a regression of its own, and is set on images that were held out from all its parts.
    guesses = classifier.logits(features).argmax(dim=1)
    folds = (torch.arange(len(features)) % _FOLDS == number for number in range(_FOLDS))
    signals = torch.cat(
        [
            _unset(features[~held], guesses[~held], directions).signals(features[held])
            for held in folds
        ]
    )
    spread = signals.std(dim=0).clamp(min=1e-3 * signals.abs().amax(dim=0) + 1e-9)
    usual = signals.mean(dim=0) - spread * torch.tensor(_HEAD_STARTS)
    alarm = replace(_unset(features, guesses, directions), usual=usual, spread=spread)
    edge = alarm.strangeness(signals).quantile(1 - FALSE_ALARMS, interpolation="higher")
    return replace(classifier, alarm=replace(alarm, edge=edge + _ROUNDING))


def _unset(features: Tensor, guesses: Tensor, directions: int | None) -> Alarm:
    centred = features - (centre := features.mean(dim=0))
    covariance, identity = (centred.T @ centred / len(centred)).double(), torch.eye(len(centre))
    covariance += (_RIDGE * covariance.diag().mean() + 1e-12) * identity
    if directions:
        values, vectors = torch.linalg.eigh(covariance.float())
        whitening = (vectors / values.sqrt())[:, -directions:].contiguous()
    else:
        root = torch.linalg.cholesky(covariance)
        whitening = torch.linalg.solve_triangular(root.T.float(), identity, upper=True)
    means = torch.stack([centred[guesses == own].mean(dim=0) for own in guesses.unique()])
    return Alarm(centre, whitening, unit(centred), means @ whitening)
