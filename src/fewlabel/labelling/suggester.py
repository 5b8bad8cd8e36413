"""The model behind the labelling page: the index and the label step of `fit`.

One thread grows the index, and another fits the labels on the latest. So no key waits for either.
"""

import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from torch import Tensor

from fewlabel.classify.suggest import rows_to_label
from fewlabel.data.images.origins import Images
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import first_line
from fewlabel.features.digests import digests
from fewlabel.features.extract import Features
from fewlabel.features.store import FeatureStore
from fewlabel.index.index import Index
from fewlabel.labelling.assessment import Assessment, assess
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import Bundle
from fewlabel.runtime.progress import reporting_to, say, silence
from fewlabel.tasks import task_for

_MOST_CANDIDATES = 5000  # images to choose among
_ROUND, _LABELS_A_ROUND = 25, 12
_GUESSES = 3
_MOST_DIGESTS = 500  # labelled images that are compared with those the model learnt from


@dataclass(frozen=True)
class Guess:
    label: str
    confidence: float | None  # None until it is calibrated


@dataclass(frozen=True)
class _State:
    """What was made of one index. Features of different indexes cannot be compared."""

    index: Index | None = None
    labelled: Labelled = field(default_factory=lambda: Labelled({}, {}))
    assessment: Assessment = field(default_factory=Assessment)
    shown: dict[str, Tensor] = field(default_factory=dict)  # features of the images on show


class _Stopped(BaseException):
    """The page has finished, so work that is under way is dropped."""


class Suggester:
    """Its attributes are replaced, never changed, so other threads read them without a lock."""

    def __init__(
        self,
        store: FeatureStore,
        own: Bundle | None,  # a model that has a classifier already
        images: Images,
        indexes: Iterator[Index],
        labelled: Callable[[], Labelled],
        passed: Container[str],
        *,
        suggests: bool,
        seed: int,
    ) -> None:
        self._store, self._own, self._images, self._indexes = store, own, images, indexes
        self._labelled, self._passed, self._suggests, self._seed = labelled, passed, suggests, seed
        self._state, self._is_growing = _State(), True
        self._own_features, self._digests = dict[str, Tensor](), dict[str, int]()
        self._suggested_at: tuple[int, Index | None] = (0, None)
        self._wake, self._wanted, self._stop = (threading.Event() for _ in range(3))
        self.index: Index | None = None  # the latest
        self.shown: Sequence[str] = ()  # set by the page
        self.learns = True  # set by the session; false while the labels are not for learning from
        self.suggested: list[str] = []
        self.adds_to_model = False  # whether no label is one that the given model learnt from
        self.problem: str | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        jobs = (self._keep_growing, self._keep_fitting)
        threads = [threading.Thread(target=self._guarded, args=[job]) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            for event in (self._stop, self._wanted, self._wake):
                event.set()
            for thread in threads:
                thread.join()

    def wake(self) -> None:
        self._wake.set()

    @property
    def assessment(self) -> Assessment:
        return self._state.assessment

    @property
    def progress(self) -> tuple[int, int]:
        """How many images the guesses rest on, and how many they may come to."""
        index = self._state.index
        seen = len(index.names) if index else 0
        is_behind = self._is_growing or index is not self.index
        return seen, len(self._images) if self.learns and is_behind else seen

    def guesses(self, name: str, classes: Container[str], *, own: bool) -> list[Guess]:
        """The likeliest classes, by the given model's `own` classifier or else by the labels'.

        There are none if the likeliest has left `classes` since the classifier was fitted.
        """
        state = self._state
        classifier, features = state.assessment.classifier, _features(state, name)
        if own and self._own:
            classifier, features = self._own.classifier, self._own_features.get(name)
        if classifier is None or features is None:
            return []
        best = classifier.guesses(features)[:_GUESSES]
        is_calibrated = own or state.assessment.judged is not None
        found = [
            Guess(label, chance if is_calibrated else None)
            for chance, label in best
            if all(each in classes for each in classifier.syntax.classes_in(label))
        ]
        return found if found and found[0].label == best[0][1] else []

    def similar(self, name: str, wanted: Callable[[str], bool], count: int) -> list[str]:
        state = self._state
        if state.index is None or (features := _features(state, name)) is None:
            return []
        order = (unit(state.index.features) @ unit(features)).argsort(descending=True)
        nearest = (state.index.names[row] for row in order.tolist())
        return [*islice((other for other in nearest if other != name and wanted(other)), count)]

    def grow(self) -> bool:
        """Make the next, larger index. Returns whether there was one."""
        if index := next(self._indexes, None):
            self.index = index
        self._is_growing = index is not None
        self.wake()
        return self._is_growing

    def update(self) -> None:
        """Bring the guesses, the estimate and the suggestions up to date."""
        shown = {name: self._images[name] for name in self.shown}
        if self._own:
            found = self._store.read(self._own, shown, may_be_empty=True)
            self._own_features = self._own_features | found.by_name()
        if not self.learns:
            return
        self._wanted.set()
        if not (index := self.index):
            return
        labelled, state = self._labelled(), self._state
        known, features = index.read(labelled.images), index.read(shown).by_name()
        readable = labelled.only(known.names)
        if index is state.index:
            state = self._state = replace(state, shown=features)
        if index is not state.index or readable != state.labelled:
            assessment = assess(index, readable, seed=self._seed)
            self._check_against_own(readable)
            self._state = _State(index, readable, assessment, features)
        if self._suggests:
            self._suggest(index, labelled, known)

    def _keep_growing(self) -> None:
        self._wanted.wait()
        while not self._stop.is_set() and self.grow():
            pass

    def _keep_fitting(self) -> None:
        while not self._stop.is_set():
            self._wake.clear()
            self.update()
            if not self._stop.is_set():
                self._wake.wait()

    def _guarded(self, job: Callable[[], None]) -> None:
        def stop_if_finished(title: str, done: int, total: int) -> None:
            if self._stop.is_set():
                raise _Stopped

        try:
            with silence(), reporting_to(stop_if_finished), suppress(_Stopped):
                job()
        except Exception as error:  # whatever it is, answers must go on being saved
            self.problem = f"The model has stopped ({first_line(error)}). Labels are still saved."
            say(self.problem)

    def _check_against_own(self, labelled: Labelled) -> None:
        """Find out if the given model learnt from any of the first labelled images."""
        classifier = self._own and self._own.classifier
        if not (self._own and classifier and classifier.label_digests is not None):
            return
        images = dict(islice(labelled.images.items(), _MOST_DIGESTS))
        new = {name: origin for name, origin in images.items() if name not in self._digests}
        self._digests |= digests(self._own, new)
        found = [self._digests[name] for name in images if name in self._digests]
        self.adds_to_model = not classifier.was_labelled(found).any()

    def _suggest(self, index: Index, labelled: Labelled, known: Features) -> None:
        def is_free(name: str) -> bool:
            return name in self._images and name not in labelled.images and name not in self._passed

        labels_then, index_then = self._suggested_at
        is_due = (
            abs(len(known.names) - labels_then) >= _LABELS_A_ROUND
            or index is not index_then
            or sum(map(is_free, self.suggested)) <= _ROUND - _LABELS_A_ROUND
        )
        free = [*islice(filter(is_free, index.names), _MOST_CANDIDATES)] if is_due else []
        if free:
            every = Features.joined([known, index.read({n: self._images[n] for n in free})])
            labels, probe = labelled.of(known.names), task_for(labelled.syntax).probe
            rows = rows_to_label(every.features, labels, _ROUND, seed=self._seed, probe=probe)
            self.suggested = [every.names[row] for row in rows]
            self._suggested_at = len(known.names), index


def _features(state: _State, name: str) -> Tensor | None:
    if state.index and name in state.index.rows:
        return state.index.features[state.index.rows[name]]
    return state.shown.get(name)
