"""The unlabelled images that the model is least sure of."""

from collections.abc import Container
from dataclasses import dataclass, replace

from fewlabel.reporting.gallery import Gallery
from fewlabel.reporting.pictures import Picture
from fewlabel.reporting.wording import percent

_SHOWN = 12


@dataclass(frozen=True)
class LeastCertain:
    pictures: list[Picture]
    among: int


def least_certain(gallery: Gallery, labelled: Container[str]) -> LeastCertain | None:
    if not (predictions := gallery.predictions):
        return None
    rows = [row for row, name in enumerate(predictions.paths) if name not in labelled]
    rows.sort(key=predictions.confidences.__getitem__)
    row_of = {predictions.paths[row]: row for row in rows[:_SHOWN]}
    pictures = []
    for name, picture in gallery.pictures(row_of).items():
        row = row_of[name]
        strange = ", unfamiliar" if predictions.unfamiliar[row] else ""
        detail = percent(predictions.confidences[row]) + strange
        pictures.append(replace(picture, label=predictions.labels[row], detail=detail))
    return LeastCertain(pictures, len(rows)) if pictures else None
