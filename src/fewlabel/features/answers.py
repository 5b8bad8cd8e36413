"""A classifier's answers for a collection, with only a few images' features in memory at a time."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from fewlabel.data.images.decode import none_readable
from fewlabel.data.images.origins import Images, Window
from fewlabel.features import database
from fewlabel.features.extract import OUTPUT, Features, extract
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle
from fewlabel.models.classifier import Classifier
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say

_ANSWER = "answer"  # the kind of a stored row: the probabilities, and then whether it is unfamiliar


@dataclass(frozen=True)
class Answered:
    names: list[str]
    probabilities: Tensor  # [N, classes]
    unfamiliar: Tensor  # [N]


def from_features(classifier: Classifier, embedded: Features) -> Answered:
    features = embedded.features
    return Answered(
        embedded.names, classifier.probabilities(features), classifier.unfamiliar(features)
    )


def answer_images(
    store: FeatureStore, bundle: Bundle, classifier: Classifier, images: Images
) -> Answered:
    """For the readable images, in order.

    Windows' answers are stored as they come, so a scene is taken up where a kill left it.
    """
    windows = {name: origin for name, origin in images.items() if isinstance(origin, Window)}
    key = _key(store, bundle, classifier) if windows else ""
    rows = _load(key, windows) if windows else {}
    if rows:
        say(f"The answers for {len(rows):,} of the {len(windows):,} windows are in the cache.")
    waiting = {name: origin for name, origin in images.items() if name not in rows}
    stamps = _image_keys({name: origin for name, origin in windows.items() if name in waiting})
    for chunk in extract(bundle, waiting, store.hardware, store.skipped, with_layers=False):
        features = torch.stack([kinds[OUTPUT] for kinds in chunk.values()])
        found = from_features(classifier, Features(list(chunk), features))
        table = torch.column_stack([found.probabilities, found.unfamiliar]).float()
        rows.update(zip(chunk, table.tolist(), strict=True))
        new = zip(chunk, table, strict=True)
        if stamps:
            _save(key, {stamps[name]: {_ANSWER: row} for name, row in new if name in stamps})
    if not (names := [name for name in images if name in rows]):
        raise none_readable(images, store.skipped)
    table = torch.tensor([rows[name] for name in names])
    return Answered(names, table[:, :-1], table[:, -1] > 0)


def _key(store: FeatureStore, bundle: Bundle, classifier: Classifier) -> str:
    digest = hashlib.sha256(store.key(bundle).encode())
    for tensor in classifier.tensors().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


_image_keys, _save = on_first(database.image_keys), on_first(database.save)


@on_first
def _load(key: str, windows: Images) -> dict[str, list[float]]:
    return {name: row.tolist() for name, row in database.load(key, windows, _ANSWER).items()}
