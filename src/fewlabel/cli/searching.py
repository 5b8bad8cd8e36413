"""The command that finds similar images."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fewlabel
from fewlabel.cli import options as o
from fewlabel.cli.output import report
from fewlabel.cli.summaries import skipped_summary


def search(
    model: o.Model,
    images: o.Images,
    query: Annotated[Path, Argument(metavar="QUERY_IMAGE", help="The image to find others like.")],
    n: Annotated[int, Option("-n", metavar="N", help="How many images.")] = 20,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A table (.csv) or a contact sheet (.png, .jpg).")
    ] = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="Time for embedding: no limit by default.")
    ] = None,
    bands: o.Bands = None,
    overwrite: o.Overwrite = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Find the images that are most like one."""
    result = fewlabel.search(
        model,
        images,
        query,
        out,
        n=n,
        budget=budget,
        bands=o.parse_bands(bands),
        overwrite=overwrite,
        device=device,
        precision=precision,
    )
    lines = [*skipped_summary(result.skipped), "similarity  path"]
    lines += [f"{s:10.3f}  {p}" for s, p in zip(result.similarities, result.paths, strict=True)]
    report([*lines, *[f"Wrote {out}."] * bool(out)], asdict(result), as_json)
