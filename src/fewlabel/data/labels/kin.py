"""Images that show by themselves that they are related, with no column `group`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

from fewlabel.data.images.dicom import patient_of
from fewlabel.data.images.kinds import may_be_dicom
from fewlabel.data.images.origins import Images, Member, Origin, Window
from fewlabel.data.labels.columns import CONFIRMED_TOGETHER


def related_pairs(images: Images, groups: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each image with earlier ones: its patient's first, and the windows that it touches.

    A group that the user gave takes the place of the patient.
    """
    return [*_of_one_patient(images, groups), *_touching(images)]


def _of_one_patient(images: Images, groups: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    firsts: dict[bytes, str] = {}
    for name, origin in images.items():
        if not (file := dicom_file(name, origin)):
            continue
        if name in groups and _is_the_users(groups[name], origin):
            continue
        if (patient := patient_of(file)) and firsts.setdefault(patient, name) != name:
            yield name, firsts[patient]


def dicom_file(name: str, origin: Origin) -> Path | Member | None:
    """The file that this image is, or is a window of, if that may be DICOM."""
    if isinstance(origin, Window) and origin.grid:
        name, origin = origin.grid.name, origin.scene.source
    return origin if isinstance(origin, Path | Member) and may_be_dicom(name) else None


def _is_the_users(group: str, origin: Origin) -> bool:
    """The page makes groups too, and so does a label for a whole scene."""
    is_of_scene = isinstance(origin, Window) and group == origin.scene.digest.hex()
    return not (is_of_scene or group.startswith(CONFIRMED_TOGETHER))


def _touching(images: Images) -> Iterator[tuple[str, str]]:
    """Windows that overlap, or share an edge or a corner. Those of one scene have one size."""
    near = defaultdict[object, list[tuple[str, Window]]](list)
    for name, window in images.items():
        if not (isinstance(window, Window) and window.grid):
            continue
        size, scene = window.width, window.scene
        column, row = window.x // size, window.y // size
        for square in product((scene,), range(column - 1, column + 2), range(row - 1, row + 2)):
            for other_name, other in near.get(square, ()):
                if max(abs(window.x - other.x), abs(window.y - other.y)) <= size:
                    yield name, other_name
        near[scene, column, row].append((name, window))
