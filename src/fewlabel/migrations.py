"""Bringing what earlier releases stored up to today's formats. No other module knows them.

Each function takes a file's contents in any version, and gives them in the newest.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fewlabel.data.images.origins import Images, content, size_of
from fewlabel.data.labels.labelled import Labelled

Json = dict[str, Any]

_NEVER = 1e9  # a usual value so high that its signal never counts


def model_description(stored: Json) -> Json:
    """model.json. Format 4 listed a joined model's members itself, and had a second classifier."""
    encoder = dict(stored.get("encoder") or {})
    if "members" in encoder:
        encoder["ensemble"] = {"members": encoder.pop("members")}
    # Format 1 lists no bands. An empty entry stands for the way that it read images.
    preprocessing = {"bands": {}, **(stored.get("preprocessing") or {})}
    changed = {"encoder": encoder, "preprocessing": preprocessing}
    return _without(stored, "imitation_agreement") | changed


def model_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """model.safetensors, without format 4's second classifier.

    Before format 4, an image was unfamiliar if its whitened length was over one. That is today's
    novelty detector with its other signal switched off.
    """
    kept = {
        name.replace("encoder.encoders.", "encoder.ensemble.encoders.", 1): each
        for name, each in tensors.items()
        if not name.startswith("imitation.")
    }
    if "classifier.whitening" not in kept or "classifier.edge" in kept:
        return kept
    directions = kept["classifier.whitening"].shape[1]
    return kept | {
        "classifier.classes": torch.zeros(1, directions),
        "classifier.usual": torch.tensor([1.0, _NEVER]),
        "classifier.spread": torch.ones(2),
        "classifier.edge": torch.tensor(0.0),
    }


def run_record(stored: Json) -> Json:
    """run.json. Format 1 could also train heads or a last block, on features of frozen encoders.

    A finished run of that kind keeps its result. An unfinished one begins again, as an index.
    """
    record = _without(stored, "joining", "tap", "whole", "model_format")
    if recipe := stored.get("recipe"):
        record["recipe"] = _without(recipe, "learns")
    if "plans_index" not in stored:
        record["plans_index"] = False
        if (evidence := stored.get("evidence")) and (result := stored.get("result")):
            record["evidence"] = _each_label_once(evidence, result)
    if not (frozen := stored.get("joining") or stored.get("tap")):
        return record
    if not stored.get("result"):
        return _without(record, "recipe", "training", "plans_index")
    counts = {"image_count": frozen["image_count"], "view_count": frozen["views"]}
    return record | {"reading": {"image_size": frozen["image_size"], **counts}}


def _each_label_once(evidence: Json, result: Json) -> Json:
    """Format 1 counted a labelled image each of the up to five times that it was held out."""
    if result.get("multi_label") or not (tally := evidence.get("held_out")):
        return evidence
    repeats = max(1, round(sum(count for *_, count in tally) / result["labelled"]))
    once = [[*pair, round(count / repeats)] for *pair, count in tally]
    return evidence | {"held_out": [row for row in once if row[-1]]}


def run_fingerprints(
    stored: Mapping[str, str | None],
    today: Mapping[str, str | None],
    inputs: Mapping[str, Images | Labelled | None],
) -> dict[str, str | None]:
    """A run's fingerprints, with `today`'s for each of format 1 that matches these `inputs`."""
    return {
        name: today[name]
        if (found := inputs.get(name)) and saved != today[name] and saved == _fingerprint(found)
        else saved
        for name, saved in stored.items()
    }


def _fingerprint(found: Images | Labelled) -> str:
    """Format 1's, which covered the names, the sizes, and the contents of about 32 images."""
    if isinstance(found, Labelled):
        parts = [_fingerprint(found.images), found.labels, *filter(None, [found.groups])]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
    digest, stride = hashlib.sha256(), max(1, len(found) // 32)
    for index, (name, origin) in enumerate(found.items()):
        digest.update(os.fsencode(name))
        if (size := size_of(origin)) is not None:
            digest.update(b"%d" % size)
            if index % stride == 0:
                digest.update(content(origin, 1 << 20))
    return digest.hexdigest()[:16]


def _without(stored: Json, *keys: str) -> Json:
    return {key: value for key, value in stored.items() if key not in keys}
