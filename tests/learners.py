"""The label step's parts, on plain features."""

import torch

from fewlabel.classify.final import fit_and_estimate
from fewlabel.classify.self_training import SelfTraining
from fewlabel.classify.space import Space


def spaces_of(features, unlabelled=None, widths=None):
    rows = features if unlabelled is None else torch.cat([features, unlabelled])
    return [Space.of(part) for part in rows.split(widths or rows.shape[1], dim=1)]


def self_training(features, labels, unlabelled=None, *, widths=None, **options):
    return SelfTraining(spaces_of(features, unlabelled, widths), labels, **options)


def cross_validate(features, labels, *, seed, groups=None):
    learner = self_training(features, labels, groups=groups)
    return fit_and_estimate(learner, groups, seed=seed, curve=False).estimate
