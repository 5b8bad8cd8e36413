"""The few-label classifier: logistic regression as in MSN's low-shot protocol."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fewlabel.losses.numerics import unit
from fewlabel.models.classifier import Classifier
from fewlabel.options.values import ClassWeights

PENALTY = 0.0025  # on half the squared weights, against the loss summed over the labels
_MOST_ROUNDS = 1000  # scikit-learn warns if they are too few


def fit_probe(
    features: Tensor,
    labels: Sequence[str],
    *,
    penalty: float = PENALTY,
    plain_mean: bool = False,
    weights: ClassWeights = None,
    importance: Sequence[float] | None = None,  # of each row; 1 by default
) -> Classifier:
    """Fit `features` [N, D]. Centring and unit length make the result independent of scale."""
    from sklearn.linear_model import LogisticRegression  # which takes seconds

    classes = tuple(sorted(set(labels)))
    index = {name: number for number, name in enumerate(classes)}
    numbers = torch.tensor([index[label] for label in labels])
    if plain_mean:  # as the protocols have it
        mean = features.mean(dim=0)
    else:
        # Each class counts once. With no intercept every boundary passes through this centre, and
        # the plain mean of uneven labels lies inside the largest class.
        mean = (features / numbers.bincount()[numbers, None]).sum(dim=0) / len(classes)
    # With two classes scikit-learn fits one row, the difference of ours, which doubles the
    # penalty for the same classifier.
    binary = len(classes) == 2
    solver = LogisticRegression(
        C=(1 + binary) / penalty, fit_intercept=False, max_iter=_MOST_ROUNDS
    )
    if isinstance(weights, Mapping):
        solver.class_weight = {number: weights.get(name, 1.0) for name, number in index.items()}
    else:
        solver.class_weight = weights
    with warnings.catch_warnings():  # one or two labels a class are usual here
        warnings.filterwarnings("ignore", "The number of unique classes")
        solver.fit(
            unit(features - mean).double().numpy(), numbers.numpy(), sample_weight=importance
        )
    weight = np.concatenate([-solver.coef_, solver.coef_]) / 2 if binary else solver.coef_
    return Classifier(classes, mean, torch.from_numpy(weight).float())
