"""The report's curves, and the pictures that show specialists how the encoder was trained."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from fewlabel.augment.masks import kept_count, random_keep
from fewlabel.augment.views import ViewSpec, draw_views
from fewlabel.classify.neighbours import nearest
from fewlabel.data.images.decode import decode_whole
from fewlabel.losses.numerics import unit
from fewlabel.models.preprocessing import to_unit_range
from fewlabel.recipes.recipe import recipe_from
from fewlabel.reporting.gallery import SIDE, Gallery, Picture, address
from fewlabel.results import CurvePoint
from fewlabel.storage.record import RunRecord

_FEWEST_POINTS, _MOST_POINTS = 3, 200
_LEAST_SPAN = 0.2  # of the learning curve's axis, so that noise does not look like a trend
_METRICS = {
    "loss": ("Loss", "It should fall, then level off."),
    "knn_accuracy": ("k-NN accuracy", "Of the labelled images, as training went."),
    "feature_spread": ("Feature spread", "Near 0, all images look alike to the model."),
    "feature_rank": ("Feature rank", "The directions that features vary in. Near 1 is a collapse."),
    "prototypes_used": ("Prototypes in use", "A fall to only a few is a collapse."),
    "neighbour_similarity": ("Neighbour similarity", "Of a view and its nearest earlier one."),
    "gradient_norm": ("Gradient norm", "Spikes suggest too high a learning rate."),
    "learning_rate": ("Learning rate", "The schedule that the run followed."),
}
_ROWS, _ROW_LENGTH = 2, 6  # of pictures, after the one that leads a row
_MASK_RATIOS = (0.0, 0.5, 0.7, 0.9)


@dataclass(frozen=True)
class Curve:
    title: str
    meaning: str
    points: list[tuple[float, float]]  # each in 0..1
    x_ends: tuple[str, str]
    y_ends: tuple[str, str]


def training_curves(metrics: Sequence[Mapping[str, float]]) -> Iterator[Curve]:
    for name, (title, meaning) in _METRICS.items():
        rows = np.array([(row["step"], row[name]) for row in metrics if name in row])
        if len(rows) >= _FEWEST_POINTS:
            parts = np.array_split(rows, min(len(rows), _MOST_POINTS))
            means = np.stack([part.mean(axis=0) for part in parts])
            yield _curve(title, meaning, means, "step {:,.0f}".format, "{:.3g}".format)


def learning_curve(points: Sequence[CurvePoint], score: str) -> Curve | None:
    if len(points) < _FEWEST_POINTS:
        return None
    rows = np.array([(point.labels, point.accuracy) for point in points])
    meaning = f"The {score} when the model learns from only some of your labels."
    written = "{:,.0f} labels".format, "{:.0%}".format
    return _curve("Do more labels help?", meaning, rows, *written, least_span=_LEAST_SPAN)


def _curve(
    title: str,
    meaning: str,
    rows: np.ndarray,
    write_x: Callable[[float], str],
    write_y: Callable[[float], str],
    least_span: float = 0,
) -> Curve:
    low, high = rows.min(axis=0), rows.max(axis=0)
    if high[1] - low[1] < least_span:
        low[1] = max(0, high[1] - least_span)
        high[1] = low[1] + least_span
    points = np.divide(rows - low, high - low, out=np.full(rows.shape, 0.5), where=high > low)
    x_ends, y_ends = (write_x(low[0]), write_x(high[0])), (write_y(low[1]), write_y(high[1]))
    return Curve(title, meaning, [(x, y) for x, y in points.tolist()], x_ends, y_ends)


def training_views(record: RunRecord, gallery: Gallery) -> Iterator[list[Picture]]:
    """Rows of an image, and then views of it that the run's recipe gives."""
    if not record.recipe:
        return
    bands, generator = gallery.bundle.bands, torch.Generator().manual_seed(0)
    size = min(SIDE, gallery.bundle.image_size)
    spec = ViewSpec(size, recipe_from(record.recipe).augment, _ROW_LENGTH)
    for name, original in gallery.pictures(gallery.pool.names[:_ROWS]).items():
        decoded = decode_whole(gallery.images[name], side=2 * size, bands=bands)
        pixels = to_unit_range(torch.tensor(decoded.pixels[None]), torch.device("cpu"))
        shapes = torch.from_numpy(gallery.bundle.preprocessing.as_seen(np.array([decoded.shape])))
        (draw,) = draw_views([spec], 1, generator)
        views = draw.render(pixels, shapes, torch.tensor([0]), are_colours=bands.are_colours)
        pictures = (gallery.viewer.picture(view.permute(1, 2, 0).numpy()) for view in views)
        yield [original, *(Picture(address(each.resize((SIDE, SIDE))), name) for each in pictures)]


@torch.no_grad()
def masked_neighbours(gallery: Gallery) -> Iterator[list[Picture]]:
    """Rows of an image of which more and more is hidden, and then its nearest whole ones."""
    names, known = gallery.pool.names, unit(gallery.pool.features)
    grid = gallery.encoder.mask_grid(gallery.bundle.image_size)
    for seed, (name, inputs, plain) in enumerate(gallery.inputs(names[:-1][:_ROWS])):
        order = random_keep(1, grid**2, 0, torch.Generator().manual_seed(seed))
        for ratio in _MASK_RATIOS:
            keep = order[:, : max(1, kept_count(grid**2, ratio))]
            features = gallery.encoder(inputs[None], keep.to(inputs.device)).cpu()
            found = nearest(known, unit(features), k=_ROW_LENGTH + 1)[1][0].tolist()
            others = [names[row] for row in found if names[row] != name][:_ROW_LENGTH]
            visible = Image.fromarray(
                torch.isin(torch.arange(grid**2), keep).view(grid, -1).numpy()
            )
            grey = Image.new("RGB", plain.size, "grey")
            masked = Image.composite(plain, grey, visible.resize(plain.size))
            query = Picture(address(masked), name, f"{ratio:.0%} hidden")
            yield [query, *gallery.pictures(others).values()]
