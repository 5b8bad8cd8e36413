"""`embed`: the features of every image."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fewlabel.commands.summaries import rows_fields, rows_summary
from fewlabel.data.scan import scan
from fewlabel.features.extract import embed_images
from fewlabel.models.bundle import Bundle, load_bundle, ready_for
from fewlabel.options.applying import EmbedOptions, ModelEmbedOptions
from fewlabel.results import Embeddings, skipped_list
from fewlabel.runtime.files import atomic
from fewlabel.runtime.hardware import Hardware, select_hardware
from fewlabel.runtime.process_group import on_first


def run(options: EmbedOptions) -> Embeddings:
    hardware = select_hardware(options.device, options.precision)
    return embed(load_bundle(options.model), hardware, options)


def embed(bundle: Bundle, hardware: Hardware, options: ModelEmbedOptions) -> Embeddings:
    tiling = options.tiling(bundle.tiling)
    images = scan(options.images, or_embeddings=bundle.encoder.takes_embeddings, tiling=tiling)
    skipped: dict[str, str] = {}
    bundle = ready_for(bundle, images, options.bands, options.stack).at_size(options.image_size)
    found = embed_images(bundle, images, hardware, skipped)
    result = Embeddings(found.names, found.features.numpy(), skipped_list(skipped))
    if options.out:
        _write(options.out, result)
    return result


@on_first
def _write(out: Path, result: Embeddings) -> None:
    with atomic(out) as scratch, scratch.open("wb") as file:
        np.savez(file, paths=np.array(result.paths), embeddings=result.embeddings)


def summary(result: Embeddings, options: EmbedOptions) -> Iterator[str]:
    return rows_summary(result, options.out)


def json_fields(result: Embeddings, options: EmbedOptions) -> dict[str, Any]:
    return rows_fields(result, options.out)
