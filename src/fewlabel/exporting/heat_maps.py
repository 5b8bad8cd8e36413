"""A picture for each image, which shows where the model found its answer."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fewlabel.data.images.decode import decode_within
from fewlabel.data.images.origins import Collection, Images
from fewlabel.data.images.preview import Viewer
from fewlabel.errors import InputError
from fewlabel.exporting.sorting import file_names
from fewlabel.features.extract import encoder_inputs
from fewlabel.features.heat import evidence_map, lit
from fewlabel.models.bundle import Bundle
from fewlabel.results import Predictions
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


@on_first
def with_heat_maps(
    folder: Path, bundle: Bundle, hardware: Hardware, images: Images, predictions: Predictions
) -> Predictions:
    """Write the pictures, and add the peak of each."""
    classifier, encoder = bundle.classifier, bundle.encoder.to(hardware.device).eval()
    assert classifier
    labels = dict(zip(predictions.paths, predictions.labels, strict=True))
    files, peaks = _files(predictions.paths), dict[str, tuple[int, int]]()
    with track("Heat maps") as update:
        for names, batch in encoder_inputs(bundle, {n: images[n] for n in labels}, hardware, {}):
            for name, inputs in zip(names, batch, strict=True):
                answer = next(iter(classifier.syntax.classes_in(labels[name])), None)
                if (heat := evidence_map(encoder, classifier, inputs, answer)) is None:
                    raise InputError(
                        "--heatmaps cannot look inside this model's encoder. Leave it out."
                    )
                whole = decode_within(images[name], side=_LONGEST_EDGE, bands=bundle.bands)
                picture = Viewer(bundle.bands).of_pixels(whole.pixels)
                spread = _spread_over(picture, heat, bundle.preprocessing.crop)
                peaks[name] = _peak(spread, whole.shape)
                with atomic(folder / files[name]) as partial:
                    lit(picture, spread.clamp(0, 1)).save(partial, "PNG", compress_level=1)
            update(len(peaks), len(labels))
    x, y = zip(*(peaks[name] for name in predictions.paths), strict=True)
    return replace(predictions, x=[*x], y=[*y])


def _spread_over(picture: Image.Image, heat: Tensor, crop: float | None) -> Tensor:
    """The heat [H, W] of each pixel. It is nil outside a model's central square."""
    width, height = picture.size
    seen = (max(1, round(crop * min(picture.size))),) * 2 if crop else (height, width)
    top, left = (height - seen[0]) // 2, (width - seen[1]) // 2
    smooth = F.interpolate(heat[None, None], seen, mode="bicubic")[0, 0]
    return F.pad(smooth, (left, width - seen[1] - left, top, height - seen[0] - top))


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
