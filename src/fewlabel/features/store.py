"""The feature store: an image goes through an encoder once, whichever command asks.

`predict` and `embed` keep no features in it, since they would only fill the cache.
"""

import copy
import hashlib
from collections import defaultdict
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fewlabel.data.images.decode import none_readable
from fewlabel.data.images.origins import Images, Origin
from fewlabel.features import database
from fewlabel.features.extract import Features, Views, extract
from fewlabel.features.quantised import int8_pays
from fewlabel.models.bundle import Bundle
from fewlabel.models.encoder import Encoder
from fewlabel.models.joined import Joined
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import on_first

_BLOCK = 1000  # images whose layers are whitened at once


class FeatureStore:
    """Features by the encoder's weights, the preprocessing, the precision and the image.

    Of a joined model it keeps the ensemble's layers, which serve any whitening of them, and apart
    from those the adapted encoder's output.
    Do not give it an encoder that is still training, since it hashes the weights only once.
    A `quick` store reads in 8-bit integers where that pays, unless the user named a precision.
    """

    def __init__(self, hardware: Hardware, *, quick: bool = False) -> None:
        self.hardware, self._quick = hardware, quick and hardware.may_use_int8
        self._int8_pays = WeakKeyDictionary[Encoder, bool]()
        self.skipped: dict[str, str] = {}  # the command's unreadable images, with the reason
        self._digests = WeakKeyDictionary[Encoder, str]()
        self._in_memory = defaultdict[str, dict[Origin, Tensor]](dict)

    def exact(self) -> "FeatureStore":
        """This store in the precision that `predict` has."""
        other = copy.copy(self)
        other._quick = False
        return other

    def hardware_for(self, bundle: Bundle) -> Hardware:
        """How this store computes this model's features."""
        if not self._quick or self.hardware.int8:
            return self.hardware
        stored = _stored_parts(bundle)[0]
        if stored.encoder not in self._int8_pays:
            self._int8_pays[stored.encoder] = int8_pays(stored)
        return replace(self.hardware, int8=self._int8_pays[stored.encoder])

    @torch.no_grad()
    def read(
        self,
        bundle: Bundle,
        images: Images,
        *,
        views: Views | None = None,
        may_be_empty: bool = False,
    ) -> Features:
        """The features of the readable images, in order, or of one augmented view of each."""
        parts = [self._find_or_compute(part, images, views) for part in _stored_parts(bundle)]
        if not (names := [name for name in images if all(name in part for part in parts)]):
            if may_be_empty:
                return Features([], torch.empty(0, 0))
            raise none_readable(images, self.skipped)

        def block(start: int) -> Tensor:
            own = [torch.stack([part[n] for n in names[start : start + _BLOCK]]) for part in parts]
            if not isinstance(joined := bundle.encoder, Joined):
                return own[0]
            device = joined.representation.output_centres.device
            return joined.representation(*(each.to(device) for each in own)).cpu()

        return Features(names, torch.cat([*map(block, range(0, len(names), _BLOCK))]))

    def _find_or_compute(
        self, bundle: Bundle, images: Images, views: Views | None
    ) -> dict[str, Tensor]:
        key = self.key(bundle)
        in_memory = {} if views else self._in_memory[key]  # a view is asked for only once
        found = {name: in_memory[each] for name, each in images.items() if each in in_memory}
        waiting = {
            n: each for n, each in images.items() if n not in found and n not in self.skipped
        }
        if not waiting:
            return found
        # These come before the images are read, in case one changes meanwhile.
        image_keys = on_first(database.image_keys)(waiting, views.describe if views else None)
        found |= _load(key, image_keys).by_name()
        if new := {name: origin for name, origin in waiting.items() if name not in found}:
            for chunk in extract(bundle, new, self.hardware_for(bundle), self.skipped, views):
                own = {image_keys[name]: row for name, row in chunk.items() if name in image_keys}
                on_first(database.save)(key, own)
                found |= chunk
        in_memory.update((images[name], row) for name, row in found.items())
        return found

    def key(self, bundle: Bundle) -> str:
        """What the features depend on, apart from the image."""
        encoder, hardware = bundle.encoder, self.hardware_for(bundle)
        if encoder not in self._digests:
            digest = hashlib.sha256(bundle.spec.model_dump_json().encode())
            for weight in encoder.state_dict().values():
                digest.update(weight.cpu().contiguous().numpy().data)
            self._digests[encoder] = digest.hexdigest()
        preprocessing = bundle.preprocessing.model_dump_json()
        parts = (self._digests[encoder], preprocessing, hardware.dtype, hardware.int8)
        return hashlib.sha256(repr((database.LAYOUT, *parts)).encode()).hexdigest()[:32]


def _stored_parts(bundle: Bundle) -> list[Bundle]:
    if isinstance(joined := bundle.encoder, Joined):
        return [bundle.with_encoder(each, each.spec) for each in joined.readers]
    return [bundle]


@on_first  # only the first process's cache is used, so that all agree on what is left to compute
def _load(key: str, image_keys: dict[str, bytes]) -> Features:
    found = database.load(key, image_keys)
    return Features(list(found), torch.stack([*found.values()]) if found else torch.empty(0, 0))
