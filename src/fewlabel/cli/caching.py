"""The command that looks after the cache of decoded images."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

import fewlabel
from fewlabel.cli import options as o
from fewlabel.cli.output import report


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the decoded images.")] = False,
    as_json: o.Json = False,
) -> None:
    """Show or clear the cache of decoded images."""
    result = fewlabel.cache(clear=clear)
    lines = [
        f"Folder: {result.folder} (FEWLABEL_CACHE)",
        f"Limit: {result.limit_bytes / 1e9:,.2f} GB (FEWLABEL_CACHE_LIMIT)",
        f"Collections: {result.collections:,}, in {result.bytes / 1e9:,.2f} GB",
    ]
    report(lines, asdict(result), as_json)
