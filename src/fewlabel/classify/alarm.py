"""Fitting the alarm that tells a new kind of image. N images, D width, C classes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from scipy.special import stdtrit
from torch import Tensor

from fewlabel.models.classifier import (
    FALSE_ALARMS,
    Alarm,
    Classifier,
    NoveltyAlarm,
    on_log_scale,
)

_FEWEST_IMAGES = 10  # in any mean that is saved, so that none stands for one image
_ENOUGH_IMAGES = 2000
_RIDGE = 0.1  # of the mean variance
_WITHIN_RIDGE = 2.0
_ROUNDING = 1e-3
_PATCHES_OFFSET = 0.5  # standard deviations by which patches count for more: most faults are small
_ENOUGH_FOR_A_QUANTILE = 100  # images; the tail of fewer is taken to be Gaussian
_SUSPECT, _MOST_SUSPECTS = 4.5, 0.1  # standard deviations above the median; a share of the labels
_MEDIAN_TO_DEVIATION = 1.4826  # of a Gaussian's absolute deviations
_LEAST_SPREAD = 0.01  # of a distance's logarithm


def with_alarm(
    classifier: Classifier,
    features: Tensor,
    *,
    directions: int | None = None,
    measured: Tensor | None = None,
    ignored: Sequence[int] = (),
) -> Classifier:
    """Add an alarm that rings for `FALSE_ALARMS` of new images like `features` [N, D].

    It is smaller if it measures distances along only so many `directions`.
    The distance from a class is in the features that are `measured` [D], or else in all.
    The `ignored` columns take no part. A network that was trained on these images gives them
    other features than it gives new ones, so its columns would set off the alarm too often.
    """
    features = features[:_ENOUGH_IMAGES]
    if len(features) < _FEWEST_IMAGES:
        return classifier
    # The classifier is surer of the images that it learnt from than of new ones. So the alarm has
    # a regression of its own, and is set on what each image would get if it had been left out.
    in_class = _memberships(classifier.logits(features).argmax(dim=1))
    centre = features.mean(dim=0)
    is_used = torch.ones(len(centre), dtype=torch.bool)
    is_used[list(ignored)] = False
    whitening, whitened = _whiten((features - centre)[:, is_used], directions)
    whitening = torch.zeros(len(centre), whitening.shape[1]).index_put_((is_used,), whitening)
    means = in_class.T @ whitened / in_class.sum(dim=0)[:, None]
    measured = is_used if measured is None else measured & is_used
    matrix, centres, distances = _within_classes(
        features[:, measured] - centre[measured], in_class, directions
    )
    within = torch.zeros(len(centre), matrix.shape[1]).index_put_((measured,), matrix)
    signals = torch.stack([distances, left_out_misfit(whitened, in_class)], dim=1)
    spread = signals.std(dim=0).clamp(min=1e-3 * signals.abs().amax(dim=0) + 1e-9)
    usual, edge = signals.mean(dim=0), torch.tensor(0.0)
    alarm = Alarm(centre, whitening, means, usual, spread, edge, None, within, centres)
    edge = alarm.strangeness(signals).quantile(1 - FALSE_ALARMS, interpolation="higher")
    return replace(classifier, alarm=replace(alarm, edge=edge + _ROUNDING))


def alarm_for_one_class(
    features: Tensor, folds: Tensor, *, direct: int
) -> tuple[NoveltyAlarm, list[tuple[int, float]]]:
    """An alarm for images unlike `features` [N, D], and the rows that hardly belong among them.

    Rows of the same `folds` [N] are held out together. The last `direct` features are distances
    that were found in that way. Each suspect row comes with the chance that it is anomalous.
    """
    whole, others = features.tensor_split([features.shape[1] - direct], dim=1)

    def signals_from(is_used: Tensor) -> Tensor:
        return on_log_scale(torch.column_stack([held_out_distances(whole, folds, is_used), others]))

    signals = signals_from(torch.ones(len(whole), dtype=torch.bool))
    above = signals - signals.median(dim=0).values
    spread = (_MEDIAN_TO_DEVIATION * above.abs().median(dim=0).values).clamp(min=_LEAST_SPREAD)
    oddness = (above / spread).amax(dim=1)
    is_used = oddness <= max(
        _SUSPECT, float(oddness.quantile(1 - _MOST_SUSPECTS, interpolation="higher"))
    )
    if not is_used.all():
        # One anomaly among the labels would teach its kind as normal, and raise the threshold.
        # Since it may be normal after all, it still counts as the strangest of the others does.
        signals = signals_from(is_used)
        signals = signals.minimum(signals[is_used].amax(dim=0))
    centre, spread = whole[is_used].mean(dim=0), signals.std(dim=0).clamp(min=_LEAST_SPREAD)
    usual = signals.mean(dim=0) + spread * torch.tensor([_PATCHES_OFFSET * direct, *[0] * direct])
    whitening = _whiten(whole[is_used] - centre, None)[0]
    alarm = NoveltyAlarm(centre, whitening, torch.zeros(0), usual, spread, torch.tensor(0.0))
    rows = [row for row in oddness.argsort(descending=True).tolist() if not is_used[row]]
    suspects = [(row, float((oddness[row] - _SUSPECT).sigmoid())) for row in rows]
    return replace(alarm, edge=_upper_bound(alarm.strangeness(signals)) + _ROUNDING), suspects


def _upper_bound(scores: Tensor) -> Tensor:
    """What `FALSE_ALARMS` of new scores exceed."""
    if (count := len(scores)) >= _ENOUGH_FOR_A_QUANTILE:
        return scores.quantile(1 - FALSE_ALARMS, interpolation="higher")
    # Student's prediction interval varies less than the greatest of a few scores.
    margin = float(stdtrit(count - 1, 1 - FALSE_ALARMS)) * (1 + 1 / count) ** 0.5
    return scores.mean() + margin * scores.std()


def held_out_distances(features: Tensor, folds: Tensor, is_used: Tensor) -> Tensor:
    """Each row's length [N], if whitened as by `_whiten` with the used rows of the other folds.

    Woodbury's identity turns the inverse of [D, D] into one of [N, N].
    """
    found = torch.zeros(len(features), dtype=torch.float64)
    for fold in folds.unique():
        is_held = folds == fold
        centred = features.double() - features[is_used & ~is_held].double().mean(dim=0)
        rest, held = centred[is_used & ~is_held], centred[is_held]
        ridge = _RIDGE * rest.square().mean() + 1e-12
        products, gram = rest @ held.T, rest @ rest.T + len(rest) * ridge * torch.eye(len(rest))
        explained = (products * torch.linalg.solve(gram, products)).sum(dim=0)
        found[is_held] = (held.square().sum(dim=1) - explained) / ridge
    return found.clamp(min=0).sqrt().float()


def _memberships(classes: Tensor) -> Tensor:
    """One-hot rows [N, C] for class numbers [N]. The smallest classes count as one together."""
    _, classes, counts = classes.unique(return_inverse=True, return_counts=True)
    counts, order = counts.sort(stable=True)
    # The rare ones and, if they are still too few, the next smallest.
    is_pooled = (counts < _FEWEST_IMAGES) | (counts.cumsum(dim=0) - counts < _FEWEST_IMAGES)
    groups = (~is_pooled).cumsum(dim=0)[order.argsort()]
    return F.one_hot(groups[classes]).float()


def _within_classes(
    rows: Tensor, in_class: Tensor, directions: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """A matrix that whitens what varies within a class, the classes' whitened means, and each
    row's distance [N] from the nearest of those if it were left out, as in `left_out_misfit`."""
    sizes = in_class.sum(dim=0)
    means = in_class.T @ rows / sizes[:, None]
    matrix, residuals = _whiten(rows - in_class @ means, directions, _WITHIN_RIDGE)
    centres, growth = means @ matrix, (in_class @ (sizes / (sizes - 1)))[:, None]
    whitened, share = residuals + in_class @ centres, growth / len(rows)
    along = (whitened * residuals).sum(dim=1, keepdim=True) - residuals @ centres.T
    stretch = share / (1 - share * residuals.square().sum(dim=1, keepdim=True)).clamp(min=1e-6)
    distances = (torch.cdist(whitened, centres) ** 2 + stretch * along**2).sqrt()
    return matrix, centres, (distances * growth**in_class).amin(dim=1)


def _whiten(
    centred: Tensor, directions: int | None, ridge: float = _RIDGE
) -> tuple[Tensor, Tensor]:
    """The whitening matrix [D, D], or [D, directions] in a random subspace, and the whitened rows.

    The principal components would fit these images better than new ones, and so bias the alarm.
    """
    basis = torch.eye(centred.shape[1])
    if directions and directions < len(basis):
        drawn = torch.randn(len(basis), directions, generator=torch.Generator().manual_seed(0))
        basis = torch.linalg.qr(drawn).Q
        centred = centred @ basis
    covariance = (centred.T @ centred / len(centred)).double()
    covariance.diagonal().add_(ridge * covariance.diag().mean() + 1e-12)
    root = torch.linalg.cholesky(covariance).T.float()
    divide = partial(torch.linalg.solve_triangular, root, upper=True, left=False)
    return divide(basis).contiguous(), divide(centred)


def left_out_misfit(whitened: Tensor, in_class: Tensor) -> Tensor:
    """Each image's last signal [N], from the other images. `in_class` [N, C] is one-hot.

    Leaving an image out moves the centre and its class's mean away from it, and takes one term
    from the covariance, whose inverse then follows from the Sherman-Morrison formula.
    """
    whitened, in_class, share = whitened.double(), in_class.double(), 1 / (len(whitened) - 1)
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
    return -scores.masked_fill(others == 0, -torch.inf).amax(dim=1).float()
