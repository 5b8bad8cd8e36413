"""The features that a run computed, kept so that more labels need no more embedding."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fewlabel.data.cache.folder import cache_folder, filling, make_room
from fewlabel.data.images.origins import Collection, Images, Origin, stamp
from fewlabel.features.extract import Features, embed_images
from fewlabel.models.bundle import Bundle, identify
from fewlabel.runtime.files import write_tensors
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.run_files import EMBEDDINGS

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
        self.read(folder / EMBEDDINGS)

    def save(self, folder: Path) -> None:
        self.write(folder / EMBEDDINGS)

    def read(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                if file.metadata() == self._metadata():
                    keys, features = file.get_tensor("keys"), file.get_tensor("features")
                    self._known.update(zip(keys.tolist(), features, strict=True))
        except (OSError, SafetensorError):
            return  # they only save time

    def write(self, path: Path) -> None:
        keys, features = torch.tensor([*self._known]), torch.stack([*self._known.values()])
        write_tensors(path, {"keys": keys, "features": features}, self._metadata())

    @property
    def count(self) -> int:
        return len(self._known)

    def at_hand(self, images: Images) -> Images:
        return {n: o for n, o in images.items() if self._known and self._key(o) in self._known}

    def embed(self, images: Images, *, deadline: float = float("inf")) -> Features:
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
        return Features(names, torch.stack([self._known[keys[name]] for name in names]))

    def _key(self, origin: Origin) -> int:
        if origin not in self._keys:
            digest = hashlib.sha256(os.fsencode(stamp(origin))).digest()
            self._keys[origin] = int.from_bytes(digest[:8], signed=True)
        return self._keys[origin]

    def _metadata(self) -> dict[str, str]:
        preprocessing = self.bundle.preprocessing.model_dump_json()
        return {"format_version": str(FORMAT_VERSION), "preprocessing": preprocessing}


@contextmanager
def remembering(embedder: Embedder, model: str, source: Collection) -> Iterator[None]:
    """Recall what the run and the cache have of `source`, and leave what is new in the cache."""
    embedder.recall(Path(model).expanduser())
    if not isinstance(source, Path):  # no later command could recognise them
        yield
        return
    hardware, preprocessing = embedder.hardware, embedder.bundle.preprocessing
    key = repr((identify(model), source.resolve(), preprocessing, hardware.bfloat16, hardware.int8))
    file = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.features"
    embedder.read(file)
    before = embedder.count
    yield
    if embedder.count > before and make_room(4 * embedder.count * embedder.bundle.encoder.width):
        with filling(file):
            embedder.write(file)
