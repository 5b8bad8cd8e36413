"""Copies and near copies among labelled images, which would flatter any split that parts them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fewlabel.classify.audit import THUMBNAIL, detail
from fewlabel.classify.retrieval import numbered
from fewlabel.data.images.bands import Bands
from fewlabel.data.images.copies import exact_copies
from fewlabel.data.images.decode import decode_each, decode_whole
from fewlabel.data.images.origins import Embedding, Images
from fewlabel.data.labels.labelled import Labelled
from fewlabel.models.preprocessing import to_unit_range
from fewlabel.runtime.process_group import on_first

_MOST_DECODED = 1000  # among further labelled images, only exact copies are found
_NEAR = 0.25  # of the usual distance between two images of a class
_ROUNDING = 1e-3  # of the vectors' spread
_MOST_COMPARED, _BLOCK = 500, 1000  # rows


def with_copies_related(
    labelled: Labelled, bands: Bands, seen: dict[str, Tensor] | None = None
) -> Labelled:
    """The same labels, where each image is related to its exact, resized or recompressed copies.

    `seen` keeps what was decoded of each image, for a caller that asks again and again.
    """
    return replace(labelled, copies=_copies(labelled, bands, {} if seen is None else seen))


def conflicting_copies(labelled: Labelled) -> list[list[str]]:
    """Groups of names that show one picture, and do not all have one label."""
    groups = defaultdict(list)
    for name in labelled.images:
        groups[labelled.copies.get(name, name)].append(name)
    return [group for group in groups.values() if len({*labelled.of(group)}) > 1]


@on_first
def _copies(labelled: Labelled, bands: Bands, seen: dict[str, Tensor]) -> dict[str, str]:
    """Each copy's original, by name."""
    embedded = {n: row.image() for n, row in labelled.images.items() if isinstance(row, Embedding)}
    vectors = {name: torch.tensor(row).flatten() for name, row in embedded.items()}
    vectors = vectors or _details(labelled.first(_MOST_DECODED).images, bands, seen)
    names, originals = list(vectors), dict[str, str]()
    if names:
        found = near_copies(torch.stack([*vectors.values()]), labelled.of(names))
        originals = {names[row]: names[original] for row, original in found.items()}
    for group in exact_copies(labelled.images):
        first = next((originals[name] for name in group if name in originals), group[0])
        originals |= {name: first for name in group if name != first}
    return originals


def _details(images: Images, bands: Bands, seen: dict[str, Tensor]) -> dict[str, Tensor]:
    """A vector from the pixels of each image that is not flat.

    An encoder's features would not do: a weak one gives distinct images nearly the same.
    """
    decode = partial(decode_whole, side=THUMBNAIL, bands=bands)
    new = {name: origin for name, origin in images.items() if name not in seen}
    if decoded := dict(decode_each(new, decode, {})):
        pixels = torch.from_numpy(np.stack([each.pixels for each in decoded.values()]))
        details = detail(to_unit_range(pixels, pixels.device).nan_to_num())
        seen.update(zip(decoded, details, strict=True))
    return {name: seen[name] for name in images if name in seen and seen[name].any()}


def near_copies(vectors: Tensor, labels: Sequence[str]) -> dict[int, int]:
    """For each row of `vectors` [L, D] that is a near copy, the row of its original.

    Nearness is relative to the classes' own spread, since all parts under one camera look alike.
    A copy joins the first original that it is near, so a run of similar images is not one chain.
    """
    vectors = vectors.double() - vectors.double().mean(dim=0)
    spread = float(vectors.norm(dim=1).mean())
    radius = max(_NEAR * _usual_distance(vectors, labels), _ROUNDING * spread)
    found, is_original = {}, torch.ones(len(labels), dtype=torch.bool)
    for rows in torch.arange(len(labels)).split(_BLOCK):
        near = (torch.cdist(vectors[rows], vectors) < radius).tril(int(rows[0]) - 1)
        for at in near.any(dim=1).nonzero()[:, 0].tolist():
            if originals := (near[at] & is_original).nonzero()[:, 0].tolist():
                found[int(rows[at])], is_original[rows[at]] = originals[0], False
    return found


def _usual_distance(vectors: Tensor, labels: Sequence[str]) -> float:
    """The upper quartile of the distances within a class, as many pairs may be copies."""
    classes, distances = numbered(labels), []
    for block in classes.argsort(stable=True).split(_MOST_COMPARED):
        pairs = (classes[block, None] == classes[block]).triu(1)
        distances.append(torch.cdist(vectors[block], vectors[block])[pairs])
    every = torch.cat(distances)
    return float(every.kthvalue(1 + 3 * len(every) // 4).values) if len(every) else 0.0
