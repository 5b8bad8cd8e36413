"""Judging encoders by a run's labels and test set, within its budget."""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from fewlabel.classify.estimate import (
    cross_validate,
    is_clearly_better,
    measure,
    recall,
    retrieval_map,
)
from fewlabel.classify.probe import fit_probe
from fewlabel.classify.self_training import SelfTraining, enough_unlabelled
from fewlabel.data.images.origins import Images
from fewlabel.data.images.scan import first
from fewlabel.data.labels.labelled import Labelled, require_two_classes
from fewlabel.features.extract import Features, embed_images, seconds_per_image
from fewlabel.features.predict import label_embedded, write_predictions
from fewlabel.features.store import Embedder
from fewlabel.jobs.classifier import Assessed, assess
from fewlabel.jobs.learning import model_size
from fewlabel.jobs.report import report_seconds
from fewlabel.jobs.run import Run
from fewlabel.models.bundle import Bundle
from fewlabel.results import Estimate, Predictions, Scores
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import TEST_PREDICTIONS

# Shares of the budget.
_LABELS_SHARE = 0.25  # for one encoder's pass over the labelled images, in a run that trains
_FROZEN_LABELS_SHARE = 0.7  # the same when nothing is trained
_TEST_SHARE = 0.25  # the most that training gives up for the test set
_RUNNER_UP_SHARE = 0.06  # for testing the encoder that is not kept
_POOL_SHARE = 0.15  # for embedding unlabelled images for the classifier
_OVERTIME_SHARE = 0.04  # that the test of the kept encoder may add

_MOST_POOL, _TEACHING_SECONDS = 20_000, 6.0
_RUNNER_UP_SECONDS = 60.0  # when there is no budget
_LABELS_BEFORE_SHRINKING = 20  # a class; beyond this, short time drops labels rather than pixels
_ENOUGH_SEPARATION = 0.8  # of the start's at its full size, for a size to be worth training at


@dataclass(frozen=True)
class Allowance:
    """What the budget lets the starting encoder do."""

    image_size: int
    labels: int


@dataclass(frozen=True)
class Candidate:
    bundle: Bundle  # with a classifier
    estimate: Estimate | None
    separation: float | None
    embedder: Embedder
    features: Tensor  # of the labelled images


class Judge:
    def __init__(self, run: Run, labelled: Labelled) -> None:
        self.run = run
        self.labelled = labelled
        self._fitting_seconds = 0.0
        self.kept_labels: dict[str, str] = {}  # what the kept model says of the test images
        self.allowance = self._allow()
        if self.allowance.labels < len(labelled):
            self.labelled = labelled.only(first(labelled.images, self.allowance.labels))
            run.inputs.notes.append(
                f"The budget covers {len(self.labelled):,} of the {len(labelled):,} labels, taken "
                "evenly from the classes. A longer --budget uses more."
            )

    def candidate(self, bundle: Bundle) -> Candidate:
        """Fit a classifier on this encoder. Every encoder meets the same labels and folds."""
        run = self.run
        embedder = Embedder(bundle, run.hardware, run.inputs.skipped)
        if run.init and run.pretrained and bundle.encoder is run.pretrained.encoder:
            embedder.recall(Path(run.init).expanduser())
        embedded = embedder.embed(self.labelled.images)
        groups = self.labelled.related(embedded.names)
        self.labelled = self.labelled.only(embedded.names)
        require_two_classes(self.labelled, self.run.request.labels or "--labels")
        features, labels = embedded.features, self.labelled.of(embedded.names)
        began, weights = time.monotonic(), self.run.request.class_weights
        candidate = Candidate(
            replace(bundle, classifier=fit_probe(features, labels, weights=weights)),
            cross_validate(features, labels, seed=run.seed, weights=weights, groups=groups),
            retrieval_map(features, labels, groups),
            embedder,
            features,
        )
        self._fitting_seconds = time.monotonic() - began
        return candidate

    def prefers(self, learnt: Candidate, start: Candidate) -> bool:
        names = self.labelled.images
        labels, groups = self.labelled.of(names), self.labelled.related(names)
        return is_clearly_better(learnt.features, start.features, labels, groups)

    def useful_sizes(self, start: Candidate) -> list[int]:
        """The ladder, from the first size at which the start still tells the classes apart."""
        if len(self.run.sizes) == 1 or not self.run.pretrained:
            return self.run.sizes
        ladder = [size for size in self.run.sizes if size <= start.bundle.image_size]
        if start.separation is None:
            return ladder[-2:]  # with no evidence, stay near the size that the weights know
        count = max(100, 3 * len(self.labelled.counts()))
        sample = self.labelled.only(first(self.labelled.images, count))

        def separation(size: int) -> float:
            embedded = self._embed(start.bundle.at_size(size), sample)
            return (
                retrieval_map(
                    embedded.features, sample.of(embedded.names), sample.related(embedded.names)
                )
                or 0.0
            )

        full = start.separation if len(sample) == len(self.labelled) else separation(ladder[-1])
        while len(ladder) > 1 and separation(ladder[0]) < _ENOUGH_SEPARATION * full:
            ladder.pop(0)
        return ladder

    def time_to_score(self, image_size: int) -> float:
        """Seconds to keep back from training, for a learnt model of this size."""
        budget, test = self.run.length.budget, self.run.inputs.test
        if not budget.limited:
            return 0.0
        seconds = len(self.labelled) * self._cost(image_size) + self._fitting_seconds
        if test:
            both = len(test) * self._cost(image_size) + self._runner_up_seconds
            seconds += min(both, _TEST_SHARE * budget.seconds)
        return seconds

    def time_to_finish(self, image_size: int) -> float:
        """Likewise for `fit`, whose classifier takes unlabelled images too."""
        budget = self.run.length.budget
        if not budget.limited:
            return 0.0
        pool = self._pool_seconds(image_size)
        fitting = 2 * self._fitting_seconds + bool(pool) * _TEACHING_SECONDS
        rest = self.time_to_score(image_size) + self.run.request.report * report_seconds(
            budget.seconds
        )
        return rest + pool + min(fitting, _POOL_SHARE * budget.seconds)

    def finished(
        self, kept: Candidate, start: Candidate, learnt: Candidate | None, *, images_seen: int
    ) -> tuple[Assessed, int]:
        """The classifier to save, and how many unlabelled images it learnt from."""
        run, unlabelled = self.run, self._unlabelled(kept, images_seen)
        labels, weights = self.labelled.of(self.labelled.images), run.request.class_weights

        def teacher(candidate: Candidate) -> SelfTraining:
            own = unlabelled if candidate is kept else None
            return SelfTraining(candidate.features, labels, own, weights=weights)

        before, after = teacher(start), teacher(learnt) if learnt else None
        chosen = after if after and kept is learnt else before
        groups = self.labelled.related(self.labelled.images)
        curve = 2 * self._fitting_seconds < 1 + _POOL_SHARE * run.length.budget.seconds
        return assess(chosen, before, after, groups, seed=run.seed, curve=curve), chosen.unlabelled

    def _unlabelled(self, kept: Candidate, images_seen: int) -> Tensor | None:
        """Features of as many unlabelled images as there is time for, if those are enough."""
        run, budget, size = self.run, self.run.length.budget, kept.bundle.image_size
        pool, deadline = kept.embedder.at_hand(self._pool), float("inf")
        # Without training, unlabelled images count only for a start whose own classifier had them.
        had_some = run.start_record.get("result", {}).get("unlabelled_used")
        if images_seen or (had_some and not enough_unlabelled(len(pool), self.labelled.counts())):
            if not budget.limited:  # so that a short trial stays short
                cheaper = min(1.0, (model_size(run, run.sizes[0]) / size) ** 2)
                pool = first(self._pool, int(images_seen * cheaper))
            elif seconds := self._pool_seconds(size):
                spare = (
                    budget.left() - self.time_to_score(size) + len(self.labelled) * self._cost(size)
                )
                pool, deadline = (
                    self._pool,
                    time.monotonic() + min(seconds, max(spare, seconds / 3)),
                )
        if not enough_unlabelled(len(pool), self.labelled.counts()):
            return None
        # With a labelled one among them, it is no error if none of the others is readable.
        anchor = first(self.labelled.images, 1)
        return kept.embedder.embed(anchor | dict(pool), deadline=deadline).features[1:]

    def _pool_seconds(self, image_size: int) -> float:
        """For embedding unlabelled images: none if its share of the budget covers too few."""
        share, cost = _POOL_SHARE * self.run.length.budget.seconds, self._cost(image_size)
        count = min(len(self._pool), int(share / cost))
        # Where the share allows, twice the expected time, so that a slow moment cuts nothing.
        return min(2 * count * cost + 1, share) * enough_unlabelled(count, self.labelled.counts())

    @cached_property
    def _pool(self) -> Images:
        inputs = self.run.inputs
        labelled = inputs.labelled.images if inputs.labelled else {}
        return first({n: o for n, o in inputs.images.items() if n not in labelled}, _MOST_POOL)

    def test_kept(self, candidate: Candidate, *, leave_time: bool) -> Scores:
        """Measure the model that the user gets. Test labels are read only after every choice."""
        inputs, budget = self.run.inputs, self.run.length.budget
        deadline = max(
            budget.at(1 + _OVERTIME_SHARE) - leave_time * self._runner_up_seconds,
            time.monotonic() + _OVERTIME_SHARE * budget.seconds,  # even if training ended late
        )
        scores, predictions = self._test(candidate, deadline, "the saved model")
        if predictions and inputs.test:
            self.kept_labels = dict(zip(predictions.paths, predictions.labels, strict=True))
            paths = [name.removeprefix(inputs.test_prefix) for name in predictions.paths]
            table = self.run.folder.path / TEST_PREDICTIONS
            write_predictions(table, replace(predictions, paths=paths))
            readable = len(inputs.test.images.keys() - inputs.skipped.keys())
            if len(predictions.paths) < readable:
                inputs.notes.append(
                    f"The budget covers an even sample of {len(predictions.paths):,} of the "
                    f"{readable:,} test images. `fewlabel predict` labels them all."
                )
        return scores

    def test_other(self, candidate: Candidate) -> Scores:
        """Measure the other encoder, on as many images as there is time for."""
        budget = self.run.length.budget
        spare = budget.left() - self.run.request.report * report_seconds(budget.seconds)
        seconds = max(self._runner_up_seconds, spare if budget.limited else 0.0)
        scores, predictions = self._test(candidate, time.monotonic() + seconds, "the other encoder")
        kept, test = self.kept_labels, self.run.inputs.test
        if predictions and test and len(predictions.paths) < len(kept):
            names = [name for name in predictions.paths if name in kept]
            accuracy = measure([kept[name] for name in names], test.of(names)).accuracy
            self.run.inputs.notes.append(
                f"The other encoder had time for only {len(names):,} test images. To compare "
                f"the two: on those same images, the saved model scores {accuracy:.1%}."
            )
        return scores

    @property
    def _runner_up_seconds(self) -> float:
        budget = self.run.length.budget
        return _RUNNER_UP_SHARE * budget.seconds if budget.limited else _RUNNER_UP_SECONDS

    def _test(
        self, candidate: Candidate, deadline: float, title: str
    ) -> tuple[Scores, Predictions | None]:
        bundle, test = candidate.bundle, self.run.inputs.test
        if not test or not bundle.classifier:
            return Scores(bundle.image_size, candidate.estimate, None), None
        say(f"Testing {title} at {bundle.image_size} px.")
        predictions = label_embedded(bundle.classifier, self._embed(bundle, test, deadline), {})
        pairs = predictions.labels, test.of(predictions.paths)
        scores = Scores(bundle.image_size, candidate.estimate, measure(*pairs), recall(*pairs))
        return scores, predictions

    def _embed(self, bundle: Bundle, images: Labelled, deadline: float = float("inf")) -> Features:
        run = self.run
        return embed_images(
            bundle, images.images, run.hardware, run.inputs.skipped, deadline=deadline
        )

    def _allow(self) -> Allowance:
        run, total = self.run, len(self.labelled)
        sizes = run.ladder if run.pretrained else run.ladder[:1]
        if run.recipe.image_size and not (run.trains and run.pretrained):
            sizes = [run.recipe.image_size]
        elif run.pretrained and run.pretrained.size_is_settled:
            sizes = sizes[-1:]
        if not run.length.budget.limited:
            return Allowance(sizes[-1], total)
        seconds = run.length.budget.seconds * (
            _LABELS_SHARE if run.trains else _FROZEN_LABELS_SHARE
        )
        needed = min(total, _LABELS_BEFORE_SHRINKING * len(self.labelled.counts()))
        size = max((s for s in sizes if needed * self._cost(s) <= seconds), default=sizes[0])
        return Allowance(size, max(needed, min(total, int(seconds / self._cost(size)))))

    def _cost(self, image_size: int) -> float:
        """Seconds to embed one image."""
        timed_size, seconds = self._timing
        return self.run.survey.decode_seconds + seconds * (image_size / timed_size) ** 2

    @cached_property
    def _timing(self) -> tuple[int, float]:
        size = self.run.ladder[len(self.run.ladder) // 2]
        return size, seconds_per_image(self.run.start_at(size), self.run.hardware)
