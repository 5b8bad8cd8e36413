"""The images that the page's model has looked at, with their features as `fit` builds on them."""

import math
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import torch
from torch import Tensor

from fewlabel.data.images.origins import Images
from fewlabel.errors import InputError
from fewlabel.features.extract import inference_batch_size
from fewlabel.features.store import FeatureStore
from fewlabel.index.whitening import learn_whitening
from fewlabel.models.bundle import Bundle
from fewlabel.models.representation import Representation

GROWTH = 1.5  # of the pool, after which what was learnt from it is learnt again
_FEWEST_WHITENED = 32


@dataclass(frozen=True)
class Space:
    """Features that can be compared. Those of another `generation` cannot be compared with them."""

    features: dict[str, Tensor]
    widths: list[int]  # of the parts that the labels weigh
    generation: int = 0

    def of(self, names: Iterable[str]) -> Tensor:
        rows = [self.features[name] for name in names]
        return torch.stack(rows) if rows else torch.empty(0, sum(self.widths))


class Pool:
    """A public encoder's layers are whitened on these images. A run's features stay as they are."""

    def __init__(self, store: FeatureStore, bundle: Bundle, waiting: Images) -> None:
        self._store, self._bundle, self.waiting = store, bundle, waiting
        self._whitens = not bundle.size_is_settled
        self._read: dict[str, Tensor] = {}  # as the store gives them
        self._whitening: Representation | None = None
        self._whitened_at = 0
        self.space = Space({}, bundle.encoder.voting_widths)  # replaced, never changed

    def add_stored(self) -> None:
        with suppress(InputError):  # there are none; any other cause will come up again
            self._add(self.waiting, deadline=time.monotonic())

    def add_some(self, urgent: Images, *, only_urgent: bool = False) -> bool:
        """Embed a few more images, if any are left."""
        store = self._store
        every = chain(urgent.items(), () if only_urgent else self.waiting.items())
        new = (each for each in every if each[0] not in self._read and each[0] not in store.skipped)
        images = dict(
            islice(new, 2 * inference_batch_size(self._bundle.image_size, store.hardware))
        )
        try:
            self._add(images)
        except InputError:
            if images.keys() - store.skipped.keys():  # not for unreadable files
                raise
            self._take({})
        return bool(images)

    def _add(self, images: Images, deadline: float = math.inf) -> None:
        if not images:
            return
        if self._whitens:
            found = self._store.read_pooled([self._bundle], images, deadline=deadline)
        else:
            found = self._store.read(self._bundle, images, deadline=deadline)
        self._take(dict(zip(found.names, found.features, strict=True)))

    def _take(self, new: dict[str, Tensor]) -> None:
        self._read |= new
        waiting = {
            name: origin
            for name, origin in self.waiting.items()
            if name not in self._read and name not in self._store.skipped
        }
        space, count = self.space, len(self._read)
        is_last = bool(self.waiting) and not waiting
        is_due = count > self._whitened_at * (1 if is_last else GROWTH)
        if self._whitens and is_due and count >= _FEWEST_WHITENED:
            widths = self._bundle.encoder.pooled_widths(self._bundle.image_size)
            self._whitening = learn_whitening(torch.stack([*self._read.values()]), [widths])
            self._whitened_at, new = count, self._read
            space = Space({}, self._whitening.widths, space.generation + 1)
        if new:
            added = dict(zip(new, self.represented(torch.stack([*new.values()])), strict=True))
            self.space = Space(space.features | added, space.widths, space.generation)
        self.waiting = waiting

    @torch.no_grad()
    def represented(self, stored: Tensor) -> Tensor:
        """Features in the present space. Until there is a whitening, they are the output alone."""
        if self._whitening is None:
            return stored[:, : self._bundle.encoder.width]
        return self._whitening(stored)
