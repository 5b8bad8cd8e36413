"""What a run records of its inputs, so that a later report can find its images and check them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from fewlabel.data.images.origins import Images, Origin, content
from fewlabel.data.labels.labelled import Labelled
from fewlabel.options.learning import TrainingOptions

_SAMPLE, _BYTES = 8, 1 << 20


@dataclass(frozen=True)
class Sources:
    digests: dict[str, str]  # of a few of the images, by name
    labelled: list[str]
    left_out: list[str]  # the test images that lie in IMAGES
    test_prefix: str
    # Absolute paths, or None for what was in memory.
    images: str | None
    labels: str | None
    test: str | None
    column_flags: list[str]  # that the labels were read with


def describe_sources(
    options: TrainingOptions,
    found: Images,  # all of IMAGES
    images: Images,  # those to learn from
    labelled: Labelled | None,
    test_prefix: str,
) -> Sources:
    sample = list(images)[:: max(1, len(images) // _SAMPLE)][:_SAMPLE]
    columns = {"--path-column": options.path_column, "--label-column": options.label_column}
    return Sources(
        digests={name: image_digest(images[name]) for name in sample},
        labelled=list(labelled.images) if labelled else [],
        left_out=[name for name in found if name not in images],
        test_prefix=test_prefix,
        images=_place(options.images),
        labels=_place(options.labels),
        test=_place(options.test),
        column_flags=[f"{flag}={name}" for flag, name in columns.items() if name],
    )


def _place(source: object) -> str | None:
    return str(source.resolve()) if isinstance(source, Path) else None


def image_digest(origin: Origin) -> str:
    return hashlib.sha256(content(origin, _BYTES)).hexdigest()[:16]
