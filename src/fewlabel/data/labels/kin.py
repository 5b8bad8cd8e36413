"""Which images are related: by a label file's columns, by their patient, or by touching."""

import hashlib
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from fewlabel.data.columns import CONFIRMED_TOGETHER, plain
from fewlabel.data.images.kinds import is_dicom_start, may_be_dicom
from fewlabel.data.images.origins import Images, Member, Origin, Window, open_file, stamp
from fewlabel.data.labels.values import composed, is_blank
from fewlabel.runtime.progress import say

# What is pictured several times. Those that may hold several of the others come first.
_SUBJECTS = (
    *("patient", "subject", "participant", "person", "donor", "animal", "individual", "case"),
    *("group", "specimen", "slide", "lesion", "exam", "series", "field", "plot", "plant", "tree"),
    *("observation", "video", "sequence", "seq", "event", "burst", "scene"),
)
# The columns that name one. Without the ending id, `plant` or `lesion` may as well be a class.
_SUBJECT_IN = dict.fromkeys(("patient", "patientno", "patientnumber"), "patient") | {
    f"{subject}id": subject for subject in _SUBJECTS
}
_FEWEST_SUBJECTS = 8  # in a column of another name; fewer values are likelier grades or kinds
_LEAST_AGREEMENT = 0.5  # of the labels that share a value, from chance (0) to always (1)
_STANDARD_ERRORS = 3  # by which that must exceed chance
_DICOM_FIELDS = ("PatientID", "PatientName", "PatientBirthDate", "StudyInstanceUID")
# What scanners and anonymisers write there for nobody, without its spaces and punctuation.
_NOBODY = re.compile(
    r"(?:anon(?:ym(?:e|ous|i[sz]ed)?)?|unknown|none|null|n[ao]|removed|redacted|deidentified"
    r"|default|dummy|test|patient|id|name|john|jane|doe|x|0)*|(?:0001|1900|1901|1970)0101"
)


class _Patient(NamedTuple):
    """Digests of `_DICOM_FIELDS`, so that no header's text is kept. Those of nobody are empty."""

    id: bytes
    name: bytes
    birth: bytes
    study: bytes


def group_columns(names: Collection[str]) -> list[str]:
    """Those of these plain names that are of a group's column, the most telling first."""
    return [name for name in ("group", *_SUBJECT_IN) if name in names]


def group_in(cells: Mapping[str, str]) -> str:
    """A row's group, from its cells in such columns: the user's, a subject, or else the page's."""
    known = {name: own for name, cell in cells.items() if (own := _identifier(cell))}
    given = known.pop("group", "")
    if not known or (given and not given.startswith(CONFIRMED_TOGETHER)):
        return given
    name, own = next(iter(known.items()))
    return f"{_SUBJECT_IN.get(plain(name), plain(name))}={own}"


def guess_group_column(table: Mapping[str, Sequence[str]], labels: Sequence[str]) -> str | None:
    """The column, of any name, whose identifiers repeat and nearly settle the label.

    Only then could a model pass for right by recognising the subject. A column of words, or of few
    values, may as well hold kinds within the classes, which must not be held out whole.
    """
    found = {}
    for name, cells in table.items():
        labels_of = defaultdict[str, list[str]](list)
        for cell, label in zip(cells, labels, strict=True):
            labels_of[_identifier(cell)].append(label)
        labels_of.pop("", None)
        if len(labels_of) < 2 * len(set(labels)) or not _settles_the_label([*labels_of.values()]):
            continue
        are_ids = plain(name).endswith("id") or all(re.search(r"\d", own) for own in labels_of)
        if are_ids and len(labels_of) >= _FEWEST_SUBJECTS:
            found[name] = len(labels_of)
        else:
            say(f"If the column {name!r} names what is pictured several times, rename it 'group'.")
    if not found:
        return None
    name = min(found, key=found.__getitem__)
    say(
        f"Images with the same {name!r} mostly share their label, so they are taken to be related "
        "and are held out together. If they are not, remove that column."
    )
    return name


def _identifier(cell: str) -> str:
    text = composed(cell).strip().casefold()
    text = text.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", text) else text  # as pandas has it
    return "" if is_blank(cell) or text in ("-1", "unknown") else text


def _settles_the_label(groups: list[list[str]]) -> bool:
    """Whether two labels of one group agree far more often than any two do."""

    def agreement(labels: list[str]) -> float:
        same = sum(count * (count - 1) for count in Counter(labels).values())
        return same / (len(labels) * (len(labels) - 1))

    if not (repeats := sum(len(own) - 1 for own in groups)):
        return False
    chance = agreement([label for own in groups for label in own])
    gain = sum((len(own) - 1) * agreement(own) for own in groups if own[1:]) / repeats - chance
    error = (chance * (1 - chance) / repeats) ** 0.5
    return bool(gain > max(_LEAST_AGREEMENT * (1 - chance), _STANDARD_ERRORS * error))


def related_pairs(images: Images, groups: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each image with earlier ones: its patient's first, and the windows that it touches.

    A group that the user gave takes the place of the patient.
    """
    return [*_of_one_patient(images, groups), *_touching(images)]


def _of_one_patient(images: Images, groups: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    sharing = defaultdict[bytes, dict[str, _Patient]](dict)
    for name, origin in images.items():
        file = dicom_file(name, origin)
        if not file or (name in groups and _is_the_users(groups[name], origin)):
            continue
        patient = _patient_in(file, stamp(file))
        if key := patient.id or patient.name or patient.study:
            sharing[key][name] = patient
    for patients in sharing.values():
        # An id that strangers share is a placeholder. Their births or names tell them apart.
        births, names = ([getattr(p, own) for p in patients.values()] for own in ("birth", "name"))
        people = births if all(births) else names if all(names) else [b""] * len(patients)
        firsts: dict[bytes, str] = {}
        for name, person in zip(patients, people, strict=True):
            if firsts.setdefault(person, name) != name:
                yield name, firsts[person]


@lru_cache(maxsize=1 << 17)
def _patient_in(origin: Path | Member, stamp: str) -> _Patient:
    def digest(field: str, value: object) -> bytes:
        text = str(value or "").strip(" ^").casefold()
        if _NOBODY.fullmatch(re.sub(r"[\W_]", "", text)):
            return b""
        return hashlib.sha256(f"{field} {text}".encode(errors="replace")).digest()

    # Decoding will say what is wrong with a file. pydicom's warnings quote the header.
    with suppress(Exception), open_file(origin) as file, warnings.catch_warnings(action="ignore"):
        if is_dicom_start(file.read(132)):
            from pydicom import dcmread

            file.seek(0)
            header = dcmread(file, force=True, stop_before_pixels=True)
            return _Patient(*(digest(field, header.get(field)) for field in _DICOM_FIELDS))
    return _Patient(b"", b"", b"", b"")


def dicom_file(name: str, origin: Origin) -> Path | Member | None:
    """The file that this image is, or is a window of, if that may be DICOM."""
    if isinstance(origin, Window) and origin.grid:
        name, origin = origin.grid.name, origin.scene.source
    return origin if isinstance(origin, Path | Member) and may_be_dicom(name) else None


def _is_the_users(group: str, origin: Origin) -> bool:
    """The page makes groups too, and so do a subject's column and a label for a whole scene."""
    is_of_scene = isinstance(origin, Window) and group == origin.scene.digest.hex()
    return not (is_of_scene or "=" in group or group.startswith(CONFIRMED_TOGETHER))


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
