"""Fitting a linear classifier on one encoder's output to give another model's answers."""

import torch
from torch import Tensor

from fewlabel.losses.numerics import unit
from fewlabel.models.classifier import Classifier

_PENALTY, _ROUNDS = 0.003, 60


@torch.enable_grad()
def fit_to_answers(features: Tensor, answers: Tensor, classes: tuple[str, ...]) -> Classifier:
    """Logistic regression on soft targets, which scikit-learn does not take."""
    mean = features.mean(dim=0)
    vectors = unit(features - mean)
    weight = torch.zeros(len(classes), len(mean), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=_ROUNDS, line_search_fn="strong_wolfe")

    def loss() -> float:
        optimizer.zero_grad()
        fit = torch.nn.functional.cross_entropy(vectors @ weight.T, answers, reduction="sum")
        (total := fit + _PENALTY / 2 * weight.square().sum()).backward()
        return float(total.detach())

    optimizer.step(loss)
    return Classifier(classes, mean, weight.detach())
