"""The model behind the labelling page. It works in a thread of its own, so no key waits for it."""

import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from fewlabel.classify.self_training import SelfTraining
from fewlabel.classify.suggest import rows_to_label
from fewlabel.data.images.origins import Images
from fewlabel.data.images.scan import first
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import InputError, first_line
from fewlabel.features.extract import inference_batch_size
from fewlabel.features.store import FeatureStore
from fewlabel.labelling.assessment import Assessment, assess
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import Bundle
from fewlabel.models.classifier import Classifier
from fewlabel.runtime.progress import say, silence

_POOL = 5000  # images to choose among, unless more are stored
_ROUND, _LABELS_A_ROUND, _GROWTH = 25, 12, 1.5


@dataclass(frozen=True)
class Guess:
    label: str
    confidence: float | None  # None until it is calibrated


class Suggester:
    """Its attributes are replaced, never changed, so other threads read them without a lock."""

    def __init__(
        self,
        store: FeatureStore,
        bundle: Bundle,
        images: Images,  # any first part is an even sample
        labelled: Callable[[], Labelled],
        passed: Container[str],
        *,
        suggests: bool,
        seed: int,
    ) -> None:
        self._store, self._bundle, self._images, self._labelled = store, bundle, images, labelled
        self._passed, self._suggests, self._seed = passed, suggests, seed
        self._features: dict[str, Tensor] = {}
        self._waiting = first(images, _POOL if suggests else 0)
        self._fitted: Labelled | None = None
        self._classifier: Classifier | None = bundle.classifier
        self._calibrated, self._suggested_at = True, (0, 0)
        self._wake, self._stop = threading.Event(), threading.Event()
        self.shown: Sequence[str] = ()  # set by the page; embedded before the others
        self.suggested: list[str] = []
        self.assessment = Assessment()
        self.problem: str | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        thread = threading.Thread(target=self._work)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            self._wake.set()
            thread.join()

    def wake(self) -> None:
        self._wake.set()

    @property
    def progress(self) -> tuple[int, int]:
        """How many images it has looked at, and means to."""
        return len(self._features), len(self._features) + len(self._waiting)

    def guesses(self, name: str, classes: Container[str]) -> list[Guess]:
        """The likeliest classes; or none, if the likeliest has gone since the model was fitted."""
        classifier, features = self._classifier, self._features.get(name)
        if classifier is None or features is None:
            return []
        best = classifier.probabilities(features[None])[0].sort(descending=True)
        found = [
            Guess(classifier.classes[number], chance if self._calibrated else None)
            for chance, number in zip(
                best.values[:3].tolist(), best.indices[:3].tolist(), strict=True
            )
        ]
        return (
            [guess for guess in found if guess.label in classes]
            if found[0].label in classes
            else []
        )

    def similar(self, name: str, wanted: Callable[[str], bool], count: int) -> list[str]:
        features = self._features
        names = [other for other in features if other != name and wanted(other)]
        if name not in features or not names:
            return []
        vectors = torch.stack([features[other] for other in names])
        cosines = unit(vectors) @ unit(features[name])
        return [names[row] for row in cosines.topk(min(count, len(names))).indices.tolist()]

    def _work(self) -> None:
        try:
            with silence():
                self._embed(self._store.stored(self._bundle, self._images))
                while not self._stop.is_set():
                    self._wake.clear()
                    labelled = self._labelled()
                    busy = self._embed_some(labelled)
                    self._refit(labelled)
                    self._suggest(labelled)
                    if not busy:
                        self._wake.wait()
        except Exception as error:  # whatever it is, answers must go on being saved
            self.problem = f"The model has stopped ({first_line(error)}). Labels are still saved."
            say(self.problem)

    def _embed_some(self, labelled: Labelled) -> bool:
        store, urgent = self._store, (*self.shown, *labelled.images, *self._waiting)
        new = (n for n in urgent if n not in self._features and n not in store.skipped)
        count = 2 * inference_batch_size(self._bundle.image_size, store.hardware)
        names = list(islice(new, count))
        self._embed({name: self._images.get(name) or labelled.images[name] for name in names})
        return bool(names)

    def _embed(self, images: Images) -> None:
        if images:
            try:
                embedded = self._store.read(self._bundle, images)
                new = zip(embedded.names, embedded.features, strict=True)
                self._features = self._features | dict(new)
            except InputError:
                if images.keys() - self._store.skipped.keys():  # not for unreadable files
                    raise
            self._waiting = {n: o for n, o in self._waiting.items() if n not in images}

    def _known(self, labelled: Labelled) -> Labelled:
        return labelled.only(name for name in labelled.images if name in self._features)

    def _refit(self, labelled: Labelled) -> None:
        known, own = self._known(labelled), self._bundle.classifier
        readable = labelled.images.keys() - self._store.skipped.keys()
        if known == self._fitted or len(known) < len(readable):
            return
        self._fitted, assessment = known, Assessment()
        if len(known.counts()) > 1:
            features = torch.stack([self._features[name] for name in known.images])
            learner = SelfTraining(features, known.of(known.images))
            assessment = assess(learner, known, seed=self._seed)
        # A run's own classifier guesses better until the labels cover its classes.
        if own and not known.counts().keys() >= set(own.classes):
            self._classifier, self._calibrated = own, True
        else:
            self._classifier = assessment.classifier
            self._calibrated = assessment.judged is not None
        self.assessment = assessment

    def _suggest(self, labelled: Labelled) -> None:
        def is_free(name: str) -> bool:
            return name not in labelled.images and name not in self._passed

        known, (labels_then, pool_then) = self._known(labelled), self._suggested_at
        due = (
            abs(len(known) - labels_then) >= _LABELS_A_ROUND
            or len(self._features) > pool_then * (_GROWTH if self._waiting else 1)
            or sum(map(is_free, self.suggested)) <= _ROUND - _LABELS_A_ROUND
        )
        free = [name for name in self._features if is_free(name)] if due and self._suggests else []
        if free:
            names = [*known.images, *free]
            features = torch.stack([self._features[name] for name in names])
            rows = rows_to_label(features, known.of(known.images), _ROUND, seed=self._seed)
            self.suggested = [names[row] for row in rows]
            self._suggested_at = len(known), len(self._features)
