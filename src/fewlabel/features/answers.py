"""A classifier's answers for a collection, with only a few images' features in memory at a time."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from fewlabel.data.images.decode import none_readable
from fewlabel.data.images.origins import Images, Window
from fewlabel.features import database
from fewlabel.features.extract import Features, extract
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle
from fewlabel.models.classifier import Classifier
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say

_WORTH_STORING = 100  # images; hashing the model's weights takes as long as reading a few


@dataclass(frozen=True)
class Answered:
    names: list[str]
    probabilities: Tensor  # [N, classes]
    anomaly_scores: Tensor  # [N]

    @property
    def unfamiliar(self) -> Tensor:
        return self.anomaly_scores > 0


def from_features(classifier: Classifier, embedded: Features) -> Answered:
    features = embedded.features
    return Answered(
        embedded.names, classifier.probabilities(features), classifier.anomaly_scores(features)
    )


def answer_images(
    store: FeatureStore, bundle: Bundle, classifier: Classifier, images: Images
) -> Answered:
    """For the readable images, in order.

    The answers are stored as they come, so a second command goes on where a kill left the first.
    """
    is_long = len(images) >= _WORTH_STORING
    stored = {name: each for name, each in images.items() if is_long or isinstance(each, Window)}
    image_keys = on_first(database.image_keys)(stored)
    key = _key(store, bundle, classifier) if image_keys else ""
    rows = _load(key, image_keys)
    if rows:
        say(f"The answers for {len(rows):,} of the {len(images):,} images are in the cache.")
    waiting = {name: origin for name, origin in images.items() if name not in rows}
    for chunk in extract(bundle, waiting, store.hardware, store.skipped):
        found = from_features(classifier, Features(list(chunk), torch.stack([*chunk.values()])))
        table = torch.column_stack([found.probabilities, found.anomaly_scores]).float()
        rows.update(zip(chunk, table.tolist(), strict=True))
        new = zip(chunk, table, strict=True)
        on_first(database.save)(key, {image_keys[n]: row for n, row in new if n in image_keys})
    if not (names := [name for name in images if name in rows]):
        raise none_readable(images, store.skipped)
    table = torch.tensor([rows[name] for name in names])
    return Answered(names, table[:, :-1], table[:, -1])


def _key(store: FeatureStore, bundle: Bundle, classifier: Classifier) -> str:
    digest = hashlib.sha256(f"scores {store.key(bundle)}".encode())
    for tensor in classifier.tensors().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


@on_first
def _load(key: str, image_keys: dict[str, bytes]) -> dict[str, list[float]]:
    """Each stored row has the probabilities, and then the anomaly score."""
    return {name: row.tolist() for name, row in database.load(key, image_keys).items()}
