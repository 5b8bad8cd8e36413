"""The feature store: an image goes through an encoder once, whichever command asks.

`predict` and `embed` do not use it: they see each image once, and would only fill the cache.
"""

import hashlib
import math
from collections import defaultdict
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fewlabel.data.images.decode import none_readable
from fewlabel.data.images.origins import Images, Origin
from fewlabel.features import database
from fewlabel.features.extract import OUTPUT, Features, extract
from fewlabel.features.run_embeddings import read_run_embeddings
from fewlabel.models.bundle import Bundle
from fewlabel.models.encoder import Encoder, Layer
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import on_first

_FEW = 1000  # images, whose other layers stay in memory too: the cache may not have taken them


class FeatureStore:
    """Features by the encoder's weights, the preprocessing, the precision and the image.

    One pass stores the output and all of the encoder's `layers`. Do not give it an encoder that
    is still training, since it hashes the weights only once.
    """

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.skipped: dict[str, str] = {}  # the command's unreadable images, with the reason
        self._digests = WeakKeyDictionary[Encoder, str]()
        self._loaded = defaultdict[tuple[str, Layer | None], dict[Origin, Tensor]](dict)

    def read(
        self,
        bundle: Bundle,
        images: Images,
        *,
        layer: Layer | None = OUTPUT,
        deadline: float = math.inf,
        may_be_empty: bool = False,
    ) -> Features:
        """The readable images' features, in order: all stored ones, and others until `deadline`."""
        stored, key = self.stored(bundle, images, layer=layer), self._key(bundle)
        new = {n: o for n, o in images.items() if n not in stored and n not in self.skipped}
        loaded = self._loaded[key, layer]
        if new:
            stamps = _image_keys(new)  # before the images are read, in case one changes meanwhile
            for chunk in extract(
                bundle, new, self.hardware, self.skipped, with_layers=True, deadline=deadline
            ):
                _save(key, {stamps[name]: chunk[name] for name in chunk if name in stamps})
                for each in (OUTPUT, *bundle.encoder.layers) if len(new) <= _FEW else (layer,):
                    self._loaded[key, each] |= {new[name]: chunk[name][each] for name in chunk}
        names = [name for name, origin in images.items() if origin in loaded]
        if names:
            return Features(names, torch.stack([loaded[images[name]] for name in names]))
        if may_be_empty:
            return Features([], torch.empty(0, bundle.encoder.width))
        raise none_readable(images, self.skipped)

    def stored(self, bundle: Bundle, images: Images, *, layer: Layer | None = OUTPUT) -> Images:
        """Those of `images` whose features need no computing."""
        key = self._key(bundle)
        loaded = self._loaded[key, layer]
        missing = {name: origin for name, origin in images.items() if origin not in loaded}
        if missing and (found := _load(key, bundle, missing, layer)):
            origins = (images[name] for name in found.names)
            loaded.update(zip(origins, found.features, strict=True))
        return {name: origin for name, origin in images.items() if origin in loaded}

    def _key(self, bundle: Bundle) -> str:
        encoder, hardware = bundle.encoder, self.hardware
        if encoder not in self._digests:
            digest = hashlib.sha256(bundle.spec.model_dump_json().encode())
            for weight in encoder.state_dict().values():
                digest.update(weight.cpu().contiguous().numpy().data)
            self._digests[encoder] = digest.hexdigest()
        preprocessing = bundle.preprocessing.model_dump_json()
        parts = (self._digests[encoder], preprocessing, hardware.bfloat16, hardware.int8)
        return hashlib.sha256(repr((database.LAYOUT, *parts)).encode()).hexdigest()[:32]


# Only the first process's cache is used, so that all agree on what is left to compute.
_image_keys, _save = on_first(database.image_keys), on_first(database.save)


@on_first
def _load(key: str, bundle: Bundle, images: Images, layer: Layer | None) -> Features | None:
    found = read_run_embeddings(bundle, images) if layer is OUTPUT else {}
    found |= database.load(key, images, layer)
    return Features(list(found), torch.stack(list(found.values()))) if found else None
