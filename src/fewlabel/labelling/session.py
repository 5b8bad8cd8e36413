"""The labelling session, apart from the web: which image comes next, and what an answer does."""

import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import Timeout

from fewlabel.data.images.origins import Images
from fewlabel.data.images.preview import Viewer
from fewlabel.data.images.scan import in_sample_order, scan
from fewlabel.data.labels.label_file import LabelFile, can_name, class_name
from fewlabel.data.labels.labelled import spelling
from fewlabel.errors import InputError, some_of
from fewlabel.features.store import FeatureStore
from fewlabel.labelling.suggester import Suggester
from fewlabel.models.bundle import Bundle, load_bundle, ready_for
from fewlabel.options.labelling import LabelOptions
from fewlabel.results import LabelResult, skipped_list
from fewlabel.runtime.files import holding
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.progress import say

_QUEUE, _GRID = 10, 24
_MOST_ASKED = 500  # blank rows; more is a list of the collection, not a choice from it


class LabellingSession:
    """One person's labelling. Images go by their number, so no caller can name another file."""

    def __init__(
        self,
        store: FeatureStore,
        bundle: Bundle,
        images: Images,
        file: LabelFile,
        viewer: Viewer,
        *,
        at_random: bool,
        seed: int,
    ) -> None:
        self.file, self.viewer, self.origins = file, viewer, list(images.values())
        self._names, self._numbers = list(images), {name: n for n, name in enumerate(images)}
        self._at_random, self._unreadable = at_random, store.skipped
        self._passed: set[str] = set()
        self._lock = threading.Lock()
        classifier = bundle.classifier
        self._model_classes = classifier.classes if classifier else ()
        self._classes = list(self._model_classes)
        self.suggester = Suggester(
            store,
            bundle,
            images,
            lambda: file.labelled,
            self._passed,
            suggests=not at_random,
            seed=seed,
        )

    def state(self) -> dict[str, Any]:
        suggester = self.suggester
        with self._lock:
            self.file.refresh()
            asked = self.file.asked if len(self.file.asked) <= _MOST_ASKED else []
            order = (name for name in asked if name in self._numbers)
            free = filter(self._is_free, chain(order, suggester.suggested, self._names))
            queue = list(dict.fromkeys(islice(free, 3 * _QUEUE)))[:_QUEUE]
            counts = self.file.labelled.counts()
            classes = [{"name": n, "count": counts.get(n, 0)} for n in self._known_classes()]
        suggester.shown = () if self._at_random else queue
        suggester.wake()
        return {
            "file": self.file.path.name,
            "images": len(self._names),
            "classes": classes,
            "queue": self.describe([self._numbers[name] for name in queue]),
            "estimate": suggester.estimate and asdict(suggester.estimate),
            "progress": suggester.progress,
            "problem": suggester.problem,
            "random": self._at_random,
        }

    def describe(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """An audit shows no guesses, which would sway its labels."""
        names = self._named(numbers)
        guesses = (None if self._at_random else self.suggester.guess(name) for name in names)
        return [
            {
                "id": number,
                "name": name,
                "guess": guess and asdict(guess),
                "free": self._is_free(name),
            }
            for number, name, guess in zip(numbers, names, guesses, strict=True)
        ]

    def similar(self, number: int) -> list[dict[str, Any]]:
        names = self.suggester.similar(self._named([number])[0], self._is_free, _GRID - 1)
        return self.describe([number, *(self._numbers[name] for name in names)])

    def answer(self, numbers: Sequence[int], label: str) -> None:
        """Images that were confirmed together are a group, or they would flatter the estimate."""
        names = self._named(numbers)
        with self._lock:
            group = f"like {names[0]}" if len(names) > 1 else ""
            self.file.assign(names, class_name(label, self._known_classes()), group=group)

    def skip(self, numbers: Sequence[int]) -> None:
        self._passed.update(self._named(numbers))

    def undo(self, numbers: Sequence[int]) -> None:
        names = self._named(numbers)
        with self._lock:
            labels = set(self.file.labelled.of(self.file.labelled.labels.keys() & names))
            self.file.withdraw(names)
            # A class that was mistyped a moment ago goes again. No other key moves.
            unused = labels - {*self.file.classes, *self._model_classes}
            if self._classes and self._classes[-1] in unused:
                self._classes.pop()
            self._passed.difference_update(names)

    def result(self) -> LabelResult:
        with self._lock:
            return LabelResult(
                str(self.file.path),
                self.file.added,
                self.file.labelled.counts(),
                self.suggester.estimate,
                skipped_list(self._unreadable),
            )

    def _known_classes(self) -> list[str]:
        """A class keeps its place, and so its key. The file's spelling wins over the model's."""
        names = (*self._classes, *self.file.classes)
        self._classes = [*{spelling(name): name for name in names}.values()]
        return self._classes

    def _is_free(self, name: str) -> bool:
        taken = (self.file.labelled.labels, self._passed, self._unreadable)
        return name in self._numbers and not any(name in each for each in taken)

    def _named(self, numbers: Sequence[int]) -> list[str]:
        if not all(0 <= number < len(self._names) for number in numbers):
            raise InputError("There is no such image. Reload the page.")
        return [self._names[number] for number in dict.fromkeys(numbers)]


@contextmanager
def open_session(options: LabelOptions) -> Iterator[LabellingSession]:
    source, path, seed = options.images, options.labels.resolve(), options.seed
    assert isinstance(source, Path)
    every = scan(source)
    if odd := [name for name in every if not can_name(name)]:
        say(f"Leaving out {some_of(odd)}, which a CSV file cannot name. Rename them.")
    images = in_sample_order({name: every[name] for name in every if can_name(name)}, seed)
    if options.random:
        images = {name: images[name] for name in random.Random(seed).sample([*images], len(images))}
    bundle = ready_for(load_bundle(options.model), every, options.bands, options.stack)
    store = FeatureStore(select_hardware(options.device, options.precision))
    viewer = Viewer(bundle.bands, options.show_bands)
    with _locked(path):
        file = LabelFile(path, every, source, options.columns)
        session = LabellingSession(
            store, bundle, images, file, viewer, at_random=options.random, seed=seed
        )
        with session.suggester.working():
            yield session


@contextmanager
def _locked(labels: Path) -> Iterator[None]:
    lock = labels.with_name(f".{labels.name}.fewlabel-lock")
    try:
        with holding(lock, wait=False):
            yield
    except Timeout as error:
        raise InputError(
            f"Another `fewlabel label` is writing {labels}. End it, or give another --labels."
        ) from error
