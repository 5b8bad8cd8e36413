"""A picture for each image, which shows where the model found its answer."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fewlabel.data.images.decode import decode_within, none_readable
from fewlabel.data.images.origins import Collection, Images, Origin
from fewlabel.data.images.preview import Viewer
from fewlabel.errors import InputError
from fewlabel.exporting.sorting import file_names
from fewlabel.features.answers import Answered, from_features
from fewlabel.features.extract import Features, encoder_inputs
from fewlabel.features.heat import lit, spread_over, with_evidence
from fewlabel.models.bundle import Bundle
from fewlabel.models.classifier import Classifier
from fewlabel.runtime.files import atomic, require_apart, require_writable
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import track

_LONGEST_EDGE = 1024  # px


@on_first
def require_drawable(folder: Path, source: Collection, bundle: Bundle, *, overwrite: bool) -> None:
    if bundle.encoder.takes_embeddings:
        raise InputError("--heatmaps needs images, and this model takes embeddings. Leave it out.")
    if isinstance(source, Path):
        require_apart(folder, source, option="--heatmaps")
    require_writable(folder / "any.png", option="--heatmaps")
    if not overwrite and any(folder.rglob("*.png")):
        raise InputError(f"{folder} already has pictures. Add --overwrite, or choose another.")


@dataclass(frozen=True)
class Drawn:
    answered: Answered
    x: list[int]  # of each map's peak
    y: list[int]
    skipped: dict[str, str]


@on_first
def answer_with_heat_maps(
    folder: Path, bundle: Bundle, classifier: Classifier, hardware: Hardware, images: Images
) -> Drawn:
    """Write a picture for each readable image, from the same pass that gives its answer."""
    encoder, files = bundle.encoder.to(hardware.device).eval(), _files([*images])
    hardware = replace(hardware, float16=False)  # which could overflow
    parts, peaks, skipped = [], list[tuple[int, int]](), dict[str, str]()
    with track("Heat maps") as update:
        for names, batch in encoder_inputs(bundle, images, hardware, skipped):
            with hardware.autocast():
                features, maps = with_evidence(encoder, classifier, batch)
            parts.append(from_features(classifier, Features(names, features)))
            for name, heat in zip(names, maps, strict=True):
                peaks.append(_draw(folder / files[name], images[name], heat, bundle))
            update(len(peaks), len(images))
    if not parts:
        raise none_readable(images, skipped)
    answered = Answered(
        [name for part in parts for name in part.names],
        torch.cat([part.probabilities for part in parts]),
        torch.cat([part.anomaly_scores for part in parts]),
    )
    return Drawn(answered, [x for x, _ in peaks], [y for _, y in peaks], skipped)


def _draw(file: Path, origin: Origin, heat: Tensor | None, bundle: Bundle) -> tuple[int, int]:
    """Returns the peak. The picture is finer than the model's input, so it is decoded for this."""
    if heat is None:
        raise InputError("--heatmaps cannot look inside this model's encoder. Leave it out.")
    whole = decode_within(origin, side=_LONGEST_EDGE, bands=bundle.bands)
    picture = Viewer(bundle.bands).of_pixels(whole.pixels)
    spread = spread_over(picture, heat, bundle.preprocessing.crop)
    with atomic(file) as partial:
        lit(picture, spread.clamp(0, 1)).save(partial, "PNG", compress_level=1)
    return _peak(spread, whole.shape)


def _peak(heat: Tensor, shape: tuple[int, int]) -> tuple[int, int]:
    """Its x and y in an image of this height and width."""
    place = np.unravel_index(int(heat.argmax()), heat.shape)
    y, x = (np.add(place, 0.5) * shape / heat.shape).astype(int).tolist()
    return x, y


def _files(names: list[str]) -> dict[str, Path]:
    """Each image's name with .png after it, as a path that stays inside the folder."""
    parts = {name: [part for part in name.split("/") if part] for name in names}
    within: dict[tuple[str, ...], dict[str, None]] = {}
    for own in parts.values():
        for depth, part in enumerate(own):
            within.setdefault((*own[:depth],), {})[part] = None
    safe = {parent: file_names(children) for parent, children in within.items()}
    paths = {
        name: "/".join(safe[(*own[:depth],)][part] for depth, part in enumerate(own))
        for name, own in parts.items()
    }
    return {name: Path(f"{path}.png") for name, path in paths.items()}
