"""Finding a finished run's images again, and refusing another collection in their place."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fewlabel.data.images.fingerprints import fingerprint
from fewlabel.data.images.kinds import is_archive
from fewlabel.data.images.origins import Collection, Images
from fewlabel.data.scan import in_sample_order, scan
from fewlabel.data.scenes.grid import tiling_of
from fewlabel.data.scenes.tiling import Tiling
from fewlabel.errors import InputError, some_of
from fewlabel.runtime.progress import say
from fewlabel.storage.evidence import Sources, image_digest
from fewlabel.storage.record import RunRecord


@dataclass(frozen=True)
class RunImages:
    training: Images  # any first part is an even sample
    every: Images  # with the labelled and the test images, by the names that the run gave them
    source: Collection


def find_run_images(
    record: RunRecord, given: Collection | None, tiling: Tiling | None = None
) -> RunImages | None:
    """The images in `given`, or else where they were. None if they are no longer there."""
    was = Path(record.evidence.images) if record.evidence and record.evidence.images else None
    if given is not None and record.of_embeddings:
        raise InputError("The model was fitted on embeddings, and these are images. Drop --images.")
    if given is not None:
        return _read(record, given, was, tiling)
    with suppress(InputError):
        if was and was.exists():
            return _read(record, was, was, tiling)
    return None


def _read(
    record: RunRecord, source: Collection, was: Path | None, tiling: Tiling | None
) -> RunImages:
    found, sources = scan(source, tiling=tiling), record.sources
    if sources is None:
        _check_by_names(record, found, source)
        return RunImages(in_sample_order(found, record.seed), found, source)
    _check_by_contents(sources, found, source)
    left_out = set(sources.left_out)
    training = {name: origin for name, origin in found.items() if name not in left_out}
    every = dict(found)
    for prefix, images in _labelled_sets(sources, found, source, was):
        every |= {prefix + name: origin for name, origin in images.items()}
    return RunImages(in_sample_order(training, record.seed), every, source)


def _labelled_sets(
    sources: Sources, found: Images, source: Collection, was: Path | None
) -> Iterator[tuple[str, Images]]:
    """The images that came with the labels and with the test, and what starts their names."""

    def images_of(place: Path) -> Images:
        if place == was:
            return found
        if was and isinstance(source, Path) and not place.exists():  # it may have moved with them
            place = source.resolve() / os.path.relpath(place, was)
        with suppress(InputError):
            if place.is_dir() or (place.exists() and is_archive(place.name)):
                return scan(place, tiling=tiling_of(found))
        return {}

    if sources.labels:
        yield f"({Path(sources.labels).name})/", images_of(Path(sources.labels))
    if sources.test:
        listed = {name: found[name] for name in sources.left_out if name in found}
        yield sources.test_prefix, images_of(Path(sources.test)) or listed


def _check_by_contents(sources: Sources, found: Images, source: Collection) -> None:
    """Images may have been added since the run, and a few removed or edited."""
    differing = [
        name
        for name, digest in sources.digests.items()
        if name not in found or image_digest(found[name]) != digest
    ]
    if len(differing) > len(sources.digests) / 2:
        raise _another_collection(source, differing)


def _check_by_names(record: RunRecord, found: Images, source: Collection) -> None:
    """For a run that lists no sources, as a distilled one does not."""
    today = {"images": fingerprint(found)}
    if record.recognising(today, {"images": found}).data.get("images") == today["images"]:
        return
    doubts = record.evidence.doubts if record.evidence else []
    names = [each.path for each in doubts if not each.path.startswith("(")]  # or it lay outside
    if names and found.keys().isdisjoint(names):
        raise _another_collection(source, names)
    say(f"Warning: {source} is not exactly what this run learnt from. Check the report's pictures.")


def _another_collection(source: Collection, names: list[str]) -> InputError:
    return InputError(
        f"{source} does not hold this run's images: {some_of(names, limit=2)} are missing or "
        "differ. Give --images what the run was given as IMAGES, wherever that is now."
    )
