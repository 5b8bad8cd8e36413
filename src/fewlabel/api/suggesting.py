"""The function that picks images to label."""

from collections.abc import Sequence
from pathlib import Path

from fewlabel.api.arguments import (
    ImagesArgument,
    LabelsArgument,
    as_budget,
    as_images,
    as_list,
    as_new_file,
)
from fewlabel.api.command import command
from fewlabel.data.images.kinds import require_images
from fewlabel.data.labels.columns import Columns
from fewlabel.errors import InputError
from fewlabel.request import require_seed
from fewlabel.results import Suggestions


@command
def suggest(
    model: str | Path,
    images: ImagesArgument,
    out: str | Path | None = None,
    *,
    n: int = 50,
    labels: LabelsArgument = None,
    random: bool = False,
    budget: str | float | None = None,
    bands: Sequence[int] | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> Suggestions:
    """Pick the `n` unlabelled images most worth labelling, and write a CSV file to fill in."""
    allowance = as_budget(budget)
    if n < 1:
        raise InputError("-n counts images. Give 1 or more.")
    require_seed(seed)
    source, known = as_images(images), None if labels is None else as_images(labels)
    require_images(source)
    table = as_new_file(out, overwrite)
    if (
        table
        and table.exists()
        and isinstance(known, Path)
        and known.exists()
        and table.samefile(known)
    ):
        raise InputError(f"--out would replace the labels in {table}. Choose another file.")
    from fewlabel.jobs import suggest as job
    from fewlabel.models.bundle import load_bundle
    from fewlabel.runtime.hardware import select_hardware

    return job.suggest(
        str(model),
        lambda: (load_bundle(model), select_hardware(device, precision)),
        source,
        table,
        count=n,
        labels=known,
        columns=Columns(path_column, label_column),
        bands=as_list(bands),
        at_random=random,
        budget=allowance,
        seed=seed,
    )
