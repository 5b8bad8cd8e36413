"""A map to look at: the scene, and beside it the classes laid over it, with a legend."""

import warnings
from pathlib import Path

import numpy as np

from fewlabel.data.images.decode import decoded_or_reason
from fewlabel.data.images.preview import Viewer
from fewlabel.data.scenes.areas import areas
from fewlabel.exporting.maps.answers import NO_ANSWER, SceneAnswers
from fewlabel.runtime.files import atomic

_SIDE, _DPI = 1000, 100  # of each panel's longer edge, in pixels
_OPACITY = 0.7
_STRIPE_SPACING = 8  # in pixels, of the lines across unfamiliar windows
_LEGEND_ROWS, _LONGEST_NAME = 30, 40


def write_picture(file: Path, answers: SceneAnswers, viewer: Viewer) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    scene = answers.grid.scene
    width, height = (
        max(1, round(_SIDE * e / max(scene.width, scene.height)))
        for e in (scene.width, scene.height)
    )
    xs = (2 * np.arange(width) + 1) * scene.width // (2 * width)
    ys = (2 * np.arange(height) + 1) * scene.height // (2 * height)
    values, unfamiliar = answers.values_at(xs, ys)
    shown = decoded_or_reason(lambda whole: viewer.whole(whole, _SIDE), scene.whole(2 * _SIDE))
    if isinstance(shown, str):  # a damaged part must not cost the map of the rest
        picture = np.full((height, width, 3), 255)
    else:
        picture = np.asarray(shown.resize((width, height)))
    colours, grey = np.array([(0, 0, 0), *answers.legend.values()]), picture.mean(2, keepdims=True)
    mixed = _OPACITY * colours[values] + (1 - _OPACITY) * grey
    overlay = np.where(values[..., None] > 0, mixed, picture).astype(np.uint8)
    stripes = np.add.outer(np.arange(height), np.arange(width)) % _STRIPE_SPACING < 2
    overlay[stripes & (unfamiliar > 0)] = 0

    rows, columns = (2, 1) if width > 1.5 * height else (1, 2)
    figure = Figure(figsize=(columns * width / _DPI + 1, rows * height / _DPI + 1), dpi=_DPI)
    panels = figure.subplots(rows, columns, gridspec_kw={"wspace": 0.02, "hspace": 0.04})
    for panel, pixels in zip(panels, (picture, overlay), strict=True):
        panel.imshow(pixels)
        panel.set_axis_off()
    panels[0].set_title(_printable(answers.grid.name), loc="left", fontsize=14, parse_math=False)
    shares, strange = _shares(answers)
    keys = [
        (Patch(color=f"#{bytes(answers.legend[label]).hex()}"), label or NO_ANSWER, share)
        for label, share in shares.items()
    ]
    if strange:
        keys.append((Patch(facecolor="white", hatch="///"), "(unfamiliar)", strange))
    legend = panels[1].legend(
        [patch for patch, _, _ in keys],
        [""] * len(keys),
        title="Share of the mapped area",
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        ncols=1 + (len(keys) - 1) // _LEGEND_ROWS,
        frameon=False,
        fontsize=14,
        title_fontsize=14,
        alignment="left",
    )
    for text, (_, label, share) in zip(legend.get_texts(), keys, strict=True):
        name = _printable(label)[:_LONGEST_NAME]
        text.set(text=f"{name}  {share:.1%}", parse_math=False)
    with atomic(file) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(scratch, bbox_inches="tight")


def _shares(answers: SceneAnswers) -> tuple[dict[str, float], float]:
    """Of the labels that are on the map, and of the unfamiliar windows."""
    sizes = np.array(areas({cell.name: cell.window for cell in answers.cells}))
    shares, strange = dict.fromkeys(answers.legend, 0.0), 0.0
    for cell, share in zip(answers.cells, sizes / sizes.sum(), strict=True):
        shares[cell.label] += share
        strange += share * cell.unfamiliar
    return {label: share for label, share in shares.items() if share}, strange


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()  # a file's name may not be Unicode
