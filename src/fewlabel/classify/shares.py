"""Each class's share of a collection, and a model's accuracy on it, corrected by a small sample.

This is prediction-powered inference, in the form of survey sampling's regression estimator: the
model's probabilities are averaged over all the images, and the sample measures how far off they
are. Samples are drawn, and weighted, within strata of the model's uncertainty. So a plain random
sample and one from `rows_to_audit` are read alike.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import bdtr, bdtrc
from torch import Tensor

from fewlabel.models.classifier import Answers
from fewlabel.results import Z_95, Estimate, Share

_STRATA = 4
_LEAST_SPREAD = 0.25  # added to each image's, since a model can be sure and wrong
_SHRINKAGE = 2.0  # in labels: how firmly each predicted class's probabilities are believed
_UNSEEN_ERRORS = 0.5  # that the intervals allow for, beyond those in the sample
_PRIOR_RIGHT, _PRIOR_WRONG = 1.0, 1.0  # answers, added to those for each class's labels
_FALSE_REFUSALS = 0.001  # the most, among samples that are random
_DRAWS, _ROUNDS, _MOST_CELLS = 400, 40, 1 << 22


def rows_to_audit(probabilities: Tensor, count: int, *, seed: int) -> list[int]:
    """A random sample that favours uncertain images, and is spread over the predicted classes."""
    generator = torch.Generator().manual_seed(seed)
    strata, guesses = _strata(probabilities), probabilities.argmax(dim=1)
    rows, left = [], min(count, len(strata))
    for done, stratum in enumerate(strata.bincount(minlength=_STRATA).argsort().tolist()):
        inside = (strata == stratum).nonzero()[:, 0]
        inside = inside[torch.randperm(len(inside), generator=generator)]
        inside = inside[guesses[inside].argsort(stable=True)]
        if size := min(len(inside), left // (_STRATA - done)):
            start = torch.randint(len(inside), (), generator=generator)
            rows += inside[(start + torch.arange(size) * len(inside)) // size].tolist()
            left -= size
    # Shuffled, so that a file that is only partly filled in is still such a sample.
    return [rows[at] for at in torch.randperm(len(rows), generator=generator).tolist()]


def unevenly_drawn(probabilities: Tensor, sampled: Tensor) -> int | None:
    """A predicted class that has too many or too few images in the sample for chance, if any.

    Leaning towards uncertain images, as `rows_to_audit` does, is allowed for.
    """
    strata, size = _strata(probabilities), int(sampled.sum())
    given = F.one_hot(probabilities.argmax(dim=1), probabilities.shape[1]).double()
    drawn = strata[sampled].bincount(minlength=_STRATA) / strata.bincount(minlength=_STRATA)
    shares = (drawn[strata].double() @ given / size).clamp(0, 1).numpy()
    counts = given[sampled].sum(dim=0).numpy()
    chances = np.minimum(bdtr(counts, size, shares), bdtrc(counts - 1, size, shares))
    return int(chances.argmin()) if 2 * len(chances) * chances.min() < _FALSE_REFUSALS else None


def from_sample(
    probabilities: Tensor,  # [N, classes]; zero for a class that the model lacks
    truth: Tensor,  # [N] class numbers; -1 where there is no label
    sampled: Tensor,  # [N] whether the label is the sample's; others speak only for themselves
    sizes: Tensor | None = None,  # [N] how much each image counts, if not all alike
) -> tuple[list[Share], Estimate]:
    """The classes' shares, and the accuracy."""
    probabilities, rows = probabilities.double(), (truth >= 0).nonzero()[:, 0]
    weight, unseen = _design_weights(probabilities, truth, sampled)
    sizes = _relative(sizes, len(truth))[:, None]
    weight = weight * sizes[rows, 0]
    confidence, guesses = probabilities.max(dim=1)
    expected = torch.cat([probabilities, confidence[:, None]], dim=1)
    found = [F.one_hot(truth[rows], probabilities.shape[1]), (guesses == truth)[rows, None]]
    errors = torch.cat(found, dim=1) - expected[rows]

    # A ridge regression of the errors on the probabilities learns which classes are confused.
    inputs, say = probabilities[rows], weight * unseen
    ridge = (_SHRINKAGE * say.sum() / sampled.sum().clamp(min=1) + 1e-12) * torch.eye(len(inputs.T))
    solver = torch.linalg.solve(inputs.T * say @ inputs + ridge, inputs.T * say)
    weight = weight + ((sizes * probabilities).mean(dim=0) - weight @ inputs) @ solver
    leverage = (inputs * solver.T).sum(dim=1, keepdim=True)
    residuals = (errors - inputs @ (solver @ errors)) / (1 - leverage)  # each as if left out

    means = (sizes * expected).mean(dim=0) + weight @ errors
    squares = weight.square() * unseen
    variances = squares @ residuals.square() + _UNSEEN_ERRORS * squares.max()
    radii = (Z_95 * variances.sqrt()).tolist()
    shares = means[:-1].clamp(min=0) / means[:-1].clamp(min=0).sum()
    return (
        [Share(*_around(*pair)) for pair in zip(shares.tolist(), radii[:-1], strict=True)],
        Estimate(*_around(float(means[-1].clamp(0, 1)), radii[-1])),
    )


def from_predictions(
    probabilities: Tensor, held_out: Answers | None, sizes: Tensor | None = None
) -> list[Share]:
    """The shares that the model gives, with room for the errors that it made on its own labels.

    Each draw takes a confusion matrix that those errors allow, and finds the true shares that
    would give these predictions under it.
    """
    classes = probabilities.shape[1]
    sizes = _relative(sizes, len(probabilities))
    counted = probabilities.argmax(dim=1).bincount(sizes, minlength=classes) / len(probabilities)
    if held_out is None:
        return [Share(share, 0.0, 1.0) for share in counted.tolist()]
    cells = held_out.truth * classes + held_out.predicted
    once = 1 / held_out.group.bincount()[held_out.group].double()
    seen = cells.bincount(once, minlength=classes**2).view(classes, classes)
    others = (counted + 1 / classes) * (1 - torch.eye(classes))
    prior = _PRIOR_RIGHT * torch.eye(classes) + _PRIOR_WRONG * F.normalize(others, p=1)
    generator = np.random.default_rng(0)

    def draw(count: int) -> Tensor:
        def dirichlet(counts: Tensor) -> Tensor:
            gammas = generator.gamma(counts.numpy(), size=(count, *counts.shape))
            return F.normalize(torch.from_numpy(gammas), p=1, dim=-1)

        confusion = dirichlet(seen + prior)
        guessed = dirichlet(counted[None] * len(probabilities) + 0.5)
        # Expectation maximisation, from anywhere: what the predictions leave open stays open.
        shares = dirichlet(torch.ones(1, classes))
        for _ in range(_ROUNDS):
            shares = shares * (guessed / (shares @ confusion).clamp(min=1e-12) @ confusion.mT)
        return shares[:, 0]

    at_once = max(1, min(_DRAWS, _MOST_CELLS // classes**2))
    draws = torch.cat([draw(at_once) for _ in range(_DRAWS // at_once)])
    low, high = draws.quantile(draws.new_tensor([0.025, 0.975]), dim=0)
    rows = torch.stack([counted, low.minimum(counted), high.maximum(counted)], dim=1)
    return [Share(*row) for row in rows.tolist()]


def _relative(sizes: Tensor | None, count: int) -> Tensor:
    return torch.ones(count, dtype=torch.float64) if sizes is None else sizes / sizes.mean()


def _strata(probabilities: Tensor) -> Tensor:
    """Each image's stratum [N], by uncertainty. By Neyman's rule, all deserve as many labels."""
    spread = (1 - probabilities.square().sum(dim=1)).clamp(min=0).sqrt() + _LEAST_SPREAD
    ordered = spread.sort().values
    totals = ordered.cumsum(dim=0)
    edges = ordered[torch.searchsorted(totals, totals[-1] * torch.arange(1, _STRATA) / _STRATA)]
    return torch.bucketize(spread, edges)


def _design_weights(probabilities: Tensor, truth: Tensor, sampled: Tensor) -> tuple[Tensor, Tensor]:
    """For each label, the share of the collection that it stands for, and how much is unseen."""
    labelled, strata = truth >= 0, _strata(probabilities)
    sizes, drawn = (strata[each].bincount(minlength=_STRATA) for each in (~labelled, sampled))
    if (drawn[sizes > 0] < 2).any():  # a small random sample can miss a stratum
        strata = torch.zeros_like(strata)
    strata = strata.where(sampled | ~labelled, _STRATA)
    own = strata[labelled]
    stands_for = strata.bincount()[own].double() / own.bincount()[own]
    return stands_for / len(truth), 1 - 1 / stands_for


def _around(value: float, radius: float) -> tuple[float, float, float]:
    return value, max(0.0, value - radius), min(1.0, value + radius)
