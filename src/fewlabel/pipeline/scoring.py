"""Measuring a model beside its starting encoder. Test labels are read here alone."""

from dataclasses import dataclass, field

from fewlabel.classify.space import Space
from fewlabel.data.labels.labelled import Labelled, require_two_classes
from fewlabel.features.answers import from_features
from fewlabel.features.extract import Features
from fewlabel.features.pacing import read_until
from fewlabel.features.predict import predict_from_answers
from fewlabel.features.store import FeatureStore
from fewlabel.index.planner import FEWEST_IMAGES
from fewlabel.models.bundle import Bundle
from fewlabel.models.classifier import Classifier
from fewlabel.options.values import ClassWeights
from fewlabel.pipeline.label_step import fit_spaces
from fewlabel.results import Estimate, Predictions, Scores
from fewlabel.runtime.progress import say
from fewlabel.tasks import task_for


@dataclass(frozen=True)
class Candidate:
    """A classifier on some of a model's features, and its accuracy by cross-validation."""

    bundle: Bundle
    classifier: Classifier
    estimate: Estimate | None
    columns: slice = field(default_factory=lambda: slice(None))


@dataclass(frozen=True)
class Tested:
    model: Scores
    start: Scores | None
    predictions: Predictions | None  # of the model
    notes: list[str]


def on_labels_alone(
    bundle: Bundle,
    found: Features,  # by `bundle`, of the labelled images
    labelled: Labelled,
    *,
    weights: ClassWeights,
    seed: int,
    columns: slice = slice(None),
) -> Candidate:
    """What the labels give with no help from the unlabelled images."""
    readable = labelled.only(found.names)
    require_two_classes(readable, "--labels")
    space = Space.of(found.features[:, columns])
    judged = fit_spaces([space], readable, weights=weights, seed=seed, curve=False).judged
    return Candidate(bundle, judged.classifier, judged.estimate, columns)


def score_on_test(
    store: FeatureStore,
    model: Candidate,
    start: Candidate | None,
    test: Labelled | None,
    deadline: float,
) -> Tested:
    """Measure both on the same images: as many as the model can read by the `deadline`."""
    notes = []
    if test:
        say("Testing the model.")
        names = read_until(store, model.bundle, test.images, deadline, least=FEWEST_IMAGES).names
        if len(names) < (readable := len(test.images.keys() - store.skipped.keys())):
            notes.append(
                f"The budget covers an even sample of {len(names):,} of the {readable:,} test "
                "images. `fewlabel predict` labels them all."
            )
        test = test.only(names)
    scores, predictions = _score(store, model, test)
    return Tested(scores, _score(store, start, test)[0] if start else None, predictions, notes)


def _score(
    store: FeatureStore, model: Candidate, test: Labelled | None
) -> tuple[Scores, Predictions | None]:
    size = model.bundle.image_size
    if not test:
        return Scores(size, model.estimate, None), None
    found = store.read(model.bundle, test.images)
    answered = from_features(
        model.classifier, Features(found.names, found.features[:, model.columns])
    )
    predictions = predict_from_answers(model.classifier, answered, {}, probabilities=True)
    measured = task_for(test.syntax).measure(predictions, test.of(predictions.paths))
    return Scores(size, model.estimate, *measured), predictions
