"""The function that audits a collection."""

from collections.abc import Sequence
from pathlib import Path

from fewlabel.api.arguments import ImagesArgument, LabelsArgument, as_images, as_list, as_path
from fewlabel.api.command import command
from fewlabel.data.images.kinds import require_images
from fewlabel.data.labels.columns import Columns
from fewlabel.results import InspectResult


@command
def inspect(
    images: ImagesArgument,
    *,
    labels: LabelsArgument = None,
    test: str | Path | None = None,
    model: str | Path | None = None,
    bands: Sequence[int] | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> InspectResult:
    """Find what would spoil a run: unreadable files, copies, leaks, outliers, wrong labels."""
    require_images(as_images(images))
    from fewlabel.jobs import inspect as job
    from fewlabel.models.bundle import load_bundle
    from fewlabel.runtime.hardware import select_hardware

    return job.inspect(
        as_images(images),
        None if labels is None else as_images(labels),
        as_path(test) if test else None,
        load_bundle(model) if model else None,
        select_hardware(device, precision),
        bands=as_list(bands),
        columns=Columns(path_column, label_column),
    )
