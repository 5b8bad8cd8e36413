"""Spreading labels over one representation of a collection, for many sets of labels at once.

N images, D width, F sets of labels (such as folds), C classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.classify.space import Space
from fewlabel.losses.numerics import ridge, unit

SHARPNESS = 10.0  # turns the scores of a ridge regression, which are near 0 or 1, into logits
_ONWARD = 0.8
_ROUNDS, _FIRST_STEPS, _LATER_STEPS = 5, 10, 4
_FIRST_GUESSES = 3.0  # what the labels' own classifier counts at first, as a multiple of them
_RIDGE, _LABELS_RIDGE = 0.3, 0.1
_LOGISTIC_STEPS, _LOGISTIC_RIDGE, _MOMENTUM = 20, 1.0, 0.8
_MOST_SELF_TRAINED = 0.65  # its share of the classifier; the rest is from the labels alone


def unlabelled_weight(labelled: int, images: int) -> float:
    """How far to rely on the unlabelled images, 0 to 1: fully with two of them for each label."""
    return min(1.0, (images - labelled) / (2 * labelled))


class Spreading:
    """It takes turns: guesses spread to each image's neighbours, and a regression learns them."""

    def __init__(self, space: Space) -> None:
        features, centre = space.rows, space.rows.mean(dim=0)
        self._length = (features - centre).norm(dim=1).square().mean().sqrt().clamp(min=1e-12)
        self._vectors = (features - centre) / self._length
        self._graph = space.graph()
        N, D = features.shape
        covariance = (self._vectors.T @ self._vectors / N).double()
        self._inverse = (covariance + max(_RIDGE, D / N) / D * torch.eye(D)).inverse().float()

    def fit(self, known: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Linear classifiers on the features less their mean, from the first L images' labels.

        `known` [L, F, C] is one-hot, or zero for a label that is held out. Such an image teaches
        nothing, as a new one would not. Returns the weights [D, F, C] and biases [F, C] of the
        logits, and the classes' estimated shares [F, C].
        """
        weight, bias = self._logistic(known)
        shares = known.sum(dim=0) / known.sum(dim=(0, 2))[:, None]
        if share := _MOST_SELF_TRAINED * unlabelled_weight(len(known), len(self._vectors)):
            taught_weight, taught_bias, shares = self._self_train(known)
            weight, bias = weight.lerp(taught_weight, share), bias.lerp(taught_bias, share)
        return weight / self._length, bias, shares

    def _logistic(self, known: Tensor) -> tuple[Tensor, Tensor]:
        """Logistic regression on the labelled images alone, stopped early.

        Every step uses one bound on the curvature (Böhning 1992), so all the sets take it together.
        """
        inputs = F.pad(self._vectors[: len(known)], (0, 1), value=1.0)
        curvature = inputs.T @ inputs + _LOGISTIC_RIDGE * torch.eye(inputs.shape[1])
        solver = 2 * torch.linalg.solve(curvature, inputs.T)
        is_used, lacking = known.sum(dim=2, keepdim=True), known.any(dim=0).float().log()
        weight = step = inputs.new_zeros(inputs.shape[1], known[0].numel())
        for _ in range(_LOGISTIC_STEPS):
            logits = (inputs @ (weight + _MOMENTUM * step)).view_as(known) + lacking
            step = _MOMENTUM * step + solver @ (known - is_used * _softmax(logits)).flatten(1)
            weight = weight + step
        weight = weight.view(-1, *known.shape[1:])
        return weight[:-1], weight[-1]

    def _self_train(self, known: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (L, _, C), N = known.shape, len(self._vectors)
        given = torch.zeros(N, *known.shape[1:])
        given[:L] = known / known.sum(dim=0).clamp(min=1)
        sources = given + _FIRST_GUESSES * C / N * self._first_guesses(known)
        scores = self._spread(sources, sources, _FIRST_STEPS)
        for _ in range(_ROUNDS - 1):
            weight, bias, _ = self._regress(scores, known)
            fitted = self._apply(weight).add_(bias)
            fitted *= SHARPNESS / fitted.amax(dim=2, keepdim=True).mean(dim=0)
            scores = self._spread(given.add(_softmax(fitted), alpha=C / N), scores, _LATER_STEPS)
        weight, bias, shares = self._regress(scores, known)
        return SHARPNESS * weight, SHARPNESS * bias, shares

    def _first_guesses(self, known: Tensor) -> Tensor:
        """Probabilities [N, F, C] from a ridge regression on the labelled images alone."""
        vectors, weights, biases = unit(self._vectors), [], []
        for targets in known.unbind(1):
            rows, counts = targets.any(dim=1), targets.sum(dim=0)
            own, targets = vectors[: len(known)][rows], targets[rows]
            # Each class counts once in the centre, which would otherwise lie inside the largest.
            centre = (targets @ (1 / counts.clamp(min=1))) @ own / (counts > 0).sum()
            own = own - centre
            weights.append(ridge(own, targets, _LABELS_RIDGE))
            biases.append((-centre @ weights[-1]).masked_fill(counts == 0, -torch.inf))
        scores = (vectors @ torch.cat(weights, dim=1)).unflatten(1, known.shape[1:])
        return _softmax(scores.add_(torch.stack(biases)).mul_(SHARPNESS))

    def _regress(self, scores: Tensor, known: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A ridge regression on the guesses, scaled so that each class's own images score one.

        Without that, the classes that are common or easy to predict would swallow the others. So
        no class is assumed to be as common as another: each has the share that its guesses have.
        """
        guesses = scores / scores.amax(dim=2, keepdim=True).clamp(min=1e-30)
        # Powers of tiny scores would be subnormal numbers, which a CPU computes very slowly.
        F.threshold(guesses, 1e-3, 0, inplace=True)
        guesses *= guesses.square().square_()  # makes them nearly one class
        guesses /= guesses.sum(dim=2, keepdim=True).clamp(min=1)
        guesses[: len(known)] = known
        counts = guesses.sum(dim=0)
        means = self._vectors.T @ guesses.flatten(1) / counts.flatten().clamp(min=1e-6)
        weight = self._inverse @ means
        bias = known.any(dim=0) / (1 + (means * weight).sum(dim=0)).view_as(counts)
        return weight.view(-1, *bias.shape) * bias, bias, counts / counts.sum(dim=1, keepdim=True)

    def _apply(self, weight: Tensor) -> Tensor:
        return (self._vectors @ weight.flatten(1)).unflatten(1, weight.shape[1:])

    def _spread(self, sources: Tensor, start: Tensor, steps: int) -> Tensor:
        spread = self._graph.spread(sources.flatten(1), steps, _ONWARD, start.flatten(1))
        return spread.view_as(sources)


def _softmax(logits: Tensor) -> Tensor:
    """In place, over the classes. PyTorch's own takes four times as long when they are few."""
    powers = logits.sub_(logits.amax(dim=-1, keepdim=True)).exp_()
    return powers.div_(powers.sum(dim=-1, keepdim=True))
