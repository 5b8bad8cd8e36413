"""The stages that use the labels: choosing an encoder, fitting its classifier, and the test."""

from dataclasses import dataclass, replace

from torch import Tensor

from fewlabel.classify.choice import Choice
from fewlabel.classify.final import FittedClassifier, Learner
from fewlabel.classify.retrieval import is_clearly_better
from fewlabel.classify.self_training import enough_unlabelled
from fewlabel.data.images.origins import Images
from fewlabel.data.images.scan import first
from fewlabel.data.labels.labelled import Labelled, require_two_classes
from fewlabel.features.answers import from_features
from fewlabel.features.predict import predict_from_answers
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle
from fewlabel.options.values import ClassWeights
from fewlabel.results import Estimate, Predictions, Scores
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.storage.plan import Plan, Slot
from fewlabel.tasks import Task, task_for


@dataclass(frozen=True)
class Candidate:
    bundle: Bundle
    features: Tensor  # [L, D] of the labelled images


@dataclass(frozen=True)
class Selection:
    labelled: Labelled  # in the order of the candidates' features
    start: Candidate
    learnt: Candidate | None
    kept: Candidate  # one of the two

    @property
    def task(self) -> Task:
        return task_for(self.labelled.syntax)

    @property
    def labels(self) -> list[str]:
        return self.labelled.of(self.labelled.images)

    @property
    def groups(self) -> list[str] | None:
        return self.labelled.related(self.labelled.images)

    def votes(self) -> list[float]:
        """What the labels give each representation of the kept model, if it has several."""
        widths = self.kept.bundle.encoder.voting_widths
        learner = self.task.learner(
            self.kept.features, self.labels, widths=widths, groups=self.groups
        )
        return learner.votes() if widths[1:] else []

    @property
    def other(self) -> Candidate | None:
        return self.learnt if self.kept is self.start else self.start


@dataclass(frozen=True)
class Estimated:
    """A model with a classifier, and its accuracy by cross-validation."""

    bundle: Bundle
    estimate: Estimate | None


@dataclass(frozen=True)
class Tested:
    kept: Scores
    other: Scores | None
    predictions: Predictions | None  # of the kept model
    notes: list[str]


def readable_labels(store: FeatureStore, bundle: Bundle, labelled: Labelled) -> Labelled:
    readable = labelled.only(store.read(bundle, labelled.images).names)
    require_two_classes(readable, "--labels")
    return readable


def select_encoder(
    store: FeatureStore, start: Bundle, learnt: Bundle | None, labelled: Labelled
) -> Selection:
    """Keep the start, unless the labels show the learnt encoder to be better.

    A joined model is always kept: the start is one of its members, and has a vote.
    """
    labelled = readable_labels(store, start, labelled)
    labelled = readable_labels(store, learnt or start, labelled)
    names = labelled.images
    before = Candidate(start, store.read(start, names).features)
    if learnt is None:
        return Selection(labelled, before, None, before)
    after = Candidate(learnt, store.read(learnt, names).features)
    better = learnt.members or on_first(is_clearly_better)(
        after.features, before.features, labelled.classes_of(names), labelled.related(names)
    )
    return Selection(labelled, before, after, after if better else before)


def read_unlabelled(
    store: FeatureStore, selection: Selection, images: Images, plan: Plan
) -> Images:
    """The unlabelled images that the kept encoder has read, if the plan gives enough."""
    bundle, labelled = selection.kept.bundle, selection.labelled
    quota = plan.unlabelled[bundle.image_size]
    if not enough_unlabelled(quota.count, labels=len(labelled), classes=len(labelled.counts())):
        return {}
    chosen = first(images, quota.count)
    found = store.read(bundle, chosen, deadline=quota.slot.deadline(), may_be_empty=True)
    return {name: images[name] for name in found.names}


@on_first
def fit_classifier(
    selection: Selection,
    unlabelled: Tensor,
    weights: ClassWeights,
    seed: int,
    *,
    curve: bool,
) -> FittedClassifier:
    """The kept encoder's classifier, with an estimate that repeats the choice of encoder."""

    def on(candidate: Candidate) -> Learner:
        own = unlabelled if candidate is selection.kept else None
        widths = candidate.bundle.encoder.voting_widths
        return selection.task.learner(
            candidate.features,
            selection.labels,
            own,
            weights=weights,
            widths=widths,
            groups=selection.groups,
        )

    start, learnt = on(selection.start), on(selection.learnt) if selection.learnt else None
    kept = learnt if learnt and selection.kept is selection.learnt else start
    is_chosen = not selection.kept.bundle.members
    labelled, groups = selection.labelled, selection.groups
    learner = Choice(kept, start, learnt, groups, labelled.syntax) if learnt and is_chosen else kept
    chosen = labelled.how_chosen(labelled.images)
    return selection.task.fit_and_estimate(learner, groups, chosen, seed=seed, curve=curve)


def fit_plain(
    candidate: Candidate, selection: Selection, weights: ClassWeights, seed: int
) -> Estimated:
    """The encoder with a classifier on the labels alone."""
    features, labels, groups = candidate.features, selection.labels, selection.groups
    classifier, estimate = on_first(selection.task.fit_plain)(
        features, labels, groups, weights, seed
    )
    return Estimated(replace(candidate.bundle, classifier=classifier), estimate)


def score_on_test(
    store: FeatureStore, kept: Estimated, other: Estimated | None, test: Labelled | None, plan: Plan
) -> Tested:
    """Measure both models. Test labels are read here alone, after every choice."""
    scores, answers = _score(store, kept, test, plan.test_kept, "the saved model")
    other_scores, other_answers = None, None
    if other:
        other_scores, other_answers = _score(
            store, other, test, plan.test_other, "the other encoder"
        )
    notes = []
    if test and answers:
        rows = {name: row for row, name in enumerate(answers.paths)}
        if len(rows) < (readable := len(test.images.keys() - store.skipped.keys())):
            notes.append(
                f"The budget covers an even sample of {len(rows):,} of the {readable:,} test "
                "images. `fewlabel predict` labels them all."
            )
        if other_answers and len(other_answers.paths) < len(rows):
            names = [name for name in other_answers.paths if name in rows]
            same = _only(answers, [rows[name] for name in names])
            accuracy = task_for(test.syntax).measure(same, test.of(names))[0].accuracy
            notes.append(
                f"The other encoder had time for only {len(names):,} test images. To compare "
                f"the two: on those same images, the saved model scores {accuracy:.1%}."
            )
    return Tested(scores, other_scores, answers, notes)


def _only(predictions: Predictions, rows: list[int]) -> Predictions:
    return Predictions(
        [predictions.paths[row] for row in rows],
        [predictions.labels[row] for row in rows],
        [predictions.confidences[row] for row in rows],
        [],
        probabilities={
            c: [own[row] for row in rows] for c, own in predictions.probabilities.items()
        },
    )


def _score(
    store: FeatureStore, model: Estimated, test: Labelled | None, slot: Slot, title: str
) -> tuple[Scores, Predictions | None]:
    bundle = model.bundle
    if not (test and bundle.classifier):
        return Scores(bundle.image_size, model.estimate, None), None
    say(f"Testing {title}.")
    features = store.read(bundle, test.images, deadline=slot.deadline())
    answered = from_features(bundle.classifier, features)
    predictions = predict_from_answers(bundle.classifier, answered, {}, probabilities=True)
    measured = task_for(test.syntax).measure(predictions, test.of(predictions.paths))
    return Scores(bundle.image_size, model.estimate, *measured), predictions
