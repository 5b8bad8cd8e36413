"""`search`: the images of a collection that are most like one other."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from fewlabel.classify.neighbours import nearest
from fewlabel.data.images.decode import decode_each
from fewlabel.data.images.origins import Collection, Images
from fewlabel.data.images.preview import Viewer
from fewlabel.data.images.scan import in_sample_order, scan
from fewlabel.data.labels.tables import write_table
from fewlabel.errors import InputError
from fewlabel.features.extract import embed_images
from fewlabel.features.store import Embedder, remembering
from fewlabel.jobs.apply import ready_for
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import Bundle
from fewlabel.results import SearchResult, skipped_list
from fewlabel.runtime.budget import Budget
from fewlabel.runtime.files import atomic
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.progress import say

_SIDE, _GAP, _CAPTION, _FONT_SIZE = 192, 8, 38, 13  # pixels


def search(
    model: str,
    bundle: Bundle,
    hardware: Hardware,
    source: Collection,
    query: Collection,
    out: Path | None,
    *,
    count: int,
    bands: Sequence[int],
    budget: Budget,
) -> SearchResult:
    images, asked = scan(source), scan(query)
    if len(asked) > 1:
        raise InputError(f"{query} holds {len(asked):,} images. Give one as QUERY_IMAGE.")
    embedder = Embedder(ready_for(bundle, images, bands), hardware, {})
    why: dict[str, str] = {}
    wanted = embed_images(embedder.bundle, asked, hardware, why, may_be_empty=True).features
    if why:
        raise InputError(f"{query} cannot be read: {next(iter(why.values()))}. Give another image.")
    with remembering(embedder, model, source):
        pool = embedder.embed(in_sample_order(images, seed=0), deadline=budget.at(0.95))
    if len(pool.names) < len(images) - len(embedder.skipped):
        say(
            f"The budget covers {len(pool.names):,} of the {len(images):,} images. Their features "
            "are cached, so the same command again looks at more."
        )
    similarities, rows = (
        e[0].tolist() for e in nearest(unit(pool.features), unit(wanted), k=count)
    )
    paths = [pool.names[row] for row in rows]
    if out and out.suffix.lower() == ".csv":
        figures = (f"{similarity:.4f}" for similarity in similarities)
        write_table(out, ("path", "similarity"), zip(paths, figures, strict=True))
    elif out:
        shown = {f"query\n{name}": origin for name, origin in asked.items()}
        for rank, (path, similarity) in enumerate(zip(paths, similarities, strict=True), start=1):
            shown[f"{rank}. similarity {similarity:.2f}\n{path}"] = images[path]
        with atomic(out) as scratch:
            _contact_sheet(shown, Viewer(embedder.bundle.bands)).save(scratch)
    return SearchResult(paths, similarities, len(pool.names), skipped_list(embedder.skipped))


def _contact_sheet(captioned: Images, viewer: Viewer) -> Image.Image:
    columns = min(len(captioned), math.ceil(math.sqrt(2 * len(captioned))))
    across, down, rows = _SIDE + _GAP, _SIDE + _CAPTION, math.ceil(len(captioned) / columns)
    sheet = Image.new("RGB", (columns * across + _GAP, rows * down + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    squares = decode_each(captioned, partial(viewer.square, side=_SIDE), {})
    for number, (caption, square) in enumerate(squares):
        left, top = _GAP + number % columns * across, _GAP + number // columns * down
        sheet.paste(square, (left, top))
        title, _, name = caption.encode(errors="replace").decode().partition("\n")
        name = " ".join(name.split())
        while font.getlength(name) > _SIDE:
            name = "…" + name[2:]
        pen.text((left, top + _SIDE + 2), f"{title}\n{name}", "black", font, spacing=2)
    return sheet
