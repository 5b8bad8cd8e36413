"""Fitting the alarm that tells a new kind of image. N images, D width, C classes."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.losses.numerics import unit
from fewlabel.models.classifier import ALARM_NEIGHBOURS, FALSE_ALARMS, Alarm, Classifier

_FEWEST_IMAGES, _ENOUGH_IMAGES = 10, 3000
_RIDGE = 0.1  # of the mean variance
# Added to each of `Alarm.signals`, in standard deviations, to make it count for more or less.
# The distance from the centre is the steadiest across collections, and that from the nearest images
# the weakest. They were chosen on held-out training images of the six development collections.
_SIGNAL_OFFSETS = (1.0, -2.0, 0.0)
_ROUNDING = 1e-3


def with_alarm(
    classifier: Classifier, features: Tensor, *, directions: int | None = None
) -> Classifier:
    """Add an alarm that rings for `FALSE_ALARMS` of new images like `features` [N, D].

    It is smaller if it measures distances along only so many `directions`.
    """
    features = features[:_ENOUGH_IMAGES]
    if len(features) < _FEWEST_IMAGES:
        return classifier
    # The classifier is surer of the images that it learnt from than of new ones. So the alarm has
    # a regression of its own, and is set on what each image would get if it had been left out.
    guesses = classifier.logits(features).argmax(dim=1).unique(return_inverse=True)[1]
    in_class, centre = F.one_hot(guesses).float(), features.mean(dim=0)
    centred = features - centre
    whitening = _whitening(centred, directions)
    known, whitened = unit(centred), centred @ whitening
    means = in_class.T @ whitened / in_class.sum(dim=0)[:, None]
    signals = left_out_signals(known, whitened, in_class)
    spread = signals.std(dim=0).clamp(min=1e-3 * signals.abs().amax(dim=0) + 1e-9)
    usual = signals.mean(dim=0) - spread * torch.tensor(_SIGNAL_OFFSETS)
    alarm = Alarm(centre, whitening, known, means, usual, spread, edge=torch.tensor(0.0))
    edge = alarm.strangeness(signals).quantile(1 - FALSE_ALARMS, interpolation="higher")
    return replace(classifier, alarm=replace(alarm, edge=edge + _ROUNDING))


def _whitening(centred: Tensor, directions: int | None) -> Tensor:
    """The whitening matrix [D, D], or [D, directions] within a random subspace.

    The principal components would fit these images better than new ones, and so bias the alarm.
    """
    basis = torch.eye(centred.shape[1])
    if directions and directions < len(basis):
        drawn = torch.randn(len(basis), directions, generator=torch.Generator().manual_seed(0))
        basis = torch.linalg.qr(drawn).Q
        centred = centred @ basis
    covariance = (centred.T @ centred / len(centred)).double()
    covariance.diagonal().add_(_RIDGE * covariance.diag().mean() + 1e-12)
    root = torch.linalg.cholesky(covariance).T.float()
    return torch.linalg.solve_triangular(root, basis, upper=True, left=False).contiguous()


def left_out_signals(known: Tensor, whitened: Tensor, in_class: Tensor) -> Tensor:
    """Each image's `Alarm.signals` [N, 3] from the other images.

    `known` [N, D] has the centred features at length one, and `in_class` [N, C] is one-hot.
    Leaving an image out moves the centre and its class's mean away from it, and takes one term
    from the covariance, whose inverse then follows from the Sherman-Morrison formula.
    """
    similarities = (known @ known.T).fill_diagonal_(-1)
    nearest = similarities.topk(ALARM_NEIGHBOURS).values.mean(dim=1)

    whitened, in_class, share = whitened.double(), in_class.double(), 1 / (len(known) - 1)
    sums, others = in_class.T @ whitened, in_class.sum(dim=0) - in_class
    squares, products = whitened.square().sum(dim=1, keepdim=True), whitened @ sums.T
    # Without the image, a class's mean is `of_sum * sums + of_image * whitened`.
    of_sum = 1 / others.clamp(min=1)
    of_image = share - in_class * of_sum
    along = of_sum * products + of_image * squares
    mean_squares = of_sum**2 * sums.square().sum(dim=1) + of_image * (of_sum * products + along)
    # How much the inverse covariance grows along the image, once it is left out.
    stretch = 1 / (1 - share * squares).clamp(min=1e-6)
    scores = (1 + (1 + share) * stretch * along) / (1 + mean_squares + share * stretch * along**2)
    best = scores.masked_fill(others == 0, -torch.inf).amax(dim=1)
    distances = (1 + share) * (stretch * squares).sqrt()[:, 0]
    return torch.stack([distances.float(), -nearest, -best.float()], dim=1)
