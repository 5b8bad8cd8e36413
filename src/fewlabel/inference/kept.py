"""The features that a run computed, kept so that more labels need no more embedding."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fewlabel.bundle import Bundle
from fewlabel.data.origins import Images, Origin, stamp
from fewlabel.files import write_tensors
from fewlabel.hardware import Hardware
from fewlabel.inference.embed import Embedded, embed_images
from fewlabel.rundir import EMBEDDINGS

FORMAT_VERSION = 1


@dataclass
class Embedder:
    """Embeds with one model, and no file twice. A file that has changed is another file."""

    bundle: Bundle
    hardware: Hardware
    skipped: dict[str, str]
    _known: dict[int, Tensor] = field(default_factory=dict)
    _keys: dict[Origin, int] = field(default_factory=dict)

    def recall(self, folder: Path) -> None:
        """Take what the run in `folder`, whose encoder this must be, has kept for these pixels."""
        try:
            with safe_open(folder / EMBEDDINGS, "pt") as file:
                if file.metadata() == self._metadata():
                    keys, features = file.get_tensor("keys"), file.get_tensor("features")
                    self._known.update(zip(keys.tolist(), features, strict=True))
        except (OSError, SafetensorError):
            return  # they only save time

    def save(self, folder: Path) -> None:
        keys, features = torch.tensor([*self._known]), torch.stack([*self._known.values()])
        write_tensors(folder / EMBEDDINGS, {"keys": keys, "features": features}, self._metadata())

    def at_hand(self, images: Images) -> Images:
        return {n: o for n, o in images.items() if self._known and self._key(o) in self._known}

    def embed(self, images: Images, *, deadline: float = float("inf")) -> Embedded:
        """The readable images in order: all that are at hand, and others until the `deadline`."""
        keys = {name: self._key(origin) for name, origin in images.items()}
        new = {name: images[name] for name, key in keys.items() if key not in self._known}
        some_known = len(new) < len(images)
        if new:
            embedded = embed_images(
                self.bundle,
                new,
                self.hardware,
                self.skipped,
                deadline=deadline,
                may_be_empty=some_known,
            )
            self._known.update(
                zip(map(keys.__getitem__, embedded.names), embedded.features, strict=True)
            )
        names = [name for name, key in keys.items() if key in self._known]
        return Embedded(names, torch.stack([self._known[keys[name]] for name in names]))

    def _key(self, origin: Origin) -> int:
        if origin not in self._keys:
            digest = hashlib.sha256(os.fsencode(stamp(origin))).digest()
            self._keys[origin] = int.from_bytes(digest[:8], signed=True)
        return self._keys[origin]

    def _metadata(self) -> dict[str, str]:
        preprocessing = self.bundle.preprocessing.model_dump_json()
        return {"format_version": str(FORMAT_VERSION), "preprocessing": preprocessing}
