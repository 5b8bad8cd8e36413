"""The model behind the labelling page: the index and the label step of `fit`.

One thread grows the index, and another fits the labels on the latest. So no key waits for either.
"""

import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewlabel.classify.suggest import rows_to_label
from fewlabel.data.images.origins import Images
from fewlabel.data.labels.labelled import Labelled
from fewlabel.data.scan import first
from fewlabel.errors import first_line
from fewlabel.features.digests import digests
from fewlabel.features.extract import Features, encoder_inputs
from fewlabel.features.heat import lit, spread_over, with_evidence
from fewlabel.features.store import FeatureStore
from fewlabel.index.index import Index
from fewlabel.labelling.assessment import Assessment, assess
from fewlabel.labelling.pool import Pool
from fewlabel.models.bundle import Bundle
from fewlabel.models.classifier import Classifier
from fewlabel.runtime.progress import reporting_to, say, silence
from fewlabel.tasks import task_for

_MOST_CANDIDATES = 5000  # images to choose among
_ROUND, _LABELS_A_ROUND = 25, 12
_GUESSES = 3
_FEWEST_FREE, _FURTHER = 500, 128  # with fewer images left to offer, so many more are read
_MOST_DIGESTS = 500  # labelled images that are compared with those the model learnt from


@dataclass(frozen=True)
class Guess:
    label: str
    confidence: float | None  # None until it is calibrated


@dataclass(frozen=True)
class _State:
    """What was made of one index. Features of different indexes cannot be compared."""

    pool: Pool | None = None
    labelled: Labelled = field(default_factory=lambda: Labelled({}, {}))
    asked: Labelled | None = None  # those labels, with any of unreadable images
    assessment: Assessment = field(default_factory=Assessment)
    shown: dict[str, Tensor] = field(default_factory=dict)  # features of the images on show


class _Stopped(BaseException):
    """The page has finished, so work that is under way is dropped."""


class _Interruptible(TorchFunctionMode):
    """Calls `check` before each of this thread's tensor operations, for work with no progress."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._check()
        return func(*args, **(kwargs or {}))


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
        self._thumbnails: dict[str, Tensor] = {}  # for finding copies among the labelled images
        self._suggested_from: Index | None = None
        self._threads: list[threading.Thread] = []
        self._stage = ""  # of the work on the index, or of what follows it
        self._wake, self._wanted, self._stop = (threading.Event() for _ in range(3))
        self.index: Index | None = None  # the latest
        self.shown: Sequence[str] = ()  # set by the page
        self.learns = True  # set by the session; false while the labels are not for learning from
        self.suggested: list[str] = []
        self.adds_to_model = False  # whether no label is one that the given model learnt from
        self.problem: str | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        self._start(self._keep_growing)
        self._start(self._keep_fitting)
        try:
            yield
        finally:
            for event in (self._stop, self._wanted, self._wake):
                event.set()
            for thread in self._threads:
                thread.join()

    def after_growing(self, job: Callable[[], None]) -> None:
        """Run `job` in the background, once the index is that of `fit`."""

        def wait_and_run() -> None:
            self._threads[0].join()
            self._check_stop()
            self._stage = ""
            with reporting_to(self._note_stage):
                job()

        self._start(wait_and_run)

    def wake(self) -> None:
        self._wake.set()

    @property
    def assessment(self) -> Assessment:
        return self._state.assessment

    @property
    def pool(self) -> Pool | None:
        return self._state.pool

    @property
    def is_current(self) -> bool:
        """Whether the assessment is of the labels as they are now."""
        return self._state.asked == self._labelled()

    @property
    def progress(self) -> str:
        """What the model is doing besides following the labels, or a blank."""
        pool, total = self.pool, len(self._images)
        if self.problem or not self.learns:
            return ""
        if not pool:
            return "The model is starting. You need not wait for it."
        if not self._is_growing and pool.index is self.index:
            return ""
        seen = min(len(pool.names), total)
        return (
            f"The model has seen {seen:,} of {total:,} images, and is still learning{self.stage}."
        )

    @property
    def stage(self) -> str:
        return self._stage and f" ({self._stage})"

    def guessed(self, *, own: bool) -> tuple[Pool, Classifier] | None:
        """The images that the model has read, with a classifier for their features."""
        state = self._state
        classifier = state.assessment.classifier
        if own and self._own and state.pool and state.pool.index.model.folder:
            classifier = self._own.classifier  # the index is of that very model
        return (state.pool, classifier) if state.pool and classifier else None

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

    def evidence(self, name: str, picture: Image.Image, *, own: bool) -> Image.Image | None:
        """The image's `picture`, lit where it speaks for the model's guess, if there is one."""
        state, hardware = self._state, self._store.hardware
        model, classifier = state.pool and state.pool.index.model, state.assessment.classifier
        if own and self._own:
            model, classifier = self._own, self._own.classifier
        if not (model and classifier):
            return None
        encoder = model.encoder.to(hardware.device).eval()
        for _, batch in encoder_inputs(model, {name: self._images[name]}, hardware, {}):
            if (heat := with_evidence(encoder, classifier, batch)[1][0]) is not None:
                return lit(
                    picture, spread_over(picture, heat, model.preprocessing.crop).clamp(0, 1)
                )
        return None

    def similar(self, examples: Sequence[str]) -> list[str]:
        state = self._state
        return state.pool.like(examples, state.shown) if state.pool else []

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
        # In the order in which `fit` reads them, since the folds follow it.
        readable, pool = labelled.only(sorted(known.names)), state.pool
        if pool and pool.index is index:
            state = self._state = replace(state, shown=features)
        with _Interruptible(self._check_stop):
            if not (pool and pool.index is index):
                pool = Pool.of(index)
            is_same = pool is state.pool and readable == state.labelled
            assessment = state.assessment
            if not is_same:
                assessment = assess(index, readable, seed=self._seed, thumbnails=self._thumbnails)
        if not is_same:
            self._check_against_own(readable)
        self._state = _State(pool, readable, labelled, assessment, features)
        if self._suggests:
            self._suggest(pool, labelled, known)
            self._read_further(pool, labelled)

    def _start(self, job: Callable[[], None]) -> None:
        # A second Ctrl-C need not wait for a daemon, as while a model is being downloaded.
        thread = threading.Thread(target=self._guarded, args=[job], daemon=True)
        thread.start()
        self._threads.append(thread)

    def _check_stop(self, *_: object) -> None:
        if self._stop.is_set():
            raise _Stopped

    def _note_stage(self, title: str, done: int, total: int) -> None:
        self._check_stop()
        self._stage = f"{title.lower()}, {done / max(total, 1):.0%}" if done < total else ""

    def _keep_growing(self) -> None:
        self._wanted.wait()
        with reporting_to(self._note_stage):
            while not self._stop.is_set() and self.grow():
                self._stage = ""

    def _keep_fitting(self) -> None:
        while not self._stop.is_set():
            self._wake.clear()
            self.update()
            if not self._stop.is_set():
                self._wake.wait()

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            with silence(), reporting_to(self._check_stop), suppress(_Stopped):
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

    def _is_free(self, name: str, labelled: Labelled) -> bool:
        return name in self._images and name not in labelled.images and name not in self._passed

    def _suggest(self, pool: Pool, labelled: Labelled, known: Features) -> None:
        left = sum(self._is_free(name, labelled) for name in self.suggested)
        if pool.index is self._suggested_from and left > _ROUND - _LABELS_A_ROUND:
            return
        free = [name for name in pool.names if self._is_free(name, labelled)][:_MOST_CANDIDATES]
        if free and not {*free} <= {*self.suggested}:
            every = Features.joined([known, pool.only(free)])
            labels, probe = labelled.of(known.names), task_for(labelled.syntax).probe
            with _Interruptible(self._check_stop):
                rows = rows_to_label(every.features, labels, _ROUND, seed=self._seed, probe=probe)
            self.suggested, self._suggested_from = [every.names[row] for row in rows], pool.index

    def _read_further(self, pool: Pool, labelled: Labelled) -> None:
        """An index holds only part of a large collection. The rest is read as it is needed."""
        if self._is_growing and len(labelled) < _FEWEST_FREE:
            return
        if sum(self._is_free(name, labelled) for name in pool.names) >= _FEWEST_FREE:
            return
        unread = {
            name: origin
            for name, origin in self._images.items()
            if not (name in pool.rows or name in labelled.images or name in self._store.skipped)
        }
        if more := first(unread, _FURTHER):
            self._state = replace(self._state, pool=pool.extended(pool.index.read(more)))
            self.wake()


def _features(state: _State, name: str) -> Tensor | None:
    if state.pool and name in state.pool.rows:
        return state.pool.features[state.pool.rows[name]]
    return state.shown.get(name)
