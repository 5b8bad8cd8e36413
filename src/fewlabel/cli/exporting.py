"""The commands that hand a finished run to others."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fewlabel
from fewlabel.cli import options as o
from fewlabel.cli import output


def report(
    run: o.Run,
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="RUN/report.html by default.")
    ] = None,
    images: Annotated[
        Path | None, Option("--images", metavar="IMAGES", help="Where they are, if they moved.")
    ] = None,
    overwrite: o.Overwrite = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Show how far to trust a run, in one HTML file."""
    result = fewlabel.report(
        run, out, images=images, overwrite=overwrite, device=device, precision=precision
    )
    output.report([f"Wrote {result.out} ({result.bytes / 1e6:.1f} MB)."], asdict(result), as_json)


def export(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder, or any other model.")],
    out: Annotated[Path, Option(metavar="PATH", help="A file for onnx, and else a folder.")],
    format: Annotated[str, Option(metavar="NAME", help="onnx, timm or transformers.")] = "onnx",
    image_size: o.ImageSize = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Write a model that runs without fewlabel."""
    result = fewlabel.export(run, out, format=format, image_size=image_size, overwrite=overwrite)
    done = (
        f"Wrote {result.out}, for images of {result.image_size} px. Checked against the original: "
        f"the largest difference is {result.difference:.1e}."
    )
    output.report([done, *result.notes], asdict(result), as_json)
