"""The function that finds similar images."""

from collections.abc import Sequence
from pathlib import Path

from fewlabel.api.arguments import ImagesArgument, as_budget, as_images, as_list, as_new_file
from fewlabel.api.command import command
from fewlabel.data.images.kinds import require_images
from fewlabel.errors import InputError
from fewlabel.results import SearchResult

_MOST_ON_A_SHEET = 1000


@command
def search(
    model: str | Path,
    images: ImagesArgument,
    query: ImagesArgument,
    out: str | Path | None = None,
    *,
    n: int = 20,
    budget: str | float | None = None,
    bands: Sequence[int] | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> SearchResult:
    """Find the `n` images most like `query`. `out` gets a CSV table, or a PNG or JPEG sheet."""
    allowance, source, asked = as_budget(budget), as_images(images), as_images(query)
    if n < 1:
        raise InputError("-n counts images. Give 1 or more.")
    require_images(source)
    if isinstance(asked, Path) and not asked.is_file():
        raise InputError(f"{asked} is not a file. Give one image as QUERY_IMAGE.")
    file = as_new_file(out, overwrite)
    if file and file.suffix.lower() != ".csv":
        if file.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            raise InputError("End --out in .csv for a table, or in .png or .jpg for a sheet.")
        if n > _MOST_ON_A_SHEET:
            raise InputError(f"A sheet holds {_MOST_ON_A_SHEET:,} images. Lower -n, or write .csv.")
        if file.exists() and isinstance(asked, Path) and file.samefile(asked):
            raise InputError(f"--out would replace the query, {asked}. Choose another file.")
    from fewlabel.jobs import search as job
    from fewlabel.models.bundle import load_bundle
    from fewlabel.runtime.hardware import select_hardware

    hardware = select_hardware(device, precision)
    return job.search(
        str(model),
        load_bundle(model),
        hardware,
        source,
        asked,
        file,
        count=n,
        bands=as_list(bands),
        budget=allowance,
    )
