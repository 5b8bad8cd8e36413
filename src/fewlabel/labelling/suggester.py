"""The model behind the labelling page. It works in a thread of its own, so no key waits for it."""

import threading
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from fewlabel.classify.suggest import rows_to_label
from fewlabel.data.images.origins import Images
from fewlabel.data.images.scan import first
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import first_line
from fewlabel.features.digests import digests
from fewlabel.features.store import FeatureStore
from fewlabel.labelling.assessment import Assessment, assess
from fewlabel.labelling.pool import GROWTH, Pool, Space
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import Bundle
from fewlabel.runtime.progress import say, silence
from fewlabel.tasks import task_for

_POOL = 5000  # images to choose among, and to learn from
_ROUND, _LABELS_A_ROUND = 25, 12
_GUESSES = 3
_MOST_DIGESTS = 500  # labelled images that are compared with those the model learnt from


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
        self._unreadable, self._images, self._labelled = store.skipped, images, labelled
        self._passed, self._suggests, self._seed = passed, suggests, seed
        self._bundle, self._own, self._digests = bundle, bundle.classifier, dict[str, int]()
        self._fitted, self._fitted_pool, self._rests_until = Labelled({}, {}), 0, 0.0
        self._suggested_at = (0, 0)
        self._wake, self._stop = threading.Event(), threading.Event()
        self.pool = Pool(store, bundle, first(images, _POOL))
        self._guessing = (Assessment(), self.pool.space)  # with the features that it was made for
        self.shown: Sequence[str] = ()  # set by the page; embedded before the others
        self.learns = True  # set by the session; false while the labels are not for learning from
        self.suggested: list[str] = []
        self.adds_to_model = False  # whether no label is one that the given model learnt from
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
    def assessment(self) -> Assessment:
        return self._guessing[0]

    @property
    def progress(self) -> tuple[int, int]:
        """How many images it has looked at, and means to."""
        waiting = len(self.pool.waiting) if self.learns else 0
        seen = len(self.pool.space.features)
        return seen, seen + waiting

    def guesses(self, name: str, classes: Container[str], *, own: bool) -> list[Guess]:
        """The likeliest classes, by the given model's `own` classifier or else by the labels'.

        There are none if the likeliest has left `classes` since the classifier was fitted.
        """
        (assessment, space), latest = self._guessing, self.pool.space
        classifier = self._own if own else assessment.classifier
        features = (latest if latest.generation == space.generation else space).features.get(name)
        if classifier is None or features is None:
            return []
        best = classifier.guesses(features)[:_GUESSES]
        is_calibrated = own or assessment.judged is not None
        found = [
            Guess(label, chance if is_calibrated else None)
            for chance, label in best
            if all(each in classes for each in classifier.syntax.classes_in(label))
        ]
        return found if found and found[0].label == best[0][1] else []

    def similar(self, name: str, wanted: Callable[[str], bool], count: int) -> list[str]:
        space = self.pool.space
        names = [other for other in space.features if other != name and wanted(other)]
        if name not in space.features or not names:
            return []
        cosines = unit(space.of(names)) @ unit(space.features[name])
        return [names[row] for row in cosines.topk(min(count, len(names))).indices.tolist()]

    def step(self) -> bool:
        """Embed a few images, and bring the rest up to date. Returns whether more are left."""
        labelled = self._labelled()
        urgent = {name: self._images[name] for name in self.shown}
        if not self.learns:
            return self.pool.add_some(urgent, only_urgent=True)
        busy = self.pool.add_some({**urgent, **labelled.images})
        space = self.pool.space
        known = labelled.only(name for name in labelled.images if name in space.features)
        has_all = len(known) >= len(labelled.images.keys() - self._unreadable.keys())
        # While images wait, fitting gets half of the time at most.
        if has_all and not (busy and time.monotonic() < self._rests_until):
            self._refit(known, space)
        self._suggest(labelled, known, space)
        return busy

    def _work(self) -> None:
        try:
            with silence():
                self.pool.add_stored()
                while not self._stop.is_set():
                    self._wake.clear()
                    if not self.step() and not self._stop.is_set():
                        self._wake.wait()
        except Exception as error:  # whatever it is, answers must go on being saved
            self.problem = f"The model has stopped ({first_line(error)}). Labels are still saved."
            say(self.problem)

    def _has_grown(self, space: Space, since: int) -> bool:
        return len(space.features) > since * (GROWTH if self.pool.waiting else 1)

    def _refit(self, known: Labelled, space: Space) -> None:
        is_same_space = space.generation == self._guessing[1].generation
        if (
            known == self._fitted
            and is_same_space
            and not self._has_grown(space, self._fitted_pool)
        ):
            return
        began, names, assessment = time.monotonic(), list(known.images), Assessment()
        if known.is_varied:
            learner = task_for(known.syntax).learner(
                space.of(names),
                known.of(names),
                space.of(name for name in space.features if name not in known.labels),
                widths=space.widths,
                groups=known.related(names),
            )
            assessment = assess(learner, known, seed=self._seed)
        if self._own and self._own.label_digests is not None:
            self.adds_to_model = not self._own.was_labelled(self._digests_of(known)).any()
        self._guessing = assessment, space
        self._fitted, self._fitted_pool = known, len(space.features)
        self._rests_until = 2 * time.monotonic() - began

    def _digests_of(self, known: Labelled) -> list[int]:
        """The digests of the first labelled images. Each is computed once."""
        images = dict(islice(known.images.items(), _MOST_DIGESTS))
        new = {name: origin for name, origin in images.items() if name not in self._digests}
        self._digests |= digests(self._bundle, new)
        return [self._digests[name] for name in images if name in self._digests]

    def _suggest(self, labelled: Labelled, known: Labelled, space: Space) -> None:
        def is_free(name: str) -> bool:
            return name not in labelled.images and name not in self._passed

        labels_then, pool_then = self._suggested_at
        due = (
            abs(len(known) - labels_then) >= _LABELS_A_ROUND
            or self._has_grown(space, pool_then)
            or sum(map(is_free, self.suggested)) <= _ROUND - _LABELS_A_ROUND
        )
        free = [name for name in space.features if is_free(name)] if due and self._suggests else []
        if free:
            names = [*known.images, *free]
            labels, probe = known.of(known.images), task_for(known.syntax).probe
            rows = rows_to_label(space.of(names), labels, _ROUND, seed=self._seed, probe=probe)
            self.suggested = [names[row] for row in rows]
            self._suggested_at = len(known), len(space.features)
