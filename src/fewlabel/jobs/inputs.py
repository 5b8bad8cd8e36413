"""The images, labels and test set of a run, checked before any work starts."""

from dataclasses import dataclass, field
from pathlib import Path

from fewlabel.data.labels import (
    Labelled,
    read_class_folders,
    read_labels,
    require_two_classes,
    unknown_class_notes,
)
from fewlabel.data.scan import fingerprint, scan, spread
from fewlabel.data.survey import decode_sample
from fewlabel.errors import InputError


@dataclass
class Inputs:
    """Each set is in an order whose first part, of any length, is a fair sample."""

    images: dict[str, Path]
    labelled: Labelled | None
    test: Labelled | None
    test_prefix: str  # starts the test names, so that none is taken for a training image
    fingerprints: dict[str, str | None]
    notes: list[str]  # what the user should know about the result
    skipped: dict[str, str] = field(default_factory=dict)  # unreadable files, with the reason


def gather(folder: Path, labels: Path | None, test: Path | None, *, seed: int) -> Inputs:
    images = scan(folder)
    labelled = held_out = None
    notes: list[str] = []
    if labels:
        labelled = read_labels(labels, images, folder)
        require_two_classes(labelled, labels)
    if test:
        if not labelled:
            raise InputError("--test needs --labels, to fit the classifier that it measures.")
        found = read_class_folders(test)
        held_out = _scorable(found, test, labelled, notes)
        images = _without_test(images, found, notes)
    fingerprints = {
        "images": fingerprint(images),
        "labels": labelled.fingerprint() if labelled else None,
        "test images": held_out.fingerprint() if held_out else None,
    }
    prefix = f"{test.as_posix()}/" if test else ""
    return Inputs(
        spread(images, seed),
        labelled and labelled.by_turns(),
        held_out and held_out.only(spread(held_out.images, seed)).under(prefix),
        prefix,
        fingerprints,
        notes,
    )


def _scorable(found: Labelled, folder: Path, labelled: Labelled, notes: list[str]) -> Labelled:
    notes += unknown_class_notes(found, labelled, folder)
    decode_sample(found.images, side=8, count=1)  # refuse an unreadable set now, not at the end
    used = set(labelled.images.values())
    test = found.only(name for name, path in found.images.items() if path not in used)
    if not test:
        raise InputError(
            f"Every image in {folder} is also in --labels, so it cannot test the classifier. "
            "Give --test other images, or leave it out."
        )
    if shared := len(found) - len(test):
        notes.append(f"{shared:,} test images are also labelled for training, and are not scored.")
    return test


def _without_test(images: dict[str, Path], test: Labelled, notes: list[str]) -> dict[str, Path]:
    held_out = set(test.images.values())
    rest = {name: path for name, path in images.items() if path not in held_out}
    if len(rest) == len(images):
        return images
    if not rest:
        notes.append("The images to learn from are the test images; their labels are not used.")
        return images
    notes.append(f"{len(images) - len(rest):,} test images lie in IMAGES, and are not learnt from.")
    return rest
