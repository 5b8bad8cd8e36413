"""Whether a run is learning to tell images apart, judged without labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fewlabel.losses.numerics import unit

_RANK_IMAGES = 256
_FALL = 1 / 3  # of a sign's best value so far: some healthy runs start low


class _Sign(NamedTuple):
    least: float  # below this, it is a sign of collapse
    from_step: int  # a new head's prototypes take some steps to settle
    meaning: str


_SIGNS = {
    "feature_spread": _Sign(0.03, 0, "all images get nearly the same features"),
    "feature_rank": _Sign(1.5, 0, "the features vary in only one direction"),
    "prototypes_used": _Sign(4, 30, "all images go to the same few prototypes"),
    "prototype_information": _Sign(0.01, 30, "all images get the same mix of prototypes"),
}


def feature_spread(features: Tensor) -> Tensor:
    """Root-mean-square distance of the directions of `features` [B, D] from their mean: 0 to 1."""
    return unit(features).var(dim=0, correction=0).sum().sqrt()


def effective_rank(features: Tensor) -> float:
    """The exponential of the entropy of the singular values (Roy and Vetterli 2007), centred."""
    sample = features[:_RANK_IMAGES].cpu().double()
    values = torch.linalg.svdvals(sample - sample.mean(dim=0))
    return float(torch.special.entr(values / values.sum().clamp(min=1e-300)).sum().exp())


@dataclass
class Health:
    """What a run remembers in order to notice a collapse."""

    best: dict[str, float] = field(default_factory=dict)
    symptom: str | None = None  # at the latest check
    since: int = 0  # the first step of the checks that have all shown one

    def note(self, metrics: Mapping[str, float]) -> None:
        for name in _SIGNS:
            if name in metrics:
                self.best[name] = max(metrics[name], self.best.get(name, 0.0))

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        self.note(metrics)
        symptoms = [
            f"{sign.meaning} ({name} fell from {self.best[name]:.3g} to {metrics[name]:.3g})"
            for name, sign in _SIGNS.items()
            if name in metrics
            and step >= sign.from_step
            and metrics[name] <= min(sign.least, _FALL * self.best[name])
        ]
        self.since = self.since if self.symptom else step
        self.symptom = symptoms[0] if symptoms else None

    def collapsed_for(self, step: int, steps: float) -> bool:
        return self.symptom is not None and step - self.since >= steps
