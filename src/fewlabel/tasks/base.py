"""All that depends on how many classes an image can have.

A task's `syntax` reads and writes its labels, and its classifiers give its answers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from fewlabel.classify.estimate import Tally
from fewlabel.classify.final import FittedClassifier, Learner
from fewlabel.classify.folds import Groups
from fewlabel.classify.space import Space
from fewlabel.data.label_syntax import LabelSyntax
from fewlabel.data.labels.labelled import Labelled
from fewlabel.models.classifier import Classifier
from fewlabel.options.values import ClassWeights
from fewlabel.results import (
    Advice,
    Estimate,
    FitResult,
    Measurement,
    MultiLabelResult,
    Predictions,
)


@dataclass(frozen=True)
class Wording:
    score: str  # what an estimate or a test measures
    prefix: str  # goes before a figure, unless that goes without saying
    estimated: str  # the images that the estimate is for
    uneven: str  # what to do about uneven classes
    flags: tuple[str, ...]  # that give `fit` this task
    sample_command: str  # that measures a model on a sample, with placeholders in capitals


@dataclass(frozen=True)
class Checks:
    """What is known of a model's answers beyond its result."""

    tested: Tally
    held_out: Tally
    shares: dict[str, float]  # of the collection, by the model's answers
    doubts: int
    audited: Estimate | None = None  # the accuracy on a random sample
    sample: int = 0  # its size

    def sampled(self, result: FitResult) -> int:
        """The most images that any one figure of this model was fairly measured on."""
        return max(self.sample, result.test.count if result.test else 0, result.random_labels)


def has_unlabelled(result: FitResult) -> bool:
    return result.unlabelled_used > 0 or result.images > result.labelled


class Task(ABC):
    syntax: LabelSyntax
    wording: Wording

    @abstractmethod
    def require(self, feature: str) -> None:
        """Refuse a command or option, named as it is typed, that cannot serve this task."""

    @abstractmethod
    def learner(
        self,
        spaces: Sequence[Space],  # whose first rows are the labelled images
        labels: Sequence[str],
        *,
        weights: ClassWeights = None,
        groups: Groups = None,
    ) -> Learner: ...

    @abstractmethod
    def fit_and_estimate(
        self,
        learner: Learner,
        groups: Groups,
        chosen: Sequence[str],
        *,
        seed: int,
        curve: bool = True,
    ) -> FittedClassifier:
        """The calibrated classifier, with all that cross-validation says of it."""

    def probe(self, features: Tensor, labels: Sequence[str]) -> Classifier:
        """A quick classifier on the labels alone."""
        return self.learner([Space.of(features)], labels).fit()

    @abstractmethod
    def measure(
        self, predictions: Predictions, truth: Sequence[str]
    ) -> tuple[Measurement, dict[str, float]]:
        """The score of predictions that have probabilities, and each class's recall."""

    @abstractmethod
    def pairs(self, label: str, predicted: str) -> list[tuple[str, str]]:
        """One answer as the report counts it: true classes, each with what was given for it."""

    @abstractmethod
    def details(
        self, fitted: FittedClassifier, predictions: Predictions | None, truth: Sequence[str]
    ) -> MultiLabelResult | None:
        """What a result holds for this task alone, from the labels and any test."""

    @abstractmethod
    def notes(self, used: Labelled, fitted: FittedClassifier) -> Iterator[str]:
        """What limits the estimate."""

    @abstractmethod
    def advise(self, fitted: FittedClassifier) -> Advice: ...

    @abstractmethod
    def with_verdict(self, result: FitResult, checks: Checks) -> FitResult:
        """The result with its recalls' intervals, verdict and advice, whichever release made it.

        Test images, or else an audit, outweigh the estimates from the labels.
        """

    @abstractmethod
    def class_summary(self, result: FitResult, most: int) -> Iterator[str]:
        """Lines on how well each class is found, for the `most` weakest."""
