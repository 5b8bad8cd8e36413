"""Inspecting a collection for copies, leaks, outliers and wrong labels."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fewlabel.classify import audit
from fewlabel.data.columns import Columns
from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.images.bands import Bands
from fewlabel.data.images.copies import exact_copies
from fewlabel.data.images.decode import Decoded, decode_each, decode_whole, none_readable
from fewlabel.data.images.opening import opened
from fewlabel.data.images.origins import Collection, Images, Origin
from fewlabel.data.images.raster import Raster
from fewlabel.data.labels.labelled import Labelled, read_labels, read_test, untested_class_notes
from fewlabel.data.scan import in_sample_order, scan
from fewlabel.data.scenes.grid import tiling_of
from fewlabel.errors import counted, some_of
from fewlabel.features.store import FeatureStore
from fewlabel.index.build import QUICK_SECONDS, quick_index
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import saved_tiling
from fewlabel.models.preprocessing import Preprocessing, to_unit_range
from fewlabel.options.labelling import InspectOptions
from fewlabel.options.learning import DEFAULT_START
from fewlabel.recipes.settings import settings_for
from fewlabel.results import InspectResult, Leak, Suspect, skipped_list
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.progress import track
from fewlabel.tasks import task_for

_UNEVEN = 10  # the ratio of the commonest class to the rarest that is worth a note
_MOST_COPIES = 100  # of one picture, in a search for neighbours


@dataclass(frozen=True)
class _Thumbnails:
    """What a small copy of each readable image shows."""

    names: list[str]
    shapes: list[tuple[int, int]]
    kinds: list[str]
    details: Tensor
    appearances: Tensor


def inspect(options: InspectOptions) -> InspectResult:
    source, labels, test, columns = options.images, options.labels, options.test, options.columns
    store = FeatureStore(select_hardware(options.device, options.precision), quick=True)
    model = options.model
    tiling = options.tiling(saved_tiling(model) if model else None)
    images, skipped = scan(source, path_column=columns.path, tiling=tiling), store.skipped
    labelled = Labelled({}, {}) if labels is None else read_labels(labels, images, source, columns)
    held_out = _test_set(test, images, source, columns) if test else Labelled({}, {})
    held_out = held_out.named_as(labelled)
    # As in `fit`, a test folder inside IMAGES is not learnt from.
    in_test = set(held_out.images.values())
    images = {n: origin for n, origin in images.items() if origin not in in_test} or images
    training = images | labelled.images
    measured = measure_bands(images, options.bands, stack=options.stack)
    seen = _read_thumbnails(training | held_out.images, measured, skipped)
    rows = [row for row, name in enumerate(seen.names) if name in training]
    if not rows:
        raise none_readable(training, skipped)
    names = [seen.names[row] for row in rows]
    readable = {name: (held_out.images.get(name) or training[name]) for name in seen.names}
    exact = exact_copies(readable)
    near = [[seen.names[row] for row in group] for group in audit.near_copies(seen.details)]

    if model:
        settings = settings_for(model, source, stack=options.stack, seed=0)
        index = quick_index(in_sample_order(images, 0), options, settings, store, QUICK_SECONDS)
        embedded = index.read({name: training[name] for name in names})
        names, vectors = embedded.names, unit(embedded.features - embedded.features.mean(dim=0))
    else:
        vectors = audit.on_a_sphere(seen.appearances[rows])
    labelled = labelled.only(name for name in names if name in labelled.labels)
    spare = _spare_copies(_among([*exact, *near], training))
    searched = [row for row, name in enumerate(names) if name not in spare]
    names, vectors = [names[row] for row in searched], vectors[searched]
    known = [row for row, name in enumerate(names) if name in labelled.labels]
    classes = labelled.of(names[row] for row in known)
    doubts = audit.doubtful_labels(vectors[known], classes) if known else []
    suspects = [
        Suspect(names[known[row]], labelled.labels[names[known[row]]], other, "its neighbours")
        for row, other in doubts or ()
    ]
    duplicates, near_duplicates = _among(exact, training), _among(near, training)
    first_copy = {name: group[0] for group in duplicates for name in group}
    blank = [seen.names[row] for row in rows if not seen.details[row].any()]
    edges = [min(seen.shapes[row]) for row in rows]
    sizes = Counter("{1}x{0}".format(*seen.shapes[row]) for row in rows)
    return InspectResult(
        images=len(rows),
        sizes=dict(sizes.most_common()),
        short_edges=[min(edges), statistics.median_low(edges), max(edges)],
        kinds=dict(Counter(seen.kinds[row] for row in rows).most_common()),
        reading=str(measured),
        counts=labelled.counts(),
        test_counts=held_out.only(n for n in held_out.images if n not in skipped).counts(),
        duplicates=duplicates,
        near_duplicates=[g for g in near_duplicates if len({first_copy.get(n, n) for n in g}) > 1],
        test_in_training=_leaks(exact, near, training),
        outliers=list(dict.fromkeys([*blank, *(names[row] for row in audit.outliers(vectors))])),
        suspect_labels=_once([*_conflicts([*duplicates, *near_duplicates], labelled), *suspects]),
        notes=[*_notes(labelled, held_out, judged=doubts is not None, by_model=bool(model))],
        skipped=skipped_list(skipped),
    )


def _test_set(test: Path, images: Images, source: Collection, columns: Columns) -> Labelled:
    """Looking for copies needs no classes, so a flat folder will do."""
    found = scan(test, tiling=tiling_of(images)) if test.is_dir() else {}
    is_flat = found and not any("/" in name for name in found) and not any(test.glob("metadata.*"))
    held_out = (
        Labelled(found, dict.fromkeys(found, ""))
        if is_flat
        else read_test(test, images, source, columns)
    )
    apart = held_out.under(f"{test.as_posix()}/")
    return (
        apart if apart.images.keys().isdisjoint(images) else held_out.under(f"({test.as_posix()})/")
    )


def _read_thumbnails(images: Images, bands: Bands, skipped: dict[str, str]) -> _Thumbnails:
    def look(origin: Origin) -> tuple[Decoded, str]:
        with opened(origin) as image:
            if isinstance(image, Raster):
                count, kind = image.shape[2], image.value_type.name
            elif isinstance(image, np.ndarray) or image.mode == "P":
                count, kind = 3, "uint8"
            else:
                count, kind = len(image.getbands()), "uint8"
        decoded = decode_whole(origin, side=audit.THUMBNAIL, bands=bands)
        return decoded, f"{kind}, {counted(count, 'band')}"

    stream, preprocessing = decode_each(images, look, skipped), Preprocessing(bands=bands)
    names, shapes, kinds = list[str](), list[tuple[int, int]](), list[str]()
    details, appearances = [], []
    with track("Inspecting") as update:
        while batch := dict(islice(stream, 256)):
            pixels = torch.from_numpy(np.stack([decoded.pixels for decoded, _ in batch.values()]))
            thumbnails = preprocessing.normalise(to_unit_range(pixels, pixels.device))
            details.append(audit.detail(thumbnails))
            appearances.append(audit.appearance(thumbnails))
            names += batch
            shapes += [decoded.shape for decoded, _ in batch.values()]
            kinds += [kind for _, kind in batch.values()]
            update(len(names), len(images))
    if not names:
        raise none_readable(images, skipped)
    return _Thumbnails(names, shapes, kinds, torch.cat(details), torch.cat(appearances))


def _among(groups: list[list[str]], images: Images) -> list[list[str]]:
    inside = ([name for name in group if name in images] for group in groups)
    return sorted(sorted(group) for group in inside if len(group) > 1)


def _spare_copies(groups: list[list[str]]) -> set[str]:
    """The names left over when each large group is thinned evenly."""
    spare = set[str]()
    for group in sorted(groups, key=len):  # exact copies before the near ones that include them
        left = [name for name in group if name not in spare]
        stride = math.ceil(len(left) / _MOST_COPIES)
        spare.update(name for place, name in enumerate(left) if place % stride)
    return spare


def _leaks(exact: list[list[str]], near: list[list[str]], training: Images) -> list[Leak]:
    leaks: dict[str, Leak] = {}
    for groups in (near, exact):
        for group in groups:
            if original := next((name for name in group if name in training), None):
                leaks |= {n: Leak(n, original, groups is exact) for n in group if n not in training}
    return [leaks[name] for name in sorted(leaks)]


def _conflicts(groups: list[list[str]], labelled: Labelled) -> Iterator[Suspect]:
    for group in groups:
        copies = {labelled.labels[name]: name for name in group if name in labelled.labels}
        for name in filter(labelled.labels.__contains__, group):
            own = labelled.labels[name]
            if other := next((label for label in copies if label != own), None):
                yield Suspect(name, own, other, f"its copy {copies[other]}")


def _once(suspects: list[Suspect]) -> list[Suspect]:
    first: dict[str, Suspect] = {}
    return [each for each in suspects if first.setdefault(each.path, each) is each]


def _notes(labelled: Labelled, test: Labelled, *, judged: bool, by_model: bool) -> Iterator[str]:
    counts = labelled.counts()
    if counts and max(counts.values()) >= _UNEVEN * min(counts.values()):
        yield (
            f"The classes are uneven: from {min(counts.values()):,} to {max(counts.values()):,} "
            f"labels. {task_for(labelled.syntax).wording.uneven}"
        )
    if single := [name for name, count in counts.items() if count == 1]:
        yield f"No accuracy can be estimated for {some_of(single)}, with one label each."
    if counts and (unknown := sorted(test.counts().keys() - {"", *counts})):
        yield f"The test classes {some_of(unknown)} have no label."
    if any(test.labels.values()):
        yield from untested_class_notes(test, labelled)
    if not judged:
        yield (
            "Labels were not checked against their neighbours: that takes four labels a class, "
            "and features that tell the classes apart."
        )
    if not by_model:
        yield (
            "Outliers and labels were judged by colour and texture alone. "
            f"--model {DEFAULT_START}, or a run, judges by content and takes longer."
        )
