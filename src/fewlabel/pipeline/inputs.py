"""The images, labels and test set of a run, checked before any work starts."""

from dataclasses import dataclass, replace
from pathlib import Path

from fewlabel.data.embeddings import require_labels_apart
from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.images.bands import PICTURES, Bands
from fewlabel.data.images.copies import exact_copies
from fewlabel.data.images.fingerprints import content_digest, fingerprint
from fewlabel.data.images.origins import Collection, Images, Origin, are_embeddings
from fewlabel.data.images.survey import decode_sample
from fewlabel.data.label_syntax import ANOMALOUS, NORMAL_OR_NOT
from fewlabel.data.labels.kin import related_pairs
from fewlabel.data.labels.labelled import (
    Labelled,
    read_labels,
    read_test,
    require_two_classes,
    unknown_class_notes,
)
from fewlabel.data.scan import in_sample_order, scan
from fewlabel.data.scenes.cutting import cutting_note
from fewlabel.data.scenes.grid import empty_windows
from fewlabel.errors import InputError, some_of
from fewlabel.models.bundle import saved_tiling
from fewlabel.options.learning import FitOptions, TrainingOptions
from fewlabel.pipeline.copies import with_copies_related
from fewlabel.runtime.process_group import on_first, require_alike
from fewlabel.runtime.progress import say
from fewlabel.storage.evidence import Sources, describe_sources
from fewlabel.storage.record import CONTENTS


@dataclass(frozen=True)
class Inputs:
    """Each set is in an order whose first part, of any length, is a fair sample."""

    source: Collection
    images: dict[str, Origin]
    labelled: Labelled | None
    test: Labelled | None
    test_prefix: str  # starts the test names, so that none is taken for a training image
    bands: Bands  # of the images to learn from
    fingerprints: dict[str, str | None]
    as_found: dict[str, Images | Labelled | None]  # what those were taken of, in its first order
    notes: tuple[str, ...]  # what the user should know about the result
    sources: Sources

    @property
    def every_image(self) -> Images:
        sets = (each.images for each in (self.labelled, self.test) if each)
        return {name: origin for each in (self.images, *sets) for name, origin in each.items()}

    @property
    def path(self) -> str | None:
        """Where the images are, if a later report can show them."""
        if not isinstance(self.source, Path) or are_embeddings(self.images):
            return None
        return str(self.source.resolve())


def read_inputs(options: TrainingOptions) -> Inputs:
    folder, labels, test, columns = options.images, options.labels, options.test, options.columns
    tiling = options.tiling(saved_tiling(options.init[0]) if options.init else None)
    images = scan(
        folder, path_column=columns.path, or_embeddings=options.has_embeddings, tiling=tiling
    )
    scanned, labelled, held_out = images, None, None
    notes = [cutting_note(images)] if empty_windows(images) else []
    if labels:
        require_labels_apart(images, labels, columns.label)
        labelled = read_labels(labels, images, folder, columns)
        is_of_one_class = labelled.syntax.is_exclusive and len(labelled.counts()) == 1
        if is_of_one_class and isinstance(options, FitOptions):
            labelled = replace(labelled, syntax=NORMAL_OR_NOT)
        else:
            require_two_classes(labelled, labels)
    if test:
        if not labelled:
            raise InputError("--test needs --labels, to fit the classifier that it measures.")
        found = read_test(test, images, folder, columns).named_as(labelled)
        if are_embeddings(images) != are_embeddings(found.images):
            raise InputError("With embeddings, give --test a label file for some of their rows.")
        held_out = _scorable(found, test, labelled, notes)
        images = _without_test(images, found, notes)
    has_pixels = not are_embeddings(images)
    measured = measure_bands(images, options.bands, stack=options.stack) if has_pixels else PICTURES
    if measured != PICTURES:
        say(f"Reading {measured}.")
    prefix = f"{test.as_posix()}/" if test else ""
    if labelled and held_out:
        if has_pixels:  # refuse an unreadable set now, not at the end
            decode_sample(held_out.images, measured, side=8, count=1)
        notes += _copy_notes(images | labelled.images, labelled, held_out.under(prefix).images)
    fingerprints = {
        "images": fingerprint(images),
        "labels": labelled.fingerprint() if labelled else None,
        "test images": held_out.fingerprint() if held_out else None,
    }
    require_alike(fingerprints, "the images or labels")
    as_found: dict[str, Images | Labelled | None] = {
        "images": images,
        "labels": labelled,
        "test images": held_out,
    }
    outside = labelled and {n: o for n, o in labelled.images.items() if n not in images}
    sets = {
        CONTENTS: images,
        "contents of the labelled images": outside,
        "contents of the test images": held_out and held_out.images,
    }
    fingerprints |= {key: on_first(content_digest)(each) for key, each in sets.items() if each}
    labelled = labelled and labelled.interleaved()
    if labelled:
        labelled = with_copies_related(labelled, measured)
    return Inputs(
        folder,
        in_sample_order(images, options.seed),
        labelled,
        held_out and held_out.only(in_sample_order(held_out.images, options.seed)).under(prefix),
        prefix,
        measured,
        fingerprints,
        as_found,
        tuple(notes),
        describe_sources(options, scanned, images, labelled, prefix),
    )


def _scorable(found: Labelled, folder: Path, labelled: Labelled, notes: list[str]) -> Labelled:
    if labelled.syntax == NORMAL_OR_NOT:
        found = _normal_or_not(found, *labelled.counts(), notes=notes)
    else:
        notes += unknown_class_notes(found, labelled, folder)
    used = set(labelled.images.values())
    test = found.only(name for name, path in found.images.items() if path not in used)
    if not test:
        raise InputError(
            f"Every image in {folder} is also in --labels, so it cannot test the classifier. "
            "Give --test other images, or leave it out."
        )
    if shared := len(found) - len(test):
        notes.append(f"{shared:,} test images are also labelled for training, and are not scored.")
    trained = set(labelled.groups.values())
    kin = _kin_of_labelled(test, labelled)
    apart = test.only(n for n in test.images if test.groups.get(n) not in trained and n not in kin)
    if not apart:
        raise InputError(
            f"Every image in {folder} shares its group with a labelled one, so it cannot test the "
            "classifier. Give --test other groups, or leave it out."
        )
    if related := len(test) - len(apart):
        notes.append(f"{related:,} test images share a group with the labels, and are not scored.")
    return apart


def _normal_or_not(test: Labelled, normal: str, *, notes: list[str]) -> Labelled:
    if others := sorted(test.counts().keys() - {normal, ANOMALOUS}):
        notes.append(f"The test images of {some_of(others)} count as {ANOMALOUS!r}.")
    if normal not in test.counts():
        notes.append(f"No test image is {normal!r}, so false alarms were not measured.")
    labels = {name: own if own == normal else ANOMALOUS for name, own in test.labels.items()}
    return replace(test, labels=labels, syntax=NORMAL_OR_NOT)


def _kin_of_labelled(test: Labelled, labelled: Labelled) -> set[str]:
    """The test images that touch a labelled window, or are of a labelled image's patient."""
    apart = test.under("\0")  # the two sets may use the same names
    pairs = related_pairs(labelled.images | apart.images, labelled.groups | apart.groups)
    return {name[1:] for name, other in pairs if name in apart.images and other in labelled.images}


def _without_test(images: dict[str, Origin], test: Labelled, notes: list[str]) -> dict[str, Origin]:
    held_out = set(test.images.values())
    rest = {name: path for name, path in images.items() if path not in held_out}
    if len(rest) == len(images):
        return images
    if not rest:
        notes.append("The images to learn from are the test images; their labels are not used.")
        return images
    notes.append(
        f"{len(images) - len(rest):,} test images lie in IMAGES, and this run leaves them out."
    )
    return rest


def _copy_notes(training: Images, labelled: Labelled, test: Images) -> list[str]:
    itself = set(test.values())
    others = {name: origin for name, origin in training.items() if origin not in itself}
    groups = exact_copies(others | dict(test), across=test)
    if not groups:
        return []
    copies = [[name for name in group if name in test] for group in groups]
    of_labels = sum(
        len(names)
        for names, group in zip(copies, groups, strict=True)
        if labelled.labels.keys() & set(group)
    )
    original = next(name for name in groups[0] if name not in test)
    note = (
        f"Warning: exact copies of training images are in the test set ({sum(map(len, copies)):,}, "
        f"{of_labels:,} of them labelled), such as {copies[0][0]!r} of {original!r}. They are "
        "learnt from, so the test score may be too high. `fewlabel inspect --test` lists them."
    )
    say(note)  # now, while stopping still saves time
    return [note]
