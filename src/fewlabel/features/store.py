"""The feature store: an image goes through an encoder once, whichever command asks.

`predict` and `embed` do not use it: they see each image once, and would only fill the cache.
"""

import copy
import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fewlabel.data.images.decode import none_readable
from fewlabel.data.images.origins import Images, Origin
from fewlabel.features import database
from fewlabel.features.extract import OUTPUT, POOLED, Features, extract
from fewlabel.features.quantised import int8_pays
from fewlabel.models.bundle import Bundle
from fewlabel.models.encoder import Encoder
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import current_group, on_first
from fewlabel.runtime.progress import reachable, track, without_progress

_FEW = 1000  # images, whose layers are kept even if only their output was asked for
_FIRST_TURN, _TURN_SECONDS = 32, 2.0  # several encoders take turns, of so many images or so long


class FeatureStore:
    """Features by the encoder's weights, the preprocessing, the precision and the image.

    A joined model's features are made from those of its members, which are stored in its place.
    Do not give it an encoder that is still training, since it hashes the weights only once.
    A `quick` store reads in 8-bit integers where that pays, unless the user named a precision.
    """

    def __init__(self, hardware: Hardware, *, quick: bool = False) -> None:
        self.hardware, self._quick = hardware, quick and hardware.may_use_int8
        self._int8_pays = WeakKeyDictionary[Encoder, bool]()
        self.skipped: dict[str, str] = {}  # the command's unreadable images, with the reason
        self._digests = WeakKeyDictionary[Encoder, str]()
        self._loaded = defaultdict[tuple[str, str], dict[Origin, Tensor]](dict)

    def exact(self) -> "FeatureStore":
        """This store in the precision that `predict` has."""
        other = copy.copy(self)
        other._quick = False
        return other

    def hardware_for(self, bundle: Bundle) -> Hardware:
        """How this store computes the features of an encoder that is not joined."""
        if not self._quick:
            return self.hardware
        if bundle.encoder not in self._int8_pays:
            self._int8_pays[bundle.encoder] = int8_pays(bundle)
        is_in_int8 = self.hardware.int8 or self._int8_pays[bundle.encoder]
        return replace(self.hardware, int8=is_in_int8)

    @torch.no_grad()
    def read(
        self,
        bundle: Bundle,
        images: Images,
        *,
        deadline: float = math.inf,
        may_be_empty: bool = False,
    ) -> Features:
        """The readable images' features, in order: all stored ones, and others until `deadline`."""
        parts, kind = _stored_as(bundle)
        names = self._fill(parts, images, kind, deadline)
        if not names and may_be_empty:
            return Features([], torch.empty(0, bundle.encoder.width))
        if not names:
            raise none_readable(images, self.skipped)
        origins = [images[name] for name in names]
        chunks = (
            self._rows(parts, origins[n : n + _FEW], kind) for n in range(0, len(names), _FEW)
        )
        return Features(names, torch.cat([*map(bundle.encoder.from_stored, chunks)]))

    def read_pooled(
        self, bundles: Sequence[Bundle], images: Images, *, deadline: float = math.inf
    ) -> Features:
        """As `read`, but each encoder's output and layers, all side by side. None is joined."""
        if not (names := self._fill(bundles, images, POOLED, deadline)):
            raise none_readable(images, self.skipped)
        return Features(names, self._rows(bundles, [images[name] for name in names], POOLED))

    def stored(self, bundle: Bundle, images: Images) -> Images:
        """Those of `images` whose features need no computing."""
        parts, kind = _stored_as(bundle)
        return self._stored(parts, images, kind)

    def _stored(self, bundles: Sequence[Bundle], images: Images, kind: str) -> Images:
        for bundle in bundles:
            key = self.key(bundle)
            loaded = self._loaded[key, kind]
            missing = {name: origin for name, origin in images.items() if origin not in loaded}
            if missing and (found := _load(key, missing, kind)):
                origins = (images[name] for name in found.names)
                loaded.update(zip(origins, found.features, strict=True))
            images = {name: origin for name, origin in images.items() if origin in loaded}
        return images

    def _fill(
        self, bundles: Sequence[Bundle], images: Images, kind: str, deadline: float
    ) -> list[str]:
        """Compute what is missing, until `deadline`. Returns the images that all encoders have."""
        done = set(self._stored(bundles, images, kind))
        waiting = {n: each for n, each in images.items() if n not in done and n not in self.skipped}
        if bundles[1:]:
            done.update(self._compute_in_turns(bundles, waiting, kind, deadline))
        else:
            done.update(self._compute(bundles[0], waiting, kind, deadline))
        return [name for name in images if name in done]

    def _compute_in_turns(
        self, bundles: Sequence[Bundle], images: Images, kind: str, deadline: float
    ) -> list[str]:
        """So that all the encoders have reached the same image when the time is up."""
        group, waiting, done = current_group(), iter(images.items()), list[str]()
        count, first_began = _FIRST_TURN * group.size, time.monotonic()
        turn: Images
        with track("Embedding") as update:
            while turn := dict(islice(waiting, count)):
                began = time.monotonic()
                with without_progress():
                    for number, bundle in enumerate(bundles):  # the others catch up with the first
                        turn = self._compute(bundle, turn, kind, math.inf if number else deadline)
                done += turn
                update(len(done), reachable(len(done), len(images), first_began, deadline))
                now = time.monotonic()
                is_late, is_quick = group.from_first((now > deadline, now - began < _TURN_SECONDS))
                if is_late:
                    break
                count *= 1 + is_quick
        return done

    def _compute(self, bundle: Bundle, images: Images, kind: str, deadline: float) -> Images:
        stored, key = self._stored([bundle], images, kind), self.key(bundle)
        if new := {name: origin for name, origin in images.items() if name not in stored}:
            stamps = _image_keys(new)  # before the images are read, in case one changes meanwhile
            with_layers, hardware = kind == POOLED or len(new) <= _FEW, self.hardware_for(bundle)
            for chunk in extract(
                bundle, new, hardware, self.skipped, with_layers=with_layers, deadline=deadline
            ):
                _save(key, {stamps[name]: chunk[name] for name in chunk if name in stamps})
                for name, kinds in chunk.items():
                    for each, features in kinds.items():
                        self._loaded[key, each][new[name]] = features
        loaded = self._loaded[key, kind]
        return {name: origin for name, origin in images.items() if origin in loaded}

    def _rows(self, bundles: Sequence[Bundle], origins: Sequence[Origin], kind: str) -> Tensor:
        tables = [self._loaded[self.key(bundle), kind] for bundle in bundles]
        return torch.cat([table[each] for each in origins for table in tables]).view(
            len(origins), -1
        )

    def key(self, bundle: Bundle) -> str:
        """What the features depend on, apart from the image."""
        encoder, hardware = bundle.encoder, self.hardware_for(bundle)
        if encoder not in self._digests:
            digest = hashlib.sha256(bundle.spec.model_dump_json().encode())
            for weight in encoder.state_dict().values():
                digest.update(weight.cpu().contiguous().numpy().data)
            self._digests[encoder] = digest.hexdigest()
        preprocessing = bundle.preprocessing.model_dump_json()
        halves = "float16" if hardware.float16 else hardware.bfloat16
        parts = (self._digests[encoder], preprocessing, halves, hardware.int8 and "fixed ranges")
        return hashlib.sha256(repr((database.LAYOUT, *parts)).encode()).hexdigest()[:32]


def _stored_as(bundle: Bundle) -> tuple[list[Bundle], str]:
    return (members, POOLED) if (members := bundle.members) else ([bundle], OUTPUT)


# Only the first process's cache is used, so that all agree on what is left to compute.
_image_keys, _save = on_first(database.image_keys), on_first(database.save)


@on_first
def _load(key: str, images: Images, kind: str) -> Features | None:
    found = database.load(key, images, kind)
    return Features(list(found), torch.stack(list(found.values()))) if found else None
